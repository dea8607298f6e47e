//! Unpacks packages of any Debian suite, from the machine's apt mirror.
//!
//! apt gets a private source list and state, so this needs no root and changes nothing outside
//! `target/tools`.

use std::{
    env,
    fs::{self, File},
    path::Path,
    process::Command,
};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::{output, text};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
/// Names a Debian mirror, on a machine whose apt uses none.
const MIRROR: &str = "MOUNTWARDEN_DEBIAN_MIRROR";

/// Makes `dir` of the packages that `choose` names, unless it is there. Tests in any process may
/// ask at once.
pub(super) fn unpack(
    dir: &Path,
    suite: &str,
    choose: impl FnOnce(&Suite) -> Result<Vec<String>>,
) -> Result<()> {
    let parent = dir.parent().context("the folder has no parent")?;
    fs::create_dir_all(parent)?;
    let lock = File::create(dir.with_added_extension("lock"))?;
    lock.lock()?;
    if dir.is_dir() {
        return Ok(());
    }
    let suite = Suite::open(suite, TempDir::new_in(parent)?)?;
    output(suite.apt("apt-get").arg("download").args(choose(&suite)?))?;
    let unpacked = suite.work.path().join("unpacked");
    for file in fs::read_dir(&suite.work)? {
        let path = file?.path();
        if path.extension().is_some_and(|extension| extension == "deb") {
            output(Command::new("dpkg-deb").arg("--extract").args([&path, &unpacked]))?;
        }
    }
    Ok(fs::rename(unpacked, dir)?)
}

/// A suite whose list of packages was downloaded.
pub(super) struct Suite {
    work: TempDir,
}

impl Suite {
    fn open(name: &str, work: TempDir) -> Result<Self> {
        ensure!(Path::new(KEYRING).exists(), "install the package debian-archive-keyring");
        let source = format!("deb [arch=amd64 signed-by={KEYRING}] {} {name} main\n", mirror()?);
        fs::write(work.path().join("sources.list"), source)?;
        fs::write(work.path().join("status"), "")?;
        for dir in ["lists/partial", "cache/archives/partial", "none"] {
            fs::create_dir_all(work.path().join(dir))?;
        }
        let suite = Self { work };
        output(suite.apt("apt-get").args(["update", "--error-on=any"]))?;
        Ok(suite)
    }

    /// What `apt-cache` prints for these arguments.
    pub(super) fn ask(&self, args: &[&str]) -> Result<String> {
        text(self.apt("apt-cache").args(args))
    }

    fn apt(&self, program: &str) -> Command {
        let mut apt = Command::new(program);
        apt.current_dir(&self.work).env("LC_ALL", "C");
        for (setting, path) in [
            ("Dir::Etc::SourceList", "sources.list"),
            ("Dir::Etc::SourceParts", "none"),
            ("Dir::State::Lists", "lists"),
            ("Dir::State::Status", "status"),
            ("Dir::Cache", "cache"),
        ] {
            apt.arg(format!("-o{setting}={}", self.work.path().join(path).display()));
        }
        apt.args([
            "-oAPT::Architecture=amd64",
            "-oAcquire::Languages=none",
            "-oAcquire::Retries=3",
        ]);
        apt
    }
}

fn mirror() -> Result<String> {
    if let Ok(mirror) = env::var(MIRROR) {
        return Ok(mirror);
    }
    let list = ["indextargets", "--no-release-info", "--format", "$(REPO_URI)"];
    let sources = text(Command::new("apt-get").args(list))?;
    let is_debian = |uri: &&str| {
        ["/debian", "/debian.list"].iter().any(|end| uri.trim_end_matches('/').ends_with(end))
    };
    let mirror = sources.lines().find(is_debian);
    Ok(mirror.with_context(|| format!("apt uses no Debian mirror: name one in {MIRROR}"))?.into())
}
