//! `cargo xtask test`: every check that a change must pass.

use std::{env, ffi::OsString, time::Instant};

use anyhow::Result;

use mountwarden_test_rig::guest::{Guest, Kernel};

use crate::{deploy, ebpf, fuzz, lint, nextest, shell, tools, vm};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Leave out all that boots a guest
    #[arg(long)]
    quick: bool,
    /// Run only the tests whose names contain one of these; or any arguments of `cargo nextest run`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    filters: Vec<OsString>,
}

const FROM_APT: [(&str, &str); 4] = [
    ("mkfs.xfs", "xfsprogs"),
    ("chromium", "chromium"),
    ("jsonschema", "python3-jsonschema"),
    ("mkfs.ext4", "e2fsprogs"),
];
const FOR_GUESTS: [(&str, &str); 3] = [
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
pub(crate) fn run(Options { quick, filters }: &Options) -> Result<()> {
    let cargo = |args: &str| shell::run(shell::cargo().args(args.split(' ')));
    phase("tools", || {
        nextest::install()?;
        if *quick { install_for_host() } else { install() }
    })?;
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
    if !quick {
        phase("guest kernels", fetch_kernels)?;
    }
    phase("tests", || nextest::run(if *quick { "quick" } else { "default" }, filters))?;
    if filters.is_empty() {
        phase("doc tests", || cargo("test --quiet --workspace --doc"))?;
    }
    if filters.is_empty() && !quick {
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
    install_for_host()?;
    optional(tools::need_apt(&FOR_GUESTS))
}

fn install_for_host() -> Result<()> {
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
