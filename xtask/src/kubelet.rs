//! What it takes to run pods under a real kubelet, with no registry.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};

use crate::{
    dist::{self, Arch, Archive, Image},
    prerequisites, tools,
};

const PACKAGES: [&str; 3] = ["containerd", "runc", "containernetworking-plugins"];

/// Installs kubelet. Returns where the runtime is unpacked, and an image of busybox.
pub(crate) fn install() -> Result<(PathBuf, PathBuf)> {
    prerequisites::install()?;
    tools::need_conda(&[("kubelet", "kubernetes-node=1.34.3")])?;
    let runtime = tools::unpack("runtime", &PACKAGES)?;
    let mut files = Archive::default();
    files.program(
        "bin/busybox",
        &dist::read(&tools::find("busybox").context("busybox is missing")?)?,
    )?;
    for name in ["sh", "sleep", "umount"] {
        files.link(&format!("bin/{name}"), "busybox")?;
    }
    let image = Image {
        name: "localhost/busybox:e2e",
        arch: Arch::Amd64,
        command: &["sleep", "1000d"],
        labels: &[],
    };
    let busybox = tools::dir().join("busybox.oci.tar");
    fs::write(&busybox, image.pack(&files.finish()?)?).context("can't write the test image")?;
    Ok((runtime, busybox))
}
