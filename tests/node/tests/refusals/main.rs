//! Nodes that the agent can't or mustn't manage. Each gets a clear message, and nothing is lost.

#![expect(clippy::unwrap_used, reason = "in a test's helpers too, a panic is the verdict")]

mod disks;
mod hangs;
mod main_loop;
mod rivals;
mod stress;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use mountwarden_test_node::{Method, Node, Pod, Process, Volume, eventually, mount, tree};

const DATA: &str = "the only copy";

/// A pod that is ready, and has written to its claim.
struct Tenant {
    pod: Pod,
    volume: Volume,
    mounts: Vec<u64>,
}

impl Tenant {
    fn move_in(node: &Node, name: &str) -> Self {
        let volume = node.claim(name);
        let pod = node.run_pod(name, &[&volume]);
        node.wait_ready(&pod);
        let target = node.target(&pod, &volume);
        fs::write(target.join("data"), DATA).unwrap();
        Self { pod, volume, mounts: mount::ids(&target) }
    }

    #[track_caller]
    fn assert_undisturbed(&self, node: &Node) {
        let target = node.target(&self.pod, &self.volume);
        assert_eq!(mount::ids(&target), self.mounts);
        assert_eq!(fs::read_to_string(target.join("data")).unwrap(), DATA);
        assert!(!node.driver.successes(&self.volume.handle).contains(&Method::Unpublish));
    }

    /// Reads the claim back through a new pod, once this one has been deleted.
    #[track_caller]
    fn assert_data_survives(&self, node: &Node) {
        let heir = node.run_pod("heir", &[&self.volume]);
        node.wait_ready(&heir);
        let data = fs::read_to_string(node.target(&heir, &self.volume).join("data"));
        assert_eq!(data.unwrap(), DATA);
        node.delete_pod(&heir);
    }
}

/// Every entry below a directory, with each file's content.
fn contents(dir: &Path) -> Vec<(PathBuf, Option<Vec<u8>>)> {
    tree(dir).into_iter().map(|path| (path.clone(), fs::read(path).ok())).collect()
}

/// Runs an agent that must exit 2 with all of `words` on its last line, and change nothing.
#[track_caller]
fn assert_refuses(node: &Node, agent: &mut Command, words: &[&str]) {
    let state = || (contents(&node.root), node.root_mounts(), node.driver.calls().len());
    let before = state();
    assert_stops(&mut Process::spawn(agent, &node.path("refused.log")), words, || {});
    assert_eq!(state(), before);
}

/// Waits, doing `meanwhile`, for an agent to exit 2 with all of `words` on its last line.
#[track_caller]
fn assert_stops(agent: &mut Process, words: &[&str], mut meanwhile: impl FnMut()) {
    let status = eventually("the agent gives up", || {
        meanwhile();
        agent.exited()
    });
    let log = agent.log();
    let message = log.lines().last().unwrap_or_default();
    assert_eq!(status.code(), Some(2), "{message}");
    assert!(words.iter().all(|word| message.contains(word)), "{words:?} are not in: {message}");
}
