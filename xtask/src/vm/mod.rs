//! `cargo xtask vm`: the kernel suites in QEMU guests, with one binary of the agent for all.

mod storage;

use std::{
    panic::resume_unwind,
    path::{Path, PathBuf},
    thread,
};

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;
use mountwarden_test_rig::guest::{Guest, Kernel};
use serde_json::Value;

pub(crate) use self::storage::unpack_servers;
use crate::{dist, nextest, prerequisites, run::binary, shell, tools};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The kernels to boot [default: all, and then the power cut]
    #[arg(value_parser = PossibleValuesParser::new(Kernel::ALL.map(Kernel::series)))]
    kernels: Vec<String>,
    /// The agent to test [default: the static one of `dist`]
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// Run only the tests of real filesystems and servers
    #[arg(long)]
    storage: bool,
}

/// A test program, by the end of its source's path, and its arguments in a guest.
type Suite = (&'static str, &'static str);

const AGENT: Suite = ("node/tests/kernel/main.rs", "--include-ignored");
const TABLE: Suite = (
    "mounts/tests/suite/main.rs",
    "--skip guests:: --skip parser:: --skip ext4 --skip have_a_budget",
);
const SILENT_HOOKS: Suite = ("mounts/src/lib.rs", "watcher::tests --skip in_a_guest");

pub(crate) fn run(options: &Options) -> Result<()> {
    prerequisites::install()?;
    let agent = options.binary.clone().map_or_else(|| dist::compile(dist::Arch::Amd64), Ok)?;
    let chosen = |kernel: &Kernel| {
        options.kernels.is_empty() || options.kernels.iter().any(|it| it == kernel.series())
    };
    let (mut rows, mut failed) = (Vec::new(), Vec::new());
    for kernel in Kernel::ALL.into_iter().filter(chosen) {
        let suites: &[_] =
            if has_statmount(kernel) { &[AGENT, TABLE, SILENT_HOOKS] } else { &[AGENT, TABLE] };
        let of_kernel = (!options.storage).then(|| test(kernel, 2, &agent, suites));
        for result in of_kernel.into_iter().chain([storage::test(kernel, &agent)]) {
            match result {
                Ok(row) => rows.push(row),
                Err(error) => failed.push(format!("{}: {error:#}", kernel.series())),
            }
        }
    }
    println!("{}", rows.join("\n"));
    ensure!(failed.is_empty(), "{}", failed.join("; "));
    if options.kernels.is_empty() && !options.storage {
        nextest::install()?;
        nextest::run("default", &["power::".into()])?;
    }
    Ok(())
}

/// The gate's share: the whole agent on the oldest kernel, as that is. A guest uses one core, so two
/// of them take half of the tests each.
pub(crate) fn run_oldest() -> Result<()> {
    let agent = binary("mountwarden")?;
    let half = |args| test(Kernel::V5_10, 1, &agent, &[(AGENT.0, args)]).map(drop);
    thread::scope(|scope| {
        let first = scope.spawn(|| half("--include-ignored doctor::a_sound_node clock::"));
        let second = half("--include-ignored as_the_kernel_is with_fentry");
        first.join().unwrap_or_else(|panic| resume_unwind(panic)).and(second)
    })
}

fn has_statmount(kernel: Kernel) -> bool {
    matches!(kernel, Kernel::V6_18 | Kernel::Latest)
}

/// Returns a line on what was run, and the path that the agent took.
fn test(kernel: Kernel, cpus: u32, agent: &Path, suites: &[Suite]) -> Result<String> {
    let mut guest = with_agent(kernel, agent)?.cpus(cpus).module("overlay").module("fuse");
    let mut script = String::from(
        "export CI=1 MOUNTWARDEN_IN_GUEST=1 MOUNTWARDEN_OPERATIONS=400 MOUNTWARDEN_NEEDS_HOOKS=1\necho Linux $(uname -r)\n",
    );
    for ((_, args), program) in suites.iter().zip(programs(suites)?) {
        let name = program.file_name().unwrap_or_default().display();
        script += &format!("{name} --nocapture --test-threads 1 {args}\n");
        guest = guest.binary(&program);
    }
    let mut running = guest.boot(&script)?;
    ensure!(running.wait()? == 0, "a test failed in the guest");
    let console = running.console();
    let after = |mark| console.lines().filter_map(move |line| Some(line.split_once(mark)?.1));
    let passed = passed(&console);
    let [release, path, fentry] = ["Linux ", "the path: ", "fentry on the calls: "]
        .map(|mark| after(mark).next().unwrap_or("?"));
    Ok(format!("{release}: {passed} tests pass; {path}; fentry on the calls {fentry}"))
}

fn with_agent(kernel: Kernel, agent: &Path) -> Result<Guest> {
    let unshare = tools::find("unshare").context("util-linux's unshare is missing")?;
    let guest = Guest::new(kernel).binary(unshare).binary(binary("mountwarden-dev-driver")?);
    Ok(guest.file("/usr/local/bin/mountwarden", dist::read(agent)?))
}

/// Counts the tests of the suites that passed.
fn passed(console: &str) -> usize {
    let results = console.split("test result: ok. ").skip(1);
    results.filter_map(|rest| rest.split(' ').next()?.parse::<usize>().ok()).sum()
}

/// Builds the tests as the gate does, and finds these suites' programs.
fn programs(suites: &[Suite]) -> Result<Vec<PathBuf>> {
    let build = "build --quiet --workspace --bins --tests --message-format json-render-diagnostics";
    let messages = shell::output(shell::cargo().args(build.split(' ')))?;
    let built: Vec<Value> =
        messages.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    let find = |(source, _): &Suite| {
        let is_it = |it: &&Value| {
            it["target"]["src_path"].as_str().is_some_and(|path| path.ends_with(source))
        };
        let program = built.iter().filter(is_it).find_map(|it| it["executable"].as_str());
        program.map(PathBuf::from).with_context(|| format!("cargo built no tests from {source}"))
    };
    suites.iter().map(find).collect()
}
