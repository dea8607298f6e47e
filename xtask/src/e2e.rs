//! `cargo xtask e2e`: builds what the guest is to run, and hands over to `tests/e2e`.

use std::{ffi::OsString, process::Command};

use anyhow::Result;

use crate::{dist, kubelet, run::binary, shell};

pub(crate) fn run(args: &[OsString]) -> Result<()> {
    let ((runtime, busybox), release) =
        (kubelet::install()?, dist::build(&dist::Options::default())?);
    shell::run(shell::cargo().args(["build", "--workspace", "--examples", "--bins"]))?;
    let mut e2e = Command::new(binary("mountwarden-e2e")?);
    e2e.arg("--runtime").arg(runtime).arg("--binary").arg(release.binary);
    shell::run(e2e.arg("--image").arg(release.image).arg("--image").arg(busybox).args(args))
}
