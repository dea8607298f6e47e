//! A root or a state directory on a disk that is full or read-only.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    path::Path,
};

use mountwarden_test_node::{Node, mount, until};
use nix::mount::MsFlags;

use crate::{Tenant, assert_refuses};

#[derive(Clone, Copy, Debug)]
enum Trouble {
    NoSpace,
    NoInodes,
    ReadOnly,
}

const TROUBLES: [Trouble; 3] = [Trouble::NoSpace, Trouble::NoInodes, Trouble::ReadOnly];

impl Trouble {
    fn words(self) -> &'static str {
        match self {
            Self::NoSpace | Self::NoInodes => "the disk is full",
            Self::ReadOnly => "the disk is read-only",
        }
    }

    fn strike(self, disk: &Path) {
        let filler = |number: u32| File::create(disk.join(format!("filler-{number}")));
        let error = match self {
            Self::NoSpace => io::copy(&mut io::repeat(0), &mut filler(0).unwrap()).err(),
            Self::NoInodes => (0..).find_map(|number| filler(number).err()),
            Self::ReadOnly => return make_read_only(disk),
        };
        assert_eq!(error.map(|error| error.kind()), Some(ErrorKind::StorageFull));
    }

    fn mend(self, disk: &Path) {
        mount::change(disk, MsFlags::MS_REMOUNT);
        let _ = (0..).try_for_each(|number| fs::remove_file(disk.join(format!("filler-{number}"))));
    }
}

/// The kernel refuses while a file is open for writing.
fn make_read_only(disk: &Path) {
    let (none, flags) = (None::<&str>, MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY);
    until("the disk turns read-only", || nix::mount::mount(none, disk, none, flags, none).is_ok());
}

/// A node whose root and state directory each have a small disk of their own.
fn node() -> Option<Node> {
    let mut node = Node::with_manifests()?;
    node.driver.stop();
    for disk in [node.root.clone(), node.state_dir()] {
        fs::create_dir_all(&disk).unwrap();
        let (tmpfs, limits) = (Some("tmpfs"), Some("size=1m,nr_inodes=200"));
        nix::mount::mount(tmpfs, &disk, tmpfs, MsFlags::empty(), limits).unwrap();
    }
    node.driver.restart();
    Some(node)
}

#[test]
fn a_new_root_that_can_t_be_marked_is_refused_until_its_disk_is_mended() {
    for trouble in TROUBLES {
        let Some(mut node) = node() else { return };
        trouble.strike(&node.root);
        let words = [trouble.words(), node.root.to_str().unwrap()];
        assert_refuses(&node, &mut node.run_command(&[]), &words);

        trouble.mend(&node.root);
        node.start(&[]);
        Tenant::move_in(&node, "db");
    }
}

/// With `restarts`, the agent meets the trouble as it starts.
fn a_troubled_root_holds_up_only_new_pods(restarts: bool) {
    for trouble in TROUBLES {
        let Some(mut node) = node() else { return };
        node.start(&[]);
        let (stayer, leaver) = (Tenant::move_in(&node, "stayer"), Tenant::move_in(&node, "leaver"));
        trouble.strike(&node.root);
        if restarts {
            node.start(&[]);
            node.wait_ready(&stayer.pod);
        }

        let volume = node.claim("new");
        let new = node.run_pod("new", &[&volume]);
        let reason = node.wait_reason(&new, trouble.words());
        assert!(reason.contains(node.root.to_str().unwrap()), "{reason}");
        assert!(node.log().contains(trouble.words()));
        assert_eq!(node.driver.successes(&volume.handle), [], "no record, so no call");
        node.delete_pod(&leaver.pod);
        let target = node.target(&leaver.pod, &leaver.volume);
        if let Trouble::ReadOnly = trouble {
            node.wait_reason(&leaver.pod, "only");
        } else {
            until("a pod leaves a full disk", || !target.exists());
        }
        stayer.assert_undisturbed(&node);

        trouble.mend(&node.root);
        node.wait_ready(&new);
        stayer.assert_undisturbed(&node);
        leaver.assert_data_survives(&node);
        [&new, &stayer.pod].into_iter().for_each(|pod| node.delete_pod(pod));
        node.wait_clean();
    }
}

#[test]
fn a_root_that_fails_under_the_agent_holds_up_only_new_pods_until_it_is_mended() {
    a_troubled_root_holds_up_only_new_pods(false);
}

#[test]
fn an_agent_starts_on_its_own_failed_root_and_carries_on_once_that_is_mended() {
    a_troubled_root_holds_up_only_new_pods(true);
}

#[test]
fn a_failed_state_directory_is_a_warning_and_holds_up_nothing() {
    for (trouble, at_start) in TROUBLES.into_iter().flat_map(|it| [(it, true), (it, false)]) {
        let Some(mut node) = node() else { return };
        let state = node.state_dir();
        if !at_start {
            node.start(&[]);
        }
        trouble.strike(&state);
        if at_start {
            node.start(&[]);
        }
        let tenant = Tenant::move_in(&node, "db");
        let warns = |line: &str| {
            ["WARN", trouble.words(), state.to_str().unwrap()].iter().all(|it| line.contains(it))
        };
        assert!(node.log().lines().any(warns), "{trouble:?}");

        node.start(&[]);
        node.wait_ready(&tenant.pod);
        tenant.assert_undisturbed(&node);
        node.delete_pod(&tenant.pod);
        node.wait_clean();

        trouble.mend(&state);
        let warnings = node.log().matches(trouble.words()).count();
        tenant.assert_data_survives(&node);
        assert_eq!(node.log().matches(trouble.words()).count(), warnings);
    }
}
