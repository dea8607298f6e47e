//! A CycloneDX bill of materials: the crates that go into the binary, as cargo resolves them for
//! its target, and those of the kernel programs. It has no time or serial number, so it repeats
//! exactly.

use std::{collections::BTreeSet, path::Path};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Arch, VERSION};
use crate::shell;

pub(super) fn describe(arch: Arch) -> Result<Vec<u8>> {
    let agent = crates(shell::root(), "mountwarden", &arch.target())?;
    let programs =
        crates(&shell::root().join("ebpf/programs"), "mountwarden-ebpf", "bpfel-unknown-none")?;
    let lines = BTreeSet::from_iter(
        agent.lines().chain(programs.lines()).map(|line| line.trim_end_matches(" (*)")),
    );
    let libraries = lines.into_iter().filter(|line| !line.starts_with("mountwarden v"));
    let mut components: Vec<_> = libraries.map(component).collect::<Result<_>>()?;
    components.push(json!({"type": "library", "name": "glibc", "licenses": [{"expression": "LGPL-2.1-or-later"}]}));
    let own = json!({"type": "application", "name": "mountwarden", "version": VERSION, "licenses": [{"expression": "Apache-2.0"}]});
    let bill = json!({
        "bomFormat": "CycloneDX",
        "specVersion": "1.5",
        "version": 1,
        "metadata": {"component": own},
        "components": components,
    });
    Ok(format!("{bill:#}\n").into())
}

/// A line for each use of a crate: its name, version and origin, then `|` and its licence.
fn crates(workspace: &Path, package: &str, target: &str) -> Result<String> {
    let mut tree = shell::cargo();
    tree.current_dir(workspace).args([
        "tree",
        "--locked",
        "--edges",
        "normal,no-proc-macro",
        "--prefix",
        "none",
    ]);
    shell::output(tree.args(["--format", "{p}|{l}", "--package", package, "--target", target]))
}

fn component(line: &str) -> Result<Value> {
    let (package, licence) =
        line.rsplit_once('|').with_context(|| format!("cargo tree printed {line:?}"))?;
    let (name, rest) =
        package.split_once(" v").with_context(|| format!("cargo tree printed {line:?}"))?;
    let version = rest.split(' ').next().unwrap_or(rest);
    Ok(json!({
        "type": "library",
        "name": name,
        "version": version,
        "purl": format!("pkg:cargo/{name}@{}", version.replace('+', "%2B")),
        // Some older crates write a choice with a slash, which SPDX does not.
        "licenses": [{"expression": licence.split('/').map(str::trim).collect::<Vec<_>>().join(" OR ")}],
    }))
}

#[test]
fn the_bill_has_what_is_linked_in_and_no_test_crate_or_local_path() {
    let bill = String::from_utf8(describe(Arch::Amd64).unwrap()).unwrap();
    for linked in ["pkg:cargo/aya@", "pkg:cargo/aya-ebpf@", "pkg:cargo/mountwarden-core@"] {
        assert_eq!(bill.matches(linked).count(), 1, "{linked}");
    }
    assert!(!bill.contains("proptest") && !bill.contains(shell::root().to_str().unwrap()));
}
