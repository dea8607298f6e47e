//! `cargo xtask test`: every check that a change must pass.

use std::{env, ffi::OsString, thread, time::Instant};

use anyhow::Result;

use mountwarden_test_rig::guest::{Guest, Kernel};

use crate::{deploy, ebpf, fuzz, lint, shell, tools, vm};

const FROM_APT: [(&str, &str); 6] = [
    ("chromium", "chromium"),
    ("jsonschema", "python3-jsonschema"),
    ("mkfs.ext4", "e2fsprogs"),
    ("qemu-system-x86_64", "qemu-system-x86"),
    ("busybox", "busybox-static"),
    ("/usr/share/keyrings/debian-archive-keyring.gpg", "debian-archive-keyring"),
];
const FROM_CONDA: [(&str, &str); 4] = [
    deploy::HELM,
    ("etcd", "etcd=3.4.16"),
    ("kube-apiserver", "kubernetes-server=1.34.3"),
    ("kubectl", "kubernetes-client=1.34.3"),
];

/// Runs the phases in order, up to the first that fails.
pub(crate) fn run(filters: &[OsString]) -> Result<()> {
    let cargo = |args: &str| shell::run(shell::cargo().args(args.split(' ')));
    phase("tools", install)?;
    phase("rustfmt", || cargo("fmt --all --check").and_then(|()| fuzz::lint()))?;
    phase("deploy", || optional(deploy::check()))?;
    phase("licences, scripts and workflows", || {
        lint::install().map_or_else(|error| optional(Err(error)), |()| lint::run())
    })?;
    phase("eBPF lints", ebpf::lint)?;
    phase("eBPF build", ebpf::build)?;
    phase("clippy", || cargo("clippy --workspace --all-targets -- -D warnings"))?;
    // Tests start other crates' binaries. Built along with them, those share their dependencies.
    phase("build", || cargo("build --workspace --bins --tests"))?;
    phase("guest kernels", fetch_kernels)?;
    phase("tests", || test(filters))?;
    if filters.is_empty() {
        phase("the agent on Linux 5.10", || {
            if Guest::is_available() { vm::run_oldest() } else { Ok(()) }
        })?;
    }
    Ok(())
}

fn phase(name: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    eprintln!("==> {name}");
    let start = Instant::now();
    let result = work();
    let verdict = if result.is_ok() { "passed" } else { "FAILED" };
    eprintln!("==> {name} {verdict} in {:.1} s", start.elapsed().as_secs_f64());
    result
}

pub(crate) fn install() -> Result<()> {
    optional(tools::need_apt(&FROM_APT))?;
    optional(tools::need_conda(&FROM_CONDA))
}

/// A test would fetch its kernel itself, but as root, into the user's `target`.
fn fetch_kernels() -> Result<()> {
    optional([Kernel::V5_10, Kernel::Latest].into_iter().try_for_each(Kernel::install))
}

/// Outside CI, what can't be installed costs only the tests that need it.
fn optional(installed: Result<()>) -> Result<()> {
    match installed {
        Err(error) if env::var_os("CI").is_none() => {
            eprintln!("warning: {error:#}\nThe tests that need this will say so.");
            Ok(())
        }
        installed => installed,
    }
}

/// Cargo stays the user's, and so does all that it writes. Only the tests themselves are root's.
fn test(filters: &[OsString]) -> Result<()> {
    let mut cargo = shell::cargo();
    cargo.args(["test", "--workspace", "--no-fail-fast"]);
    if !shell::is_root() {
        let sudo = shell::sudo("env")?;
        let runner: Vec<_> = std::iter::once(sudo.get_program()).chain(sudo.get_args()).collect();
        cargo.arg("--config").arg(format!("target.'cfg(unix)'.runner={runner:?}"));
    }
    cargo.arg("--").args(filters);
    if !filters.iter().any(|arg| arg.as_encoded_bytes().starts_with(b"--test-threads")) {
        // Most tests wait far more than they work.
        let cores = thread::available_parallelism().map_or(1, usize::from);
        cargo.arg(format!("--test-threads={}", cores.max(6)));
    }
    shell::run(&mut cargo)
}
