//! Runs the tests of every suite side by side, as root, beside one API server.
//!
//! `.config/nextest.toml` has the profiles, and the order in which tests start.

use std::{collections::BTreeSet, ffi::OsString, fs, thread};

use anyhow::{Context, Result};
use mountwarden_test_rig::SKIPS_VARIABLE;

use crate::{run::binary, shell, tools};

const NEXTEST: (&str, &str) = ("cargo-nextest", "cargo-nextest=0.9.132");
/// Most tests wait far more than they work, so this many run at once even on fewer cores.
const FEWEST_THREADS: usize = 8;

pub(crate) fn install() -> Result<()> {
    tools::need_conda(&[NEXTEST])
}

/// Cargo stays the user's, and so does all that it writes. Root's nextest is given what was built.
pub(crate) fn run(profile: &str, args: &[OsString]) -> Result<()> {
    let nextest = tools::find(NEXTEST.0).context("cargo-nextest is not installed")?;
    let dir = shell::root().join("target/nextest");
    fs::create_dir_all(dir.join(profile))?;
    let [binaries, packages, skips] =
        ["binaries.json", "packages.json", "skips.txt"].map(|name| dir.join(name));
    let list = "nextest list --workspace --list-type binaries-only --message-format json";
    fs::write(&binaries, shell::output(shell::cargo_tool(&nextest).args(list.split(' ')))?)?;
    let metadata = "metadata --format-version 1 --no-deps";
    fs::write(&packages, shell::output(shell::cargo().args(metadata.split(' ')))?)?;
    fs::write(&skips, "")?;

    let threads = thread::available_parallelism().map_or(1, usize::from).max(FEWEST_THREADS);
    let mut run = shell::sudo("env")?;
    run.current_dir(shell::root()).arg(format!("NEXTEST_TEST_THREADS={threads}"));
    run.arg(format!("{SKIPS_VARIABLE}={}", skips.display()));
    run.arg(binary("mountwarden-test-cluster")?).arg(nextest);
    run.args(["nextest", "run", "--profile", profile]);
    run.arg("--binaries-metadata").arg(binaries).arg("--cargo-metadata").arg(packages);
    if profile == "default" && !args.is_empty() {
        run.arg("--ignore-default-filter");
    }
    let result = shell::run(run.args(args));
    for skip in BTreeSet::from_iter(fs::read_to_string(skips)?.lines()) {
        eprintln!("{skip}");
    }
    result
}
