//! Installs the two things that stable Rust lacks for BPF: the source of `core`, and bpf-linker.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::{shell, tools};

const LINKER: &str = "bpf-linker@0.13.0";

/// Where the tools are.
pub(super) struct Toolchain {
    /// The standard library's source.
    pub(super) source: PathBuf,
    /// bpf-linker.
    pub(super) linker: PathBuf,
    objcopy: PathBuf,
    sysroot: PathBuf,
}

impl Toolchain {
    /// Finds them, installing what is missing.
    pub(super) fn install() -> Result<Self> {
        let sysroot = PathBuf::from(shell::output(rustc().args(["--print", "sysroot"]))?);
        let about = shell::output(rustc().arg("-vV"))?;
        let fact = |name: &str| {
            let value = about.lines().find_map(|line| line.strip_prefix(name));
            value.with_context(|| format!("`rustc -vV` prints no `{name}`"))
        };
        let release = fact("release: ")?;
        let source = source(&sysroot, release).with_context(|| {
            format!(
                "the kernel programs need Rust {release}'s source: `rustup component add rust-src`"
            )
        })?;
        let linker = linker(&sysroot, release, fact("LLVM version: ")?)
            .with_context(|| format!("the kernel programs need {LINKER}, which can't be built"))?;
        let objcopy = sysroot.join("lib/rustlib").join(fact("host: ")?).join("bin/rust-objcopy");
        Ok(Self { source, linker, objcopy, sysroot })
    }

    /// The objcopy that comes with rustc, which does not find rustc's LLVM by itself.
    pub(super) fn objcopy(&self) -> Command {
        let mut objcopy = Command::new(&self.objcopy);
        objcopy.env("LD_LIBRARY_PATH", self.sysroot.join("lib"));
        objcopy
    }
}

fn rustc() -> Command {
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or_else(|| "rustc".into()));
    rustc.current_dir(shell::root());
    rustc
}

fn source(sysroot: &Path, release: &str) -> Result<PathBuf> {
    let wanted = sysroot.join("lib/rustlib/src");
    let present = || wanted.join("rust/library/core").is_dir();
    if !present() {
        // A link into a `target` folder that has been cleaned since.
        if wanted.is_symlink() {
            fs::remove_file(&wanted)?;
        }
        if let Err(error) =
            shell::run(Command::new("rustup").args(["component", "add", "rust-src"]))
        {
            eprintln!("warning: {error:#}; trying conda-forge");
            let prefix = tools::dir().join(format!("rust-src-{release}"));
            from_conda(&prefix, release)?;
            link(&prefix.join("lib/rustlib/src"), &wanted)?;
        }
    }
    ensure!(present(), "{} has no source of core", wanted.display());
    Ok(wanted.join("rust"))
}

/// Installs the source alone, without the second compiler that its package may ask for.
fn from_conda(prefix: &Path, release: &str) -> Result<()> {
    if prefix.join("lib/rustlib/src/rust").is_dir() {
        return Ok(());
    }
    tools::conda_into(prefix, &["--no-deps"], &[&format!("rust-src={release}")])
}

/// Builds bpf-linker against the LLVM that rustc ships, so that no second one is needed.
fn linker(sysroot: &Path, release: &str, llvm: &str) -> Result<PathBuf> {
    let prefix = tools::dir().join(format!("bpf-linker-rust-{release}"));
    let linker = prefix.join("bin/bpf-linker");
    if Command::new(&linker).arg("--version").output().is_ok_and(|ran| ran.status.success()) {
        return Ok(linker);
    }
    let is_llvm = |name: &str| name.starts_with("libLLVM.so.");
    let library = (fs::read_dir(sysroot.join("lib"))?.flatten())
        .find(|file| file.file_name().to_str().is_some_and(is_llvm))
        .context("this rustc ships no libLLVM; use a toolchain from rustup")?;
    fs::create_dir_all(prefix.join("lib"))?;
    link(&library.path(), &prefix.join("lib").join(library.file_name()))?;
    link(&library.path(), &prefix.join("lib/libLLVM.so"))?;

    eprintln!("Building {LINKER}, once");
    let major = llvm.split('.').next().unwrap_or(llvm);
    shell::run(
        shell::cargo()
            // LLVM does its work, so optimising it would only make the first run longer.
            .args(["install", LINKER, "--debug", "--locked", "--force", "--no-default-features"])
            .args(["--features", &format!("llvm-{major}"), "--root"])
            .arg(&prefix)
            .env("LLVM_PREFIX", &prefix)
            .env_remove("CARGO_TARGET_DIR"),
    )?;
    Ok(linker)
}

fn link(original: &Path, link: &Path) -> Result<()> {
    if link.is_symlink() {
        fs::remove_file(link)?;
    }
    symlink(original, link).with_context(|| format!("can't create the link {}", link.display()))
}
