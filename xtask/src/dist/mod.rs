//! `cargo xtask dist`: the static binary, as a tarball and as an OCI image.

mod archive;
mod image;

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

pub(crate) use self::{archive::Archive, image::Image};
use crate::shell;

/// With `crt-static` this links glibc in, and every toolchain for Linux on x86-64 has it.
const TARGET: &str = "x86_64-unknown-linux-gnu";
const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The name that the chart expects by default. No public registry can answer for it.
const IMAGE: &str = concat!("localhost/mountwarden:", env!("CARGO_PKG_VERSION"));

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The name that the image gets when it is imported
    #[arg(long, default_value = IMAGE, value_name = "REGISTRY/NAME:TAG", value_parser = reference)]
    image: String,
}

impl Default for Options {
    fn default() -> Self {
        Self { image: IMAGE.into() }
    }
}

/// What a build leaves.
pub(crate) struct Release {
    pub(crate) binary: PathBuf,
    pub(crate) tarball: PathBuf,
    pub(crate) image: PathBuf,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let release = build(options)?;
    println!("{}\n{}", release.tarball.display(), release.image.display());
    Ok(())
}

pub(crate) fn build(options: &Options) -> Result<Release> {
    let binary = compile()?;
    let (program, license) = (read(&binary)?, read(&shell::root().join("LICENSE"))?);

    let top = format!("mountwarden-{VERSION}-linux-amd64");
    let mut tarball = Archive::default();
    tarball.program(&format!("{top}/mountwarden"), &program)?;
    tarball.link(&format!("{top}/kubectl-mountwarden"), "mountwarden")?;
    tarball.file(&format!("{top}/LICENSE"), &license)?;

    let mut files = Archive::default();
    files.program("usr/local/bin/mountwarden", &program)?;
    files.file("usr/share/licenses/mountwarden/LICENSE", &license)?;
    let labels = [("title", "mountwarden"), ("version", VERSION), ("licenses", "Apache-2.0")];
    let image = Image { name: &options.image, command: &["mountwarden", "run"], labels: &labels };

    let outputs = [
        (format!("{top}.tar.gz"), archive::gzip(&tarball.finish()?)?),
        (format!("{top}.oci.tar"), image.pack(files)?),
    ];
    let mut sums = String::new();
    for (name, content) in &outputs {
        write(name, content)?;
        sums += &format!("{}  {name}\n", archive::sha256(content));
    }
    write("SHA256SUMS", sums.as_bytes())?;
    let [tarball, image] = outputs.map(|(name, _)| dir().join(name));
    Ok(Release { binary, tarball, image })
}

/// Builds a binary that needs no loader, and names no directory of this machine.
fn compile() -> Result<PathBuf> {
    let cargo_home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let cargo_home = cargo_home.or_else(|| Some(env::home_dir()?.join(".cargo")));
    let cargo_home = cargo_home.context("neither CARGO_HOME nor HOME is set")?;
    let flags = [
        "-Ctarget-feature=+crt-static".into(),
        format!("--remap-path-prefix={}=/cargo", cargo_home.display()),
        format!("--remap-path-prefix={}=/mountwarden", shell::root().display()),
    ];
    let target_dir = shell::root().join("target/static");
    let mut cargo = shell::cargo();
    cargo.args(["build", "--release", "--locked", "--package", "mountwarden", "--target", TARGET]);
    cargo.arg("--target-dir").arg(&target_dir);
    shell::run(cargo.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")))
        .context("a static build needs glibc's libc.a (libc6-dev, or glibc-static)")?;
    Ok(target_dir.join(TARGET).join("release/mountwarden"))
}

fn dir() -> PathBuf {
    shell::root().join("target/dist")
}

pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("can't read {}", path.display()))
}

fn write(name: &str, content: &[u8]) -> Result<()> {
    let path = dir().join(name);
    let written = fs::create_dir_all(dir()).and_then(|()| fs::write(&path, content));
    written.with_context(|| format!("can't write {}", path.display()))
}

/// Runtimes complete a short name in different ways, so only a whole one is taken.
fn reference(text: &str) -> Result<String> {
    let plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "./:_-".contains(c));
    let (registry, rest) = text.split_once('/').unwrap_or_default();
    let (name, tag) = rest.split_once(':').unwrap_or_default();
    let is_host = registry == "localhost" || registry.contains(['.', ':']);
    let whole = is_host && !name.is_empty() && !tag.is_empty() && !tag.contains([':', '/']);
    ensure!(plain && whole, "write a whole name, as in registry.example/mountwarden:{VERSION}");
    Ok(text.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_needs_a_registry_a_name_and_a_tag() {
        for whole in [IMAGE, "registry.example:5000/ops/mountwarden:v1"] {
            assert!(reference(whole).is_ok(), "{whole}");
        }
        for short in ["", "mountwarden:1", "ops/mountwarden:1", "a.example/b", "a.example/b c:1"] {
            assert!(reference(short).is_err(), "{short}");
        }
    }
}
