//! `cargo xtask e2e`: builds what the guest is to run, and hands over to `tests/e2e`.

use std::{ffi::OsString, path::PathBuf, process::Command};

use anyhow::Result;
use mountwarden_test_rig::guest;

use crate::{dist, kubelet, run::binary, shell, tools, vm};

/// Debian's suites with containerd 2 and 1.7. Both builds run with bookworm's libc and runc.
const CONTAINERD_SUITES: [&str; 2] = ["forky", "trixie"];

/// The commit of the last release.
const RELEASED: &str = "d194cf2";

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
    let prometheus = tools::unpack("prometheus", &["prometheus"])?;
    e2e.arg("--prometheus").arg(prometheus.join("usr/bin/prometheus"));
    if runs_part("release", args) {
        let (chart, image) = build_released()?;
        e2e.arg("--released-chart").arg(chart).arg("--image").arg(image);
    }
    shell::run(e2e.arg("--image").arg(release.image).arg("--image").arg(busybox).args(args))
}

/// Every part runs unless some are named, or the node is only to be held.
fn runs_part(name: &str, args: &[OsString]) -> bool {
    let is_value = |at: usize| {
        at > 0 && ["--pods", "--kernel", "--image"].iter().any(|it| args[at - 1] == *it)
    };
    let is_part = |at: usize| !is_value(at) && !args[at].to_string_lossy().starts_with('-');
    args.iter().any(|arg| arg == name)
        || !(0..args.len()).any(is_part) && args.iter().all(|arg| arg != "--hold")
}

/// Builds the last release from this repository's history, and returns its chart and its image.
fn build_released() -> Result<(PathBuf, PathBuf)> {
    let dir = tools::dir().join(format!("release-{RELEASED}"));
    let image = dir.join("target/dist/mountwarden-0.1.0-linux-amd64.oci.tar");
    if !image.exists() {
        let tar = dir.with_extension("tar");
        let mut git = Command::new("git");
        shell::run(
            git.args(["archive", RELEASED, "--output"]).arg(&tar).current_dir(shell::root()),
        )?;
        tar::Archive::new(&dist::read(&tar)?[..]).unpack(&dir)?;
        shell::run(shell::cargo().args(["xtask", "dist"]).current_dir(&dir))?;
    }
    Ok((dir.join("deploy/chart"), image))
}
