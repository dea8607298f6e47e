//! `cargo xtask mutants`: shows that the simulator can fail. It puts each of kubelet's five
//! failures into a copy of the core in turn, and expects the simulator to catch it.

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

const MUTANTS: [Mutant; 5] = [
    Mutant {
        name: "1. At boot, a bind from the node's own disk is not taken for a mount",
        edits: &[(
            "reconciler/news.rs",
            "let site = mount.site.clone();",
            "if mount.content.device == (8, 0) && self.tasks.is_empty() { return; }
             let site = mount.site.clone();",
        )],
    },
    Mutant {
        name: "2. A directory that survived a reboot counts as a mount",
        edits: &[
            (
                "reconciler/identity.rs",
                "let mounted = node.mounted.holds_volume(site) &&",
                "let mounted =",
            ),
            (
                "node.rs",
                "self.mounted.has(site, Position::At) &&",
                "self.recorded.get(site).is_some() &&",
            ),
        ],
    },
    Mutant {
        name: "3. A claim that resolves after reconstruction changes nothing",
        edits: &[(
            "reconciler/news.rs",
            "let before = self.node.desired.pod(uid).cloned();",
            "let before = self.node.desired.pod(uid).cloned();
             let mut probe = self.node.desired.clone();
             change(&mut probe);
             let late = before.as_ref().is_some_and(|pod| pod.specs().next().is_none())
                 && probe.pod(uid).is_some_and(|pod| pod.specs().next().is_some());
             if late && self.node.recorded.of_pod(uid).next().is_some() { return; }
             let change = |desired: &mut Desired| *desired = probe;",
        )],
    },
    Mutant {
        name: "4. Cleanup is tried once, whether or not the driver has registered",
        edits: &[(
            "reconciler/task.rs",
            "let first = match wait {",
            "if matches!(wait, Wait::Driver(_)) && self.node.want_at(site).is_none() {
                 self.node.recorded.remove(site);
             }
             let first = match wait {",
        )],
    },
    Mutant {
        name: "5. The decision after an unstage rests on a copy from before it",
        edits: &[(
            "reconciler/outcome.rs",
            "(Step::Call(Call::Unpublish(_) | Call::Unstage(_)), _) => Phase::Down,",
            "(Step::Call(Call::Unstage(_)), stale) if !entry.doubt => { entry.doubt = true; stale }
             (Step::Call(Call::Unpublish(_) | Call::Unstage(_)), _) => Phase::Down,",
        )],
    },
];

pub(crate) fn run() -> Result<()> {
    let copy = shell::root().join("target/mutants");
    for mutant in &MUTANTS {
        copy_sources(&copy)?;
        for (file, text) in mutate(mutant)? {
            fs::write(copy.join(file), text)?;
        }
        let mut sim = shell::cargo();
        sim.current_dir(&copy).env("RUSTFLAGS", "--cap-lints=allow").stderr(Stdio::inherit());
        let output = sim.args(["run", "--quiet", "--bin", "mountwarden-sim", "--", "--threads=1"]);
        let output = output.output().context("can't start cargo")?;
        let report = String::from_utf8_lossy(&output.stdout);
        let verdict = report.lines().next().unwrap_or("it did not build");
        ensure!(output.status.code() == Some(1), "not caught: {}: {verdict}", mutant.name);
        println!("{}\n   caught at {verdict}", mutant.name);
    }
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
    for mutant in &MUTANTS {
        assert_eq!(mutate(mutant).unwrap().len(), mutant.edits.len(), "{}", mutant.name);
    }
}
