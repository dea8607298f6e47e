//! Finds programs: the workspace's own, and outside ones that `cargo xtask test` installs.

use std::{
    env,
    path::{Path, PathBuf},
};

/// Where outside programs and other downloads are kept: `target/tools` in the repository.
pub fn dir() -> PathBuf {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2);
    repository.expect("the rig lies two levels down").join("target/tools")
}

/// An outside program, from [`dir`] or else `PATH`. If absent, this calls [`lacks`](crate::lacks).
#[track_caller]
pub fn find(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let found = std::iter::once(dir().join("conda/bin"))
        .chain(env::split_paths(&path))
        .chain(["/usr/sbin", "/sbin"].map(PathBuf::from))
        .map(|dir| dir.join(name))
        .find(|program| program.is_file());
    if found.is_none() {
        crate::lacks(&format!("the program {name}, which `cargo xtask test` installs"));
    }
    found
}

/// A binary of this workspace, from the build that made the running test.
#[track_caller]
pub fn binary(name: &str) -> PathBuf {
    let test = env::current_exe().expect("the test knows its own path");
    let mut beside = test.ancestors().skip(1).take(2).map(|dir| dir.join(name));
    match beside.find(|path| path.is_file()) {
        Some(path) => path,
        None => {
            panic!("{name} is not built: run `cargo xtask test`, or `cargo build --bin {name}`")
        }
    }
}
