//! `cargo xtask deploy`: renders a plain manifest from the chart for each profile.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result};

use crate::{shell, tools};

/// The plain manifests are compared byte for byte, so all render them with one version.
pub(crate) const HELM: (&str, &str) = ("helm", "kubernetes-helm=4.2.0");

pub(crate) fn run() -> Result<()> {
    tools::need_conda(&[HELM])?;
    let helm = tools::find(HELM.0).context("helm is not installed")?;
    let deploy = shell::root().join("deploy");
    for profile in fs::read_dir(deploy.join("profiles")).context("can't list deploy/profiles")? {
        let name = profile?.file_name();
        let values = Path::new("profiles").join(&name);
        let mut template = Command::new(&helm);
        template.args("template mountwarden chart --namespace mountwarden --values".split(' '));
        let objects = shell::output(template.arg(&values).current_dir(&deploy))?;
        let notice = format!("# `cargo xtask deploy` renders this from {}.", values.display());
        let path = deploy.join("manifests").join(&name);
        fs::write(&path, format!("{notice}\n{objects}\n"))
            .with_context(|| format!("can't write {}", path.display()))?;
        println!("{}", path.display());
    }
    Ok(())
}
