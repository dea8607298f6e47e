//! Installs outside programs, from the system's packages or from conda-forge.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::shell;

/// Where outside programs and other downloads are kept. The tests look here too.
pub(crate) fn dir() -> PathBuf {
    shell::root().join("target/tools")
}

/// The environment that [`conda`] installs into.
pub(crate) fn conda_prefix() -> PathBuf {
    dir().join("conda")
}

/// Where an outside program is, if it is installed.
pub(crate) fn find(program: &str) -> Option<PathBuf> {
    let ours = conda_prefix().join("bin").join(program);
    if ours.is_file() { Some(ours) } else { shell::which(program) }
}

/// Installs Debian or Ubuntu packages.
pub(crate) fn apt(packages: &[&str]) -> Result<()> {
    let names = packages.join(" ");
    ensure!(
        shell::which("apt-get").is_some(),
        "there is no apt-get here: install your system's packages for {names}"
    );
    eprintln!("Installing with apt-get: {names}");
    update_apt();
    apt_get(&[&["install", "--yes", "--no-install-recommends"], packages].concat())
}

fn apt_get(args: &[&str]) -> Result<()> {
    let mut env = shell::sudo("env")?;
    shell::run(env.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]).args(args))
}

/// One unreachable source fails the update, while the others may have all that is needed.
fn update_apt() {
    if let Err(error) = apt_get(&["update"]) {
        eprintln!("warning: {error:#}");
    }
}

/// Unpacks Debian packages into a folder of this name, and returns it. That is for those that would
/// start a service if they were installed. Of `a|b`, the first that apt has is taken.
pub(crate) fn unpack(name: &str, packages: &[&str]) -> Result<PathBuf> {
    let (unpacked, draft) = (dir().join(name), dir().join(format!("{name}.new")));
    if unpacked.is_dir() {
        return Ok(unpacked);
    }
    eprintln!("Unpacking from apt: {}", packages.join(" "));
    update_apt();
    fs::create_dir_all(&draft)?;
    let exists = |package: &&str| {
        let shown = Command::new("apt-cache").args(["show", package]).output();
        shown.is_ok_and(|shown| !shown.stdout.is_empty())
    };
    for choices in packages {
        let package = choices.split('|').find(exists);
        let package = package.with_context(|| format!("apt has no package {choices}"))?;
        shell::run(Command::new("apt-get").args(["-qq", "download", package]).current_dir(&draft))?;
    }
    for package in fs::read_dir(&draft)?.collect::<Result<Vec<_>, _>>()? {
        if package.path().extension().is_some_and(|extension| extension == "deb") {
            shell::run(Command::new("dpkg-deb").arg("--extract").args([&package.path(), &draft]))?;
        }
    }
    fs::rename(draft, &unpacked)?;
    Ok(unpacked)
}

/// Installs conda-forge packages, such as `etcd` or `rust-src=1.95.0`, into [`conda_prefix`].
pub(crate) fn conda(packages: &[&str]) -> Result<()> {
    conda_into(&conda_prefix(), &[], packages)
}

/// As [`conda`], into any environment and with further flags for the installer.
pub(crate) fn conda_into(prefix: &Path, flags: &[&str], packages: &[&str]) -> Result<()> {
    let names = packages.join(" ");
    let installer = ["micromamba", "mamba", "conda"].into_iter().find_map(shell::which);
    let installer = installer.with_context(|| {
        format!("installing {names} from conda-forge takes micromamba, mamba or conda on PATH")
    })?;
    eprintln!("Installing from conda-forge: {names}");
    let verb = if prefix.join("conda-meta").is_dir() { "install" } else { "create" };
    shell::run(
        Command::new(installer)
            .args([verb, "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"])
            .args(flags)
            .arg("--prefix")
            .arg(prefix)
            .args(packages),
    )
}

/// Installs the Debian package of each `(program, package)` whose program is missing. An absolute
/// path stands for any file.
pub(crate) fn need_apt(programs: &[(&str, &str)]) -> Result<()> {
    let (missing, packages): (Vec<_>, Vec<_>) =
        programs.iter().copied().filter(|(program, _)| find(program).is_none()).unzip();
    if missing.is_empty() {
        return Ok(());
    }
    apt(&packages).with_context(|| format!("missing: {}", missing.join(", ")))
}

/// Installs each `(program, "package=version")` from conda-forge, in that very version. Failing
/// that, programs that are there already will do.
pub(crate) fn need_conda(programs: &[(&str, &str)]) -> Result<()> {
    let (missing, packages): (Vec<_>, Vec<_>) =
        programs.iter().copied().filter(|(_, package)| !conda_has(package)).unzip();
    if missing.is_empty() {
        return Ok(());
    }
    match conda(&packages) {
        Err(error) if missing.iter().all(|program| find(program).is_some()) => {
            eprintln!("warning: {error:#}; using the versions that are installed");
            Ok(())
        }
        installed => installed.with_context(|| format!("missing: {}", missing.join(", "))),
    }
}

fn conda_has(package: &str) -> bool {
    let prefix = format!("{}-", package.replace('=', "-"));
    let mut installed = fs::read_dir(conda_prefix().join("conda-meta")).into_iter().flatten();
    installed.any(|it| it.is_ok_and(|it| it.file_name().to_string_lossy().starts_with(&prefix)))
}
