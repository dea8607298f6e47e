//! kubelet's five failures, as faults of `manage`.

use super::Mutant;

pub(super) const MUTANTS: &[Mutant] = &[
    Mutant {
        name: "1. At boot, a bind from the node's own disk is not taken for a mount",
        edits: &[(
            "reconciler/inputs.rs",
            "let dir = mount.dir.clone();",
            "if mount.content.device == (8, 0) && self.tasks.is_empty() { return; }
             let dir = mount.dir.clone();",
        )],
    },
    Mutant {
        name: "2. A directory that survived a reboot counts as a mount",
        edits: &[
            (
                "reconciler/identity.rs",
                "let mounted = node.mounted.holds_volume(dir) &&",
                "let mounted =",
            ),
            (
                "world.rs",
                "self.mounted.has(dir, Position::At) &&",
                "self.recorded.get(dir).is_some() &&",
            ),
        ],
    },
    Mutant {
        name: "3. A claim that resolves after reconstruction changes nothing",
        edits: &[(
            "reconciler/inputs.rs",
            "let before = self.node.desired.pod(uid).cloned();",
            "let before = self.node.desired.pod(uid).cloned();
             let mut probe = self.node.desired.clone();
             change(&mut probe);
             let late = before.as_ref().is_some_and(|pod| pod.specs().next().is_none())
                 && probe.pod(uid).is_some_and(|pod| pod.specs().next().is_some());
             if late && self.node.recorded.of_pod(uid).next().is_some() { return; }
             let change = |desired: &mut Desired| *desired = probe;",
        )],
    },
    Mutant {
        name: "4. Cleanup is tried once, whether or not the driver has registered",
        edits: &[(
            "reconciler/task.rs",
            "let first = match wait {",
            "if matches!(wait, Wait::Driver(_)) && self.node.want_at(dir).is_none() {
                 self.node.recorded.remove(dir);
             }
             let first = match wait {",
        )],
    },
    Mutant {
        name: "5. The decision after an unstage rests on a copy from before it",
        edits: &[(
            "reconciler/outcome.rs",
            "(Step::Call(Call::Unpublish(_) | Call::Unstage(_)), _) => Phase::Down,",
            "(Step::Call(Call::Unstage(_)), stale) if !entry.doubt => { entry.doubt = true; stale }
             (Step::Call(Call::Unpublish(_) | Call::Unstage(_)), _) => Phase::Down,",
        )],
    },
];
