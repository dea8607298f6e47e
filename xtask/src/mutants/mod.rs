//! `cargo xtask mutants`: shows that the simulator can fail. It puts each known fault into a copy
//! of the core in turn, and expects the simulator to catch it.

mod manage;
mod repair;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};

use crate::shell;

/// One failure, as edits to the core: a file, the text that it has once, and what to put there.
struct Mutant {
    name: &'static str,
    edits: &'static [(&'static str, &'static str, &'static str)],
}

/// Each mutant, with the simulator's mode that is to catch it.
fn all() -> impl Iterator<Item = (&'static str, &'static Mutant)> {
    let repair = repair::MUTANTS.iter().map(|mutant| ("repair", mutant));
    manage::MUTANTS.iter().map(|mutant| ("manage", mutant)).chain(repair)
}

pub(crate) fn run(name: &str) -> Result<()> {
    let copy = shell::root().join("target/mutants");
    let mut missed = Vec::new();
    for (mode, mutant) in all().filter(|(_, mutant)| mutant.name.contains(name)) {
        copy_sources(&copy)?;
        for (file, text) in mutate(mutant)? {
            fs::write(copy.join(file), text)?;
        }
        let mut sim = shell::cargo();
        sim.current_dir(&copy).env("RUSTFLAGS", "--cap-lints=allow").stderr(Stdio::inherit());
        let output = sim.args(["run", "--quiet", "--bin", "mountwarden-sim", "--", "--threads=1"]);
        let output = output.args(["--seeds=50000", "--mode", mode]);
        let output = output.output().context("can't start cargo")?;
        let report = String::from_utf8_lossy(&output.stdout);
        let verdict = report.lines().next().unwrap_or("it did not build");
        if output.status.code() == Some(1) {
            println!("{}\n   caught at {verdict}", mutant.name);
        } else {
            println!("{}\n   not caught: {verdict}", mutant.name);
            missed.push(mutant.name);
        }
    }
    ensure!(missed.is_empty(), "the simulator did not catch {missed:?}");
    Ok(())
}

/// The files that a mutant changes, with their new text.
fn mutate(mutant: &Mutant) -> Result<Vec<(PathBuf, String)>> {
    let edit = |&(file, old, new): &(&str, &str, &str)| {
        let file = Path::new("agent/core/src").join(file);
        let text = fs::read_to_string(shell::root().join(&file))?;
        let once = text.matches(old).count() == 1;
        ensure!(once, "{} no longer has {old:?} exactly once: update the mutant", file.display());
        Ok((file, text.replace(old, new)))
    };
    mutant.edits.iter().map(edit).collect()
}

/// Makes `to` a workspace of the core and the simulator alone.
fn copy_sources(to: &Path) -> Result<()> {
    for folder in ["agent/core", "tests/sim"] {
        copy_tree(&shell::root().join(folder), &to.join(folder))?;
    }
    fs::copy(shell::root().join("Cargo.lock"), to.join("Cargo.lock"))?;
    let manifest = fs::read_to_string(shell::root().join("Cargo.toml"))?;
    let lines = manifest.lines().map(|line| match line.starts_with("members") {
        true => r#"members = ["agent/core", "tests/sim"]"#,
        false => line,
    });
    Ok(fs::write(to.join("Cargo.toml"), lines.collect::<Vec<_>>().join("\n"))?)
}

fn copy_tree(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            copy_tree(&entry.path(), &to.join(entry.file_name()))?;
        } else {
            fs::copy(entry.path(), to.join(entry.file_name()))?;
        }
    }
    Ok(())
}

#[test]
fn every_mutant_still_applies_to_the_core() {
    for (_, mutant) in all() {
        assert_eq!(mutate(mutant).unwrap().len(), mutant.edits.len(), "{}", mutant.name);
    }
}
