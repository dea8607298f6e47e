//! The checks of what is not Rust: the dependencies' licences, scripts and workflows.

use std::{env, path::Path, process::Command};

use anyhow::{Context, Result};

use crate::{shell, tools};

const TOOLS: [(&str, &str); 5] = [
    ("biome", "biome=2.4.10"),
    ("tsc", "typescript=5.9.3"),
    ("cargo-deny", "cargo-deny=0.19.0"),
    ("shellcheck", "shellcheck=0.11.0"),
    ("actionlint", "actionlint=1.7.12"),
];
const SCRIPTS: [&str; 5] = [
    ".ci/run",
    "tests/bench/src/node/guest.sh",
    "tests/bench/src/node/kubelet.sh",
    "tests/bench/src/node/kubelet-enter.sh",
    "tests/e2e/src/guest.sh",
];

const JAVASCRIPT: [&str; 2] =
    ["agent/trace/src/timeline/page.js", "tests/node/tests/tracing/timeline.js"];

pub(crate) fn install() -> Result<()> {
    tools::need_conda(&TOOLS)
}

pub(crate) fn run() -> Result<()> {
    shell::run(tool("cargo-deny")?.args([
        "--locked",
        "check",
        "--hide-inclusion-graph",
        "licenses",
        "bans",
        "sources",
    ]))?;
    shell::run(tool("shellcheck")?.args(["--shell", "sh"]).args(SCRIPTS))?;
    shell::run(tool("biome")?.args(["lint", "--error-on-warnings"]).args(JAVASCRIPT))?;
    for script in JAVASCRIPT {
        // conda's tsc finds its files by that prefix, and conda's node on PATH.
        let mut tsc = tool("tsc")?;
        tsc.env("CONDA_PREFIX", tools::conda_prefix());
        let beside = Path::new(tsc.get_program()).parent().map(Path::to_owned);
        let path = env::join_paths(
            beside.into_iter().chain(env::split_paths(&env::var_os("PATH").unwrap_or_default())),
        )?;
        let flags = "--noEmit --allowJs --checkJs --strict --target es2022 --skipLibCheck";
        shell::run(tsc.env("PATH", path).args(flags.split(' ')).arg(script))?;
    }
    shell::run(
        tool("actionlint")?.args(["ci", "release"].map(|it| format!(".github/workflows/{it}.yml"))),
    )
}

fn tool(name: &str) -> Result<Command> {
    let mut command =
        Command::new(tools::find(name).with_context(|| format!("{name} is not installed"))?);
    command.current_dir(shell::root());
    Ok(command)
}
