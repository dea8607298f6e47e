//! The released lists, and the paths at which the samples were written.

use std::{
    collections::BTreeSet,
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use mountwarden_test_node::{Node, Outcome, mount};
use nix::mount::MsFlags;

/// The directory that holds the samples' root, state directory and manifests.
pub(crate) const VAR_LIB: &str = "/var/lib";

/// One name, or one fact about a name, on each line of a list.
pub(crate) type Names = BTreeSet<String>;

pub(crate) fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

pub(crate) fn sample(name: &str) -> PathBuf {
    in_repository("tests/node/samples/released").join(name)
}

/// The directory into which a release records its lists and samples, if this run is to do that.
pub(crate) fn recording() -> Option<PathBuf> {
    env::var_os("MOUNTWARDEN_TEST_RECORD").map(PathBuf::from)
}

/// Asserts that this build has every line of a released list.
#[track_caller]
pub(crate) fn assert_kept(list: &str, current: &Names) {
    if let Some(dir) = recording() {
        let lines = String::from_iter(current.iter().map(|line| format!("{line}\n")));
        fs::write(dir.join(list), lines).unwrap();
    }
    let released = fs::read_to_string(sample(list)).unwrap();
    let gone = Vec::from_iter(released.lines().filter(|line| !current.contains(*line)));
    assert!(!released.is_empty(), "{list} is empty");
    assert!(gone.is_empty(), "{list} has these, and this build does not: {gone:#?}");
}

/// A node whose directories lie in `/var/lib`, since state files name the root that they are about.
pub(crate) fn node_in_var_lib() -> Option<Node> {
    let mut node = Node::with_manifests()?;
    mount::bind(&node.path(""), VAR_LIB.as_ref());
    // As a peer of the scratch directory, it would have a twin there of each volume's mount.
    mount::change(VAR_LIB.as_ref(), MsFlags::MS_PRIVATE);
    mount::change(VAR_LIB.as_ref(), MsFlags::MS_SHARED);
    node.root = Path::new(VAR_LIB).join("kubelet");
    node.change_driver(|usual| usual);
    Some(node)
}

/// Runs `tar` in a directory.
#[track_caller]
pub(crate) fn tar(dir: &Path, archive: &Path, args: &[&str]) {
    let done = Outcome::of(Command::new("tar").current_dir(dir).arg("-zf").arg(archive).args(args));
    assert_eq!(done.code, 0, "{done:?}");
}
