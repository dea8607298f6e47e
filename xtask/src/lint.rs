//! The checks of what is not Rust: the dependencies' licences, shell scripts and workflows.

use std::process::Command;

use anyhow::{Context, Result};

use crate::{shell, tools};

const TOOLS: [(&str, &str); 3] = [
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
    shell::run(tool("actionlint")?.arg(".github/workflows/ci.yml"))
}

fn tool(name: &str) -> Result<Command> {
    let mut command =
        Command::new(tools::find(name).with_context(|| format!("{name} is not installed"))?);
    command.current_dir(shell::root());
    Ok(command)
}
