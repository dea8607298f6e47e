//! `cargo xtask e2e`: builds what the guest is to run, and hands over to `tests/e2e`.

use std::{ffi::OsString, fs, process::Command};

use anyhow::{Context, Result};

use crate::{
    dist::{self, Archive, Image},
    gate,
    run::binary,
    shell, tools,
};

const PACKAGES: [&str; 3] = ["containerd", "runc", "containernetworking-plugins"];

pub(crate) fn run(args: &[OsString]) -> Result<()> {
    gate::install()?;
    tools::need_conda(&[("kubelet", "kubernetes-node=1.34.3")])?;
    let (runtime, release) =
        (tools::unpack("runtime", &PACKAGES)?, dist::build(&dist::Options::default())?);

    let mut files = Archive::default();
    files.program(
        "bin/busybox",
        &dist::read(&tools::find("busybox").context("busybox is missing")?)?,
    )?;
    ["sh", "sleep", "umount"]
        .iter()
        .try_for_each(|name| files.link(&format!("bin/{name}"), "busybox"))?;
    let image = Image { name: "localhost/busybox:e2e", command: &["sleep", "1000d"], labels: &[] };
    let busybox = tools::dir().join("busybox.oci.tar");
    fs::write(&busybox, image.pack(files)?).context("can't write the test image")?;

    shell::run(shell::cargo().args(["build", "--workspace", "--examples", "--bins"]))?;
    let mut e2e = Command::new(binary("mountwarden-e2e")?);
    e2e.arg("--runtime").arg(runtime).arg("--binary").arg(release.binary);
    shell::run(e2e.arg("--image").arg(release.image).arg("--image").arg(busybox).args(args))
}
