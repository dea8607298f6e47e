//! `cargo xtask plugin`: archives of the kubectl plugin, and the krew manifest that lists them.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{Archive, VERSION, archive, dir, read, write};
use crate::shell;

const PROGRAM: &str = "kubectl-mountwarden";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Where the archives will be downloaded from, as in https://example.org/releases/v0.1.1
    #[arg(long)]
    url: String,
    /// A folder with the program for each platform in a folder of its own, such as `darwin-arm64`
    /// [default: build it for this machine]
    #[arg(long, value_name = "DIR")]
    programs: Option<PathBuf>,
}

pub(crate) fn run(Options { url, programs }: &Options) -> Result<()> {
    let built = match programs {
        Some(dir) => {
            Vec::from_iter(super::names(dir)?.into_iter().map(|it| (it.clone(), dir.join(it))))
        }
        None => {
            shell::run(shell::cargo().args([
                "build",
                "--release",
                "--locked",
                "-p",
                "mountwarden-kubectl",
            ]))?;
            let arch = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
            vec![(format!("linux-{arch}"), shell::root().join("target/release"))]
        }
    };
    ensure!(!built.is_empty(), "the folder of --programs is empty");
    let mut platforms = Vec::new();
    for (platform, folder) in built {
        let (os, arch) =
            platform.split_once('-').with_context(|| format!("{platform:?} is not OS-ARCH"))?;
        let program = format!("{PROGRAM}{}", if os == "windows" { ".exe" } else { "" });
        let mut files = Archive::default();
        files.program(&program, &read(&folder.join(&program))?)?;
        files.file("LICENSE", &read(&shell::root().join("LICENSE"))?)?;
        let (name, packed) =
            (format!("{PROGRAM}-{VERSION}-{platform}.tar.gz"), archive::gzip(&files.finish()?)?);
        write(&name, &packed)?;
        platforms.push(json!({
            "selector": {"matchLabels": {"os": os, "arch": arch}},
            "uri": format!("{}/{name}", url.trim_end_matches('/')),
            "sha256": archive::sha256(&packed),
            "bin": program,
        }));
    }
    // JSON is YAML too.
    write("mountwarden.yaml", format!("{:#}\n", manifest(&platforms)).as_bytes())?;
    println!("{}", dir().join("mountwarden.yaml").display());
    Ok(())
}

fn manifest(platforms: &[Value]) -> Value {
    json!({
        "apiVersion": "krew.googlecontainertools.github.com/v1alpha2",
        "kind": "Plugin",
        "metadata": {"name": "mountwarden"},
        "spec": {
            "version": format!("v{VERSION}"),
            "shortDescription": "Explain what is wrong with pods' volumes",
            "description": "Lists the findings of a cluster's mountwarden agents, and explains a pod, claim or volume.",
            "platforms": platforms,
        },
    })
}
