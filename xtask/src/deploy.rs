//! `cargo xtask deploy`: renders a plain manifest from the chart for each profile, and checks
//! `deploy/`.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::{shell, tools};

/// The plain manifests are compared byte for byte, so all render them with one version.
pub(crate) const HELM: (&str, &str) = ("helm", "kubernetes-helm=4.2.0");

pub(crate) fn run() -> Result<()> {
    tools::need_conda(&[HELM])?;
    for (path, content) in manifests()? {
        fs::write(&path, content).with_context(|| format!("can't write {}", path.display()))?;
        println!("{}", path.display());
    }
    Ok(())
}

/// Lints the chart, tests the alerts, and sees that the plain manifests are the chart's.
pub(crate) fn check() -> Result<()> {
    let monitoring =
        "monitoring.podMonitor=true,monitoring.prometheusRule=true,monitoring.dashboard=true";
    shell::run(helm()?.args(["lint", "--quiet", "--strict", "chart", "--set", monitoring]))?;
    shell::run(promtool()?.args(["test", "rules", "tests/alerts.yaml"]).current_dir(dir()))?;
    for (path, content) in manifests()? {
        let current = fs::read_to_string(&path).is_ok_and(|old| old == content);
        ensure!(current, "{} is out of date: run `cargo xtask deploy`", path.display());
    }
    Ok(())
}

fn dir() -> PathBuf {
    shell::root().join("deploy")
}

fn promtool() -> Result<Command> {
    Ok(Command::new(match tools::find("promtool") {
        Some(installed) => installed,
        None => tools::unpack("promtool", &["promtool|prometheus"])?.join("usr/bin/promtool"),
    }))
}

fn helm() -> Result<Command> {
    let mut command = Command::new(tools::find(HELM.0).context("helm is not installed")?);
    command.current_dir(dir());
    Ok(command)
}

/// Each profile's manifest, with its path.
fn manifests() -> Result<Vec<(PathBuf, String)>> {
    let render = |profile: std::io::Result<fs::DirEntry>| {
        let name = profile?.file_name();
        let (values, mut helm) = (Path::new("profiles").join(&name), helm()?);
        helm.args("template mountwarden chart --namespace mountwarden --values".split(' '));
        let objects = shell::output(helm.arg(&values))?;
        let notice = format!("# `cargo xtask deploy` renders this from {}.", values.display());
        Ok((dir().join("manifests").join(&name), format!("{notice}\n{objects}\n")))
    };
    fs::read_dir(dir().join("profiles"))
        .context("can't list deploy/profiles")?
        .map(render)
        .collect()
}
