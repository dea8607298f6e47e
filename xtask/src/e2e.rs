//! `cargo xtask e2e`: builds what the guest is to run, and hands over to `tests/e2e`.

use std::{ffi::OsString, process::Command};

use anyhow::Result;
use mountwarden_test_rig::guest;

use crate::{dist, kubelet, run::binary, shell, tools, vm};

/// Debian's suites with containerd 2 and 1.7. Both builds run with bookworm's libc and runc.
const CONTAINERD_SUITES: [&str; 2] = ["forky", "trixie"];

pub(crate) fn run(args: &[OsString]) -> Result<()> {
    let ((runtime, busybox), release) =
        (kubelet::install()?, dist::build(dist::IMAGE, dist::Arch::Amd64)?);
    let suite = CONTAINERD_SUITES[usize::from(args.iter().any(|arg| arg == "--old-containerd"))];
    let containerd = tools::dir().join(format!("containerd-{suite}"));
    guest::unpack(&containerd, suite, &["containerd"])?;
    tools::need_apt(&[(guest::SYSTEMD, "systemd")])?;
    shell::run(shell::cargo().args(["build", "--workspace", "--examples", "--bins"]))?;
    let mut e2e = Command::new(binary("mountwarden-e2e")?);
    e2e.arg("--containerd").arg(containerd).arg("--servers").arg(vm::unpack_servers()?);
    e2e.arg("--runtime").arg(runtime).arg("--binary").arg(release.binary);
    shell::run(e2e.arg("--image").arg(release.image).arg("--image").arg(busybox).args(args))
}
