//! Builds a binary that needs no loader, and names no directory of this machine.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{ebpf, shell, tools};

/// A kind of machine, as images name it.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Arch {
    Amd64,
    Arm64,
}

impl Arch {
    pub(crate) fn name(self) -> &'static str {
        if self == Self::Amd64 { "amd64" } else { "arm64" }
    }

    fn processor(self) -> &'static str {
        if self == Self::Amd64 { "x86_64" } else { "aarch64" }
    }

    /// With `crt-static` this links glibc in.
    pub(super) fn target(self) -> String {
        format!("{}-unknown-linux-gnu", self.processor())
    }

    pub(super) fn is_native(self) -> bool {
        self.processor() == env::consts::ARCH
    }
}

pub(crate) fn compile(arch: Arch) -> Result<PathBuf> {
    let cargo_home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let cargo_home = cargo_home.or_else(|| Some(env::home_dir()?.join(".cargo")));
    let cargo_home = cargo_home.context("neither CARGO_HOME nor HOME is set")?;
    let mut flags = vec![
        "-Ctarget-feature=+crt-static".into(),
        remap(&cargo_home, "/cargo"),
        remap(shell::root(), "/mountwarden"),
    ];
    let (target, target_dir, mut cargo) =
        (arch.target(), shell::root().join("target/static"), shell::cargo());
    cargo.args(["build", "--release", "--locked", "--package", "mountwarden", "--target", &target]);
    if !arch.is_native() {
        flags.extend(cross(arch, &mut cargo)?);
    }
    shell::run(
        cargo
            .arg("--target-dir")
            .arg(&target_dir)
            .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")),
    )
    .context("a static build needs glibc's libc.a (libc6-dev, or glibc-static)")?;
    Ok(target_dir.join(target).join("release/mountwarden"))
}

fn remap(from: &Path, to: &str) -> String {
    format!("--remap-path-prefix={}={to}", from.display())
}

/// Installs what it takes to build for another machine, and returns the flags for that.
fn cross(arch: Arch, cargo: &mut Command) -> Result<Vec<String>> {
    let system = format!("{}-linux-gnu", arch.processor());
    let (compiler, library) = (format!("{system}-gcc"), format!("/usr/{system}/lib/libc.a"));
    let packages =
        [format!("gcc-{}", system.replace('_', "-")), format!("libc6-dev-{}-cross", arch.name())];
    tools::need_apt(&[(&compiler, &packages[0]), (&library, &packages[1])])?;
    let mut flags = vec![format!("-Clinker={compiler}")];
    if let Err(error) = shell::run(Command::new("rustup").args(["target", "add", &arch.target()])) {
        eprintln!("warning: {error:#}; building the standard library from its source");
        let source = ebpf::rust_source()?;
        flags.extend([remap(&source, "/rust"), remap(&source.canonicalize()?, "/rust")]);
        cargo.arg("-Zbuild-std").env("RUSTC_BOOTSTRAP", "1");
    }
    Ok(flags)
}
