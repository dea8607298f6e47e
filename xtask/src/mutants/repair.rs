//! Ways in which a repair can do harm beside kubelet.

use super::Mutant;

pub(super) const MUTANTS: &[Mutant] = &[
    Mutant {
        name: "A record is removed straight after the agent's own unpublish",
        edits: &[("repair/clear.rs", "if turn.acted && !turn.manual =>", "if false =>")],
    },
    Mutant {
        name: "A record is removed while the Node lists its volume as in use",
        edits: &[
            ("repair/checks.rs", "if listed {", "if false {"),
            ("repair/precondition.rs", "if in_use.contains(volume) =>", "if false =>"),
        ],
    },
    Mutant {
        name: "A volume that stays in volumesInUse is not reported",
        edits: &[("reconciler/audits.rs", "knows_all && !is_used(id)", "false")],
    },
    Mutant {
        name: "An unmount is made though it propagates",
        edits: &[("store/mounted.rs", "it.id != parent.id && receives(it)", "false")],
    },
    Mutant {
        name: "The last bind of a global mount is unmounted",
        edits: &[("repair/unmount.rs", "check_not_last_bind(node, id)?;", "")],
    },
    Mutant {
        name: "A record is restored from another volume that shows the same share",
        edits: &[(
            "reconciler/identity.rs",
            "!has_other_name && !stages().any(is_other_volume)",
            "true",
        )],
    },
    Mutant {
        name: "A record is restored without its volume's SELinux label",
        edits: &[("repair/restore.rs", "record.selinux_label = first.clone()", "{}")],
    },
    Mutant {
        name: "A pod that shares a broken stage is evicted",
        edits: &[("repair/evict.rs", "|_| has_broken_stage(node, spec, uid)", "|_| false")],
    },
    Mutant {
        name: "A restart forgets the evictions of a claim",
        edits: &[(
            "reconciler/queue.rs",
            "history.evictions.into_iter()",
            "history.evictions.into_iter().take(0)",
        )],
    },
    Mutant {
        name: "An eviction is called a repair though the new pod has the same fault",
        edits: &[("repair/evict.rs", "if relapsed {", "if relapsed { continue; } else if false {")],
    },
    Mutant {
        name: "The breaker leaves out the faults that are in their grace",
        edits: &[("reconciler/review.rs", "is_lasting(it, *since)", "self.is_due(now, it)")],
    },
    Mutant {
        name: "A pod is evicted while its driver is away",
        edits: &[("repair/evict.rs", "checks::driver_registered(node, &spec.id)?;", "")],
    },
    Mutant {
        name: "A pod is evicted though its emptyDir holds files",
        edits: &[("repair/evict.rs", "!pod.details.safe_to_evict,", "false,")],
    },
    Mutant {
        name: "A pod is evicted though it has written to a bare staging directory",
        edits: &[("repair/evict.rs", "stages: stages.collect()", "stages: Vec::new()")],
    },
    Mutant {
        name: "A record is removed while kubelet keeps its pod's cgroup",
        edits: &[("repair/clear.rs", "(unpublished || turn.manual)", "false")],
    },
    Mutant {
        name: "A Job's pod is evicted",
        edits: &[("repair/evict.rs", "if of_job &&", "if false &&")],
    },
    Mutant {
        name: "An opt-out ends with its pod's CSI directories",
        edits: &[(
            "store/opt_outs.rs",
            "self.has_remains_of(&uid)",
            "self.desired.known(&uid).is_some()",
        )],
    },
    Mutant {
        name: "A restart forgets the opt-outs",
        edits: &[(
            "reconciler/review.rs",
            "self.node.opt_outs.pods.append(&mut history.opt_outs);",
            "",
        )],
    },
    Mutant {
        name: "An opt-out is not read from the fresh list",
        edits: &[("repair/precondition.rs", "|pod| pod.opts_out", "|_| false")],
    },
    Mutant {
        name: "A bare staging directory that holds files is handed to the driver",
        edits: &[("repair/unstage.rs", "rescue: true", "rescue: false")],
    },
];
