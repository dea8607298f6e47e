//! `cargo xtask fuzz`: the checks of `tests/parsers` under libFuzzer, on stable Rust.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::{shell, tools};

/// What libFuzzer needs to see coverage. A sanitizer would take nightly Rust.
const RUSTFLAGS: [&str; 5] = [
    "-Cpasses=sancov-module",
    "-Cllvm-args=-sanitizer-coverage-level=4",
    "-Cllvm-args=-sanitizer-coverage-inline-8bit-counters",
    "-Cllvm-args=-sanitizer-coverage-pc-table",
    "-Cllvm-args=-sanitizer-coverage-trace-compares",
];
const TARGET: &str = "MOUNTWARDEN_FUZZ_TARGET";

/// Fuzzes one parser, or each in turn. The inputs found are kept for the next run.
pub(crate) fn run(only: Option<&str>, seconds: u32) -> Result<()> {
    let fuzzer = build()?;
    let corpus = dir().join("corpus");
    fs::create_dir_all(&corpus)?;
    let samples = Command::new(&fuzzer).current_dir(&corpus).env_remove(TARGET).output()?;
    ensure!(samples.status.success(), "{}", String::from_utf8_lossy(&samples.stderr));
    let folders = fs::read_dir(&corpus)?.flatten();
    let mut names: Vec<_> = folders.filter_map(|it| it.file_name().into_string().ok()).collect();
    names.sort();
    if let Some(only) = only {
        let known = names.iter().any(|name| name == only);
        ensure!(known, "there is no target {only:?}, only {}", names.join(", "));
        names = vec![only.into()];
    }
    let mut failed = Vec::new();
    for name in names {
        if !fuzz(&fuzzer, &corpus, &name, seconds)? {
            failed.push(name);
        }
    }
    let (names, fuzzer) = (failed.join(", "), shell::quote(&fuzzer));
    ensure!(failed.is_empty(), "{names} failed. To repeat an input: {TARGET}=NAME {fuzzer} FILE");
    Ok(())
}

/// Whether the target held. libFuzzer's own output is shown only if not.
fn fuzz(fuzzer: &Path, corpus: &Path, name: &str, seconds: u32) -> Result<bool> {
    let mut fuzz = Command::new(fuzzer);
    fuzz.env(TARGET, name).arg(corpus.join(name)).arg(format!("-max_total_time={seconds}"));
    fuzz.arg(format!("-artifact_prefix={}/{name}-", dir().display()));
    fuzz.args(["-timeout=10", "-verbosity=0", "-print_funcs=0", "-print_final_stats=1"]);
    let output = fuzz.output().context("can't start the fuzzer")?;
    let log = String::from_utf8_lossy(&output.stderr);
    let runs = log.lines().find_map(|line| line.strip_prefix("stat::number_of_executed_units:"));
    match runs.filter(|_| output.status.success()) {
        Some(runs) => println!("{name:<10} {:>9} executions", runs.trim()),
        None => eprintln!("==> {name} FAILED\n{log}"),
    }
    Ok(output.status.success())
}

/// Checks the formatting of the one file that the workspace's own check does not reach.
pub(crate) fn lint() -> Result<()> {
    shell::run(cargo().args(["fmt", "--check"]))
}

fn dir() -> PathBuf {
    tools::dir().join("fuzz")
}

fn cargo() -> Command {
    let mut cargo = shell::cargo();
    cargo.current_dir(shell::root().join("fuzz"));
    cargo
}

fn build() -> Result<PathBuf> {
    tools::need_apt(&[("c++", "g++")])?;
    // Starting from the workspace's lock file, it fuzzes the very dependencies that are shipped.
    fs::copy(shell::root().join("Cargo.lock"), shell::root().join("fuzz/Cargo.lock"))
        .context("can't copy Cargo.lock to fuzz/")?;
    let host = shell::output(Command::new("rustc").args(["--print", "host-tuple"]))?;
    // With a target named, the flags stay off build scripts, which could not link with them.
    let mut build = cargo();
    build.args(["build", "--target", &host, "--target-dir"]).arg(dir());
    shell::run(build.env("CARGO_ENCODED_RUSTFLAGS", RUSTFLAGS.join("\x1f")))?;
    Ok(dir().join(host).join("debug/mountwarden-fuzz"))
}
