//! Fetches Debian's cloud kernels, and finds their modules.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use super::{
    debian::{self, Suite},
    output,
};

/// The packages that newer suites split a kernel into.
const PARTS: [&str; 3] = ["linux-base-", "linux-binary-", "linux-modules-"];

/// A kernel to boot: the newest of its series that a Debian suite has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    /// From bullseye. It has no `mount_setattr`.
    V5_10,
    /// From bookworm. It has no statmount.
    V6_1,
    /// From trixie. Its statmount does not give a mount's source.
    V6_12,
    /// From trixie-backports: the first of these with all that the hooks and fanotify need.
    V6_18,
    /// From trixie-backports.
    Latest,
}

impl Kernel {
    /// All of them, oldest first.
    pub const ALL: [Self; 5] = [Self::V5_10, Self::V6_1, Self::V6_12, Self::V6_18, Self::Latest];

    fn suite(self) -> &'static str {
        match self {
            Self::V5_10 => "bullseye",
            Self::V6_1 => "bookworm",
            Self::V6_12 => "trixie",
            Self::V6_18 | Self::Latest => "trixie-backports",
        }
    }

    /// Its version's first two numbers, or `latest`.
    pub fn series(self) -> &'static str {
        match self {
            Self::V5_10 => "5.10",
            Self::V6_1 => "6.1",
            Self::V6_12 => "6.12",
            Self::V6_18 => "6.18",
            Self::Latest => "latest",
        }
    }

    /// Downloads it ahead of the first boot.
    pub fn install(self) -> Result<()> {
        self.fetch().map(drop)
    }

    /// Downloads it, unless that was done before.
    pub(super) fn fetch(self) -> Result<Unpacked> {
        let dir = crate::tools::dir().join("kernels").join(self.series());
        debian::unpack(&dir, self.suite(), |suite| self.packages(suite)).with_context(|| {
            format!("can't fetch Linux {} from Debian {}", self.series(), self.suite())
        })?;
        let mut files = Vec::new();
        list(&dir, &mut files)?;
        Ok(Unpacked { files })
    }

    fn packages(self, suite: &Suite) -> Result<Vec<String>> {
        let series =
            if self == Self::Latest { String::new() } else { format!("{}.", self.series()) };
        let names = suite.ask(&["pkgnames", &format!("linux-image-{series}")])?;
        let image = (names.lines().filter(|name| name.ends_with("-cloud-amd64")))
            .max_by_key(|name| numbers(name))
            .context("it has no cloud kernel")?;
        let needs = suite.ask(&["depends", image])?;
        let parts = (needs.lines().filter_map(|line| line.trim().strip_prefix("Depends: ")))
            .filter(|name| PARTS.iter().any(|part| name.starts_with(part)));
        Ok(parts.chain([image]).map(String::from).collect())
    }
}

/// The numbers of the version in a package's name, to sort by.
fn numbers(package: &str) -> Vec<u32> {
    package.split(['.', '-', '+']).filter_map(|part| part.parse().ok()).collect()
}

fn list(dir: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            list(&entry.path(), files)?;
        } else if entry.file_type()?.is_file() {
            files.push(entry.path());
        }
    }
    Ok(())
}

/// The files of a kernel's packages.
pub(super) struct Unpacked {
    files: Vec<PathBuf>,
}

/// A module's name and content.
type Module = (String, Vec<u8>);

impl Unpacked {
    pub(super) fn image(&self) -> Result<PathBuf> {
        self.find(|name| name.starts_with("vmlinuz")).cloned().context("the kernel has no image")
    }

    /// These modules and those that they need, in the order to load them. Built-in ones are left
    /// out.
    pub(super) fn modules(&self, optional: &[String], names: &[String]) -> Result<Vec<Module>> {
        let mut ordered = Vec::new();
        for name in optional {
            self.add_module(name, &mut ordered)?;
        }
        for name in names {
            let found = self.add_module(name, &mut ordered)?;
            ensure!(found || self.is_built_in(name)?, "the kernel has no module {name}");
        }
        Ok(ordered)
    }

    fn add_module(&self, name: &str, ordered: &mut Vec<Module>) -> Result<bool> {
        let name = name.replace('-', "_");
        let Some(path) = self.find(|file| is_module(file, &name)) else { return Ok(false) };
        if ordered.iter().any(|(added, _)| *added == name) {
            return Ok(true);
        }
        let module = match path.extension() {
            Some(end) if end == "xz" => output(Command::new("busybox").arg("xzcat").arg(path))?,
            _ => fs::read(path)?,
        };
        for needed in dependencies(&module) {
            self.add_module(&needed, ordered)?;
        }
        ordered.push((name, module));
        Ok(true)
    }

    fn is_built_in(&self, name: &str) -> Result<bool> {
        let list = self.find(|file| file == "modules.builtin").context("no modules.builtin")?;
        let list = fs::read_to_string(list)?;
        Ok(list
            .lines()
            .filter_map(|line| line.rsplit('/').next())
            .any(|file| is_module(file, name)))
    }

    fn find(&self, wanted: impl Fn(&str) -> bool) -> Option<&PathBuf> {
        let name = |path: &Path| path.file_name().and_then(|name| name.to_str().map(&wanted));
        self.files.iter().find(|path| name(path) == Some(true))
    }
}

fn is_module(file: &str, name: &str) -> bool {
    let stem = file.trim_end_matches(".xz").strip_suffix(".ko");
    stem.is_some_and(|stem| stem.replace('-', "_") == name.replace('-', "_"))
}

/// What a module's `.modinfo` strings say that it needs. A checksum is asked for by its algorithm's
/// name, which the generic module provides.
fn dependencies(module: &[u8]) -> Vec<String> {
    let mut names = Vec::new();
    for entry in module.split(|&byte| byte == 0).filter_map(|entry| str::from_utf8(entry).ok()) {
        if let Some(list) = entry.strip_prefix("depends=") {
            names.extend(list.split_terminator(',').map(String::from));
        } else if let Some(list) = entry.strip_prefix("softdep=pre:") {
            names.extend(list.split_whitespace().map(|name| format!("{name}_generic")));
        }
    }
    names
}
