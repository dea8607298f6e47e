//! Runs other programs, with errors that name the command.

use std::{
    env,
    ffi::OsStr,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

/// What stays in the environment through sudo, beside `MOUNTWARDEN_*`.
const KEPT: [&str; 5] = ["CI", "KUBECONFIG", "NO_COLOR", "PROPTEST_RNG_SEED", "RUST_BACKTRACE"];

/// The top of the repository.
pub(crate) fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies in the repository")
}

/// The cargo that runs this task, started at the top of the repository.
pub(crate) fn cargo() -> Command {
    cargo_tool(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()))
}

/// Cargo or a program that starts it, at the top of the repository.
pub(crate) fn cargo_tool(program: impl AsRef<OsStr>) -> Command {
    let mut cargo = Command::new(program);
    cargo.current_dir(root());
    // `cargo run` describes xtask in these. Build scripts that watch them would run again.
    let describes_xtask =
        |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_str().is_some_and(describes_xtask)) {
        cargo.env_remove(name);
    }
    cargo
}

/// Whether this process is root's.
pub(crate) fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

/// A command that runs `program` as root: directly if this process is root's, else through sudo.
pub(crate) fn sudo(program: impl AsRef<OsStr>) -> Result<Command> {
    if is_root() {
        return Ok(Command::new(program));
    }
    let program = program.as_ref();
    let sudo = which("sudo").with_context(|| {
        format!("{} needs root, and sudo is not installed: run this as root", program.display())
    })?;
    let mut command = Command::new(sudo);
    let ours = |name: &String| name.starts_with("MOUNTWARDEN_") || KEPT.contains(&name.as_str());
    let kept: Vec<_> =
        env::vars_os().filter_map(|(name, _)| name.into_string().ok()).filter(ours).collect();
    if !kept.is_empty() {
        command.arg(format!("--preserve-env={}", kept.join(",")));
    }
    command.arg(program);
    Ok(command)
}

/// Where a program is: on `PATH`, or in the system directories that a user's `PATH` leaves out.
pub(crate) fn which(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .chain(["/usr/sbin", "/sbin"].map(PathBuf::from))
        .map(|dir| dir.join(name))
        .find(|program| program.is_file())
}

/// Runs a command to its end, and fails if it does.
pub(crate) fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("can't start `{}`", show(command)))?;
    ensure!(status.success(), "`{}` failed ({status})", show(command));
    Ok(())
}

/// Runs a command as [`run`] does, and returns its standard output, trimmed.
pub(crate) fn output(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("can't start `{}`", show(command)))?;
    ensure!(output.status.success(), "`{}` failed ({})", show(command), output.status);
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// A word as it must be typed into a shell.
pub(crate) fn quote(word: impl AsRef<OsStr>) -> String {
    let word = word.as_ref().to_string_lossy();
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_./=:,+@".contains(c);
    if !word.is_empty() && word.chars().all(plain) {
        word.into_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

fn show(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    words.map(quote).collect::<Vec<_>>().join(" ")
}
