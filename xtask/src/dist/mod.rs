//! `cargo xtask dist`: the static binary, as a tarball and as an OCI image, with their SBOM.

mod archive;
mod compile;
mod image;
pub(crate) mod plugin;
mod sbom;

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

pub(crate) use self::{
    archive::Archive,
    compile::{Arch, compile},
    image::Image,
};
use crate::{run::binary, shell};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The name that the chart expects by default. No public registry can answer for it.
pub(crate) const IMAGE: &str = concat!("localhost/mountwarden:", env!("CARGO_PKG_VERSION"));

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The name that the image gets when it is imported
    #[arg(long, default_value = IMAGE, value_name = "REGISTRY/NAME:TAG", value_parser = reference)]
    image: String,
    /// The machines that it is for. Several also get one image index
    #[arg(long, default_value = "amd64", value_delimiter = ',')]
    arch: Vec<Arch>,
}

/// What a build leaves.
pub(crate) struct Release {
    pub(crate) binary: PathBuf,
    pub(crate) tarball: PathBuf,
    pub(crate) image: PathBuf,
    /// The image's files, as a tar.
    layer: Vec<u8>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let mut layers = Vec::new();
    for &arch in &options.arch {
        let release = build(&options.image, arch)?;
        println!("{}\n{}", release.tarball.display(), release.image.display());
        layers.push((arch, release.layer));
    }
    if layers.len() > 1 {
        let images = layers.iter().map(|(arch, layer)| (image(&options.image, *arch), &layer[..]));
        let name = format!("mountwarden-{VERSION}-linux.oci.tar");
        write(&name, &Image::pack_index(&Vec::from_iter(images), &options.image)?)?;
        write("SHA256SUMS", checksums()?.as_bytes())?;
        println!("{}", dir().join(name).display());
    }
    Ok(())
}

fn image(name: &str, arch: Arch) -> Image<'_> {
    let labels = &[("title", "mountwarden"), ("version", VERSION), ("licenses", "Apache-2.0")];
    Image { name, arch, command: &["mountwarden", "run"], labels }
}

pub(crate) fn build(name: &str, arch: Arch) -> Result<Release> {
    let binary = compile(arch)?;
    let (program, license) = (read(&binary)?, read(&shell::root().join("LICENSE"))?);
    let (top, sbom) =
        (format!("mountwarden-{VERSION}-linux-{}", arch.name()), sbom::describe(arch)?);

    let mut tarball = Archive::default();
    tarball.program(&format!("{top}/mountwarden"), &program)?;
    tarball.link(&format!("{top}/kubectl-mountwarden"), "mountwarden")?;
    tarball.file(&format!("{top}/LICENSE"), &license)?;
    let runnable = if arch.is_native() { binary.clone() } else { native()? };
    for (path, content) in extras(&runnable)? {
        tarball.file(&format!("{top}/{path}"), &content)?;
    }

    let mut files = Archive::default();
    files.program("usr/local/bin/mountwarden", &program)?;
    files.file("usr/share/licenses/mountwarden/LICENSE", &license)?;
    files.file("usr/share/sbom/mountwarden.cdx.json", &sbom)?;
    let layer = files.finish()?;

    let outputs = [
        (format!("{top}.tar.gz"), archive::gzip(&tarball.finish()?)?),
        (format!("{top}.oci.tar"), image(name, arch).pack(&layer)?),
        (format!("{top}.cdx.json"), sbom),
    ];
    outputs.iter().try_for_each(|(name, content)| write(name, content))?;
    write("SHA256SUMS", checksums()?.as_bytes())?;
    let [tarball, image, _] = outputs.map(|(name, _)| dir().join(name));
    Ok(Release { binary, tarball, image, layer })
}

/// A binary that runs here.
fn native() -> Result<PathBuf> {
    shell::run(shell::cargo().args("build --workspace --examples --bin mountwarden".split(' ')))?;
    binary("mountwarden")
}

/// The unit, completions and manual pages, each with its place under a prefix such as `/usr/local`.
fn extras(program: &Path) -> Result<Vec<(String, Vec<u8>)>> {
    let unit = read(&shell::root().join("deploy/systemd/mountwarden.service"))?;
    let mut files = vec![("lib/systemd/system/mountwarden.service".to_owned(), unit)];
    for (shell, path) in [
        ("bash", "share/bash-completion/completions/mountwarden"),
        ("zsh", "share/zsh/site-functions/_mountwarden"),
        ("fish", "share/fish/vendor_completions.d/mountwarden.fish"),
    ] {
        let script = shell::output(Command::new(program).env_clear().args(["completions", shell]))?;
        files.push((path.into(), (script + "\n").into()));
    }
    let pages = shell::root().join("target/static/man");
    shell::run(Command::new(program).env_clear().arg("man").arg(&pages))?;
    for name in names(&pages)? {
        files.push((format!("share/man/man1/{name}"), read(&pages.join(name))?));
    }
    Ok(files)
}

/// Those of each architecture that has been built.
fn checksums() -> Result<String> {
    let own = names(&dir())?
        .into_iter()
        .filter(|name| name.starts_with(&format!("mountwarden-{VERSION}-")));
    own.map(|name| Ok(format!("{}  {name}\n", archive::sha256(&read(&dir().join(&name))?))))
        .collect()
}

fn names(dir: &Path) -> Result<BTreeSet<String>> {
    let entries = fs::read_dir(dir).with_context(|| format!("can't list {}", dir.display()))?;
    entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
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
