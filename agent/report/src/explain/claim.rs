//! Explains a claim that has no volume on the node: one that is not bound, or that no pod uses.

use mountwarden_core::{ObjectRef, Resolution};
use mountwarden_proto::control::{ExplainedVolume, Explanation};
use mountwarden_provisioner::{ClaimReport, ClaimState};

use crate::snapshot::Snapshot;

pub(super) struct Claim {
    name: ObjectRef,
    summary: String,
    volume: Option<ExplainedVolume>,
}

/// Takes a claim's name, with or without its namespace, or the name of its volume.
pub(super) fn find(snapshot: &Snapshot, word: &str) -> Option<Claim> {
    let is_it = |claim: &ObjectRef| claim.name == word || claim.to_string() == word;
    let volumes = snapshot
        .state
        .reconciler
        .listed_pods()
        .flat_map(|pod| pod.volumes.iter().map(move |it| (pod, it)));
    let mut blocked = volumes.filter_map(|(pod, volume)| match &volume.resolution {
        Resolution::Blocked(why) | Resolution::Unknown(why) => {
            let name = pod.claim_of(volume).filter(is_it)?;
            let summary = format!("pod {} waits for claim {name}: {why}", pod.info.name);
            Some(Claim { name, summary, volume: None })
        }
        _ => None,
    });
    let report = snapshot.provisioning();
    let mut listed =
        report.claims.iter().filter(|it| is_it(&it.name) || it.volume.as_deref() == Some(word));
    blocked.next().or_else(|| listed.next().map(Claim::of))
}

impl Claim {
    fn of(ClaimReport { name, state, volume, driver, handle, reason }: &ClaimReport) -> Self {
        let (shown, why) = (
            volume.clone().unwrap_or_default(),
            reason.iter().map(|why| format!(": {why}")).collect::<String>(),
        );
        let summary = match state {
            ClaimState::Pending => format!("claim {name} is not bound{why}"),
            ClaimState::Bound => {
                format!("claim {name} is bound to {shown}, which no pod here has mounted")
            }
            ClaimState::Released => format!(
                "the volume of claim {name} is released and kept{why}; `mountwarden \
                 delete-volume {shown}` deletes it"
            ),
            ClaimState::Deleting => format!("the volume of claim {name} is being deleted{why}"),
        };
        let volume = volume.clone().map(|volume| ExplainedVolume {
            name: volume,
            claim: Some(name.to_string()),
            driver: driver.as_ref().map(ToString::to_string),
            handle: handle.as_ref().map(ToString::to_string),
            ..ExplainedVolume::default()
        });
        Self { name: name.clone(), summary, volume }
    }

    /// `rest` has the node's name, the caveats and the history.
    pub(super) fn explain(self, rest: Explanation) -> Explanation {
        let (subject, volumes) = (format!("claim {}", self.name), Vec::from_iter(self.volume));
        Explanation { subject, summary: self.summary, volumes, ..rest }
    }
}
