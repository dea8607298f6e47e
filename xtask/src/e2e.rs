//! `cargo xtask e2e`: builds what the guest is to run, and hands over to `tests/e2e`.

use std::{ffi::OsString, process::Command};

use anyhow::Result;
use mountwarden_test_rig::guest;

use crate::{dist, kubelet, run::binary, shell, tools};

/// The first of Debian's suites with containerd 2. Its build runs with bookworm's libc and runc.
const CONTAINERD_SUITE: &str = "forky";

pub(crate) fn run(args: &[OsString]) -> Result<()> {
    let ((runtime, busybox), release) =
        (kubelet::install()?, dist::build(&dist::Options::default())?);
    let containerd = tools::dir().join("containerd");
    guest::unpack(&containerd, CONTAINERD_SUITE, &["containerd"])?;
    tools::need_apt(&[(guest::SYSTEMD, "systemd")])?;
    shell::run(shell::cargo().args(["build", "--workspace", "--examples", "--bins"]))?;
    let mut e2e = Command::new(binary("mountwarden-e2e")?);
    e2e.arg("--containerd").arg(containerd);
    e2e.arg("--runtime").arg(runtime).arg("--binary").arg(release.binary);
    shell::run(e2e.arg("--image").arg(release.image).arg("--image").arg(busybox).args(args))
}
