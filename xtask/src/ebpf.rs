//! Builds and lints the kernel programs.
//!
//! The built object is committed, so that `cargo build` needs nothing but stable Rust.

#[path = "../../ebpf/stamp.rs"]
mod stamp;
mod toolchain;

use std::{
    env,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use self::toolchain::Toolchain;
use crate::{shell, tools};

const TARGET: &str = "bpfel-unknown-none";

/// Builds the kernel programs, and updates the committed object and its stamp if they differ.
pub(crate) fn build() -> Result<()> {
    let toolchain = Toolchain::install()?;
    shell::run(&mut cargo("build", &toolchain))?;
    let built = target_dir().join(TARGET).join("release/mountwarden-ebpf");
    let stripped = target_dir().join(stamp::OBJECT);
    // The kernel wants the BTF. The DWARF that it was made from is nine tenths of the file.
    shell::run(toolchain.objcopy().arg("--strip-debug").args([&built, &stripped]))?;
    let object = fs::read(&stripped).context("can't read the built object")?;
    let committed = dir().join(stamp::OBJECT);
    if fs::read(&committed).map(without_crate_ids).ok() != Some(without_crate_ids(object.clone())) {
        update(&committed, &object)?;
    }
    let stamp = stamp::compute(&dir()).context("can't hash the kernel programs")?;
    update(&dir().join(stamp::STAMP), stamp.as_bytes())
}

/// Checks the kernel programs with rustfmt and clippy.
pub(crate) fn lint() -> Result<()> {
    shell::run(shell::cargo().current_dir(dir().join("programs")).args(["fmt", "--check"]))?;
    let toolchain = Toolchain::install()?;
    shell::run(cargo("clippy", &toolchain).args(["--", "-D", "warnings"]))
}

/// The standard library's source, which is installed if it is missing.
pub(crate) fn rust_source() -> Result<PathBuf> {
    Ok(Toolchain::install()?.source)
}

fn dir() -> PathBuf {
    shell::root().join("ebpf")
}

fn target_dir() -> PathBuf {
    tools::dir().join("ebpf")
}

/// Cargo, set up for the BPF target. No `core` is shipped for that, so it is built from source,
/// which stable Rust allows under `RUSTC_BOOTSTRAP`.
fn cargo(subcommand: &str, toolchain: &Toolchain) -> Command {
    let mut cargo = shell::cargo();
    cargo
        .current_dir(dir().join("programs"))
        .args([subcommand, "--release", "--locked", "--target", TARGET, "-Zbuild-std=core"])
        .arg("--target-dir")
        .arg(target_dir())
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", rustflags(toolchain).join("\x1f"));
    // The object is committed, so it must not follow one developer's settings for the agent.
    let is_profile = |name: &OsString| name.as_encoded_bytes().starts_with(b"CARGO_PROFILE_");
    for name in env::vars_os().map(|(name, _)| name).filter(is_profile) {
        cargo.env_remove(name);
    }
    cargo
}

/// The object must hold no path of the machine that built it. Of two remappings the later wins.
fn rustflags(toolchain: &Toolchain) -> Vec<String> {
    let remap = |from: &Path, to| format!("--remap-path-prefix={}={to}", from.display());
    let mut flags = vec![
        format!("-Clinker={}", toolchain.linker.display()),
        "-Clink-arg=--btf".to_owned(),
        // aya-ebpf wants an architecture, though these programs use nothing that depends on it.
        "--cfg=bpf_target_arch=\"x86_64\"".to_owned(),
        remap(shell::root(), "/mountwarden"),
        remap(&toolchain.source, "/rust"),
    ];
    flags.extend(toolchain.source.canonicalize().map(|source| remap(&source, "/rust")));
    flags.extend(registries().map(|registry| remap(&registry, "/crates")));
    flags
}

/// The folders that cargo unpacks crates into. Their names tell which mirror is in use.
fn registries() -> impl Iterator<Item = PathBuf> {
    let home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let home = home.or_else(|| Some(env::home_dir()?.join(".cargo"))).unwrap_or_default();
    fs::read_dir(home.join("registry/src")).into_iter().flatten().flatten().map(|dir| dir.path())
}

/// Blanks the crate's id in each mangled name. It derives from where the checkout lies, so the same
/// programs would otherwise count as changed in every clone.
fn without_crate_ids(mut object: Vec<u8>) -> Vec<u8> {
    const AFTER_ID: &[u8] = b"_16mountwarden_ebpf";
    for end in 0..object.len() {
        if object[end..].starts_with(AFTER_ID) {
            let name = object[..end].iter_mut().rev();
            name.take_while(|byte| byte.is_ascii_alphanumeric()).for_each(|byte| *byte = b'0');
        }
    }
    object
}

/// Leaves a file alone if it has this content, so that nothing is rebuilt for it.
fn update(path: &Path, content: &[u8]) -> Result<()> {
    if fs::read(path).is_ok_and(|old| old == content) {
        return Ok(());
    }
    eprintln!("Updating {}", path.display());
    fs::write(path, content).with_context(|| format!("can't write {}", path.display()))
}

#[test]
fn objects_differ_by_their_code_and_not_by_their_crate_id() {
    let object = |code: &str, id: &str| {
        without_crate_ids(format!("{code}\0_RNvNtCs{id}_16mountwarden_ebpf5hooks4step\0").into())
    };
    assert_eq!(object("a", "b9lhqQNnSgB"), object("a", "lMdRWsejLSH"));
    assert_ne!(object("a", "b9lhqQNnSgB"), object("b", "b9lhqQNnSgB"));
}
