//! Decides what to do next for each claim, and says how each stands.

use std::collections::BTreeSet;

use mountwarden_core::{Effect, Failure, ObjectRef, Reconciler};
use mountwarden_csi::is_plain;
use mountwarden_kube::claims::{Binding, Bindings, Claims, Provision, Provisioned};
use mountwarden_trace::Escaped;
use tokio::sync::oneshot;
use tonic::Code;
use tracing::info;

use crate::{
    handle::{ClaimReport, ClaimState},
    provisioner::{Finished, Provisioner},
    record::{Known, Record, Step},
    store::Key,
};

/// With these codes a driver says that it has not begun to create a volume.
const REFUSALS: [Code; 3] = [Code::InvalidArgument, Code::OutOfRange, Code::Unimplemented];

const STALE: &str = "a file is bad or being written, and may hold its claim";

/// The next step, if there is one to take, or else why the claim must wait.
type Decision = Result<Option<Step>, String>;

impl Provisioner {
    pub(crate) fn poll_claims(&mut self, node: &Reconciler, claims: &Claims) {
        let new = claims.unbound.keys().filter(|claim| !self.records.claims.contains_key(claim));
        let steps = self
            .records
            .claims
            .keys()
            .chain(new)
            .filter_map(|claim| Some((claim.clone(), self.decide(claim, claims).ok()??)));
        for (claim, step) in Vec::from_iter(steps) {
            let may_start = self.is_due(&Key::Claim(claim.clone()))
                && match &step {
                    Step::Delete(made) => self.check_unused(node, claims, &made.value).is_ok(),
                    // The folder's offers take no account of a binding that is still being written.
                    Step::Match(volume) => !self.is_matched(volume),
                    Step::Create(_) | Step::Retain(_) | Step::Forget => true,
                };
            if may_start {
                self.take(claim, step, None);
            }
        }
    }

    fn is_matched(&self, volume: &str) -> bool {
        self.records.claims.values().any(|it| matches!(it, Record::Matched(it) if it == volume))
            || self.running.values().any(|it| matches!(it, Some(Step::Match(it)) if it == volume))
    }

    fn failure(&self, claim: &ObjectRef) -> Option<&Failure> {
        self.failures.get(&Key::Claim(claim.clone())).map(|retry| &retry.failure)
    }

    fn decide(&self, claim: &ObjectRef, claims: &Claims) -> Decision {
        let unbound = claims.unbound.get(claim);
        let step = match (self.records.claims.get(claim), unbound) {
            (None, None) | (Some(Record::Matched(_)), _) => return Ok(None),
            (None, Some(unbound)) => {
                self.check_informed(claims)?;
                match &unbound.matched {
                    Some(volume) => Step::Match(volume.clone()),
                    None => Step::Create(unbound.provision.clone()?),
                }
            }
            (Some(Record::Creating(asked)), _) => self.go_on_creating(claim, claims, asked)?,
            (Some(record @ (Record::Created(made) | Record::Deleting(made))), _) => {
                let (volume, is_deleting) = (&made.value, matches!(record, Record::Deleting(_)));
                let is_wanted =
                    unbound.is_some() || claims.volume_names.contains(&volume.provision.name);
                if !is_deleting && volume.provision.deletes && claims.retains(claim, volume) {
                    Step::Retain(made.clone())
                } else if is_wanted && (is_deleting || !made.is_whole) {
                    // This gives the volume again, if the driver still has it.
                    Step::Create(repeated(&volume.provision, made.is_whole, claims)?)
                } else if unbound.is_some() {
                    return Ok(None);
                } else {
                    self.check_reclaimable(claim, claims, volume)?;
                    Step::Delete(made.clone())
                }
            }
        };
        Ok(Some(step))
    }

    /// A call whose end was not seen is repeated as it was, since it may have made a volume.
    fn go_on_creating(
        &self,
        claim: &ObjectRef,
        claims: &Claims,
        asked: &Known<Provision>,
    ) -> Result<Step, String> {
        let has_code = |failure: &Failure, code: Code| failure.code == Some(code.into());
        let has_ended =
            |it: &&Failure| it.effect == Effect::Ended || has_code(it, Code::ResourceExhausted);
        let now = claims.unbound.get(claim).and_then(|it| it.provision.as_ref().ok());
        Ok(
            match (
                now.filter(|it| it.driver == asked.value.driver),
                self.failure(claim).filter(has_ended),
            ) {
                // The name stays, so a driver that has made the volume after all makes no second one.
                (Some(now), Some(_)) => {
                    Step::Create(Provision { name: asked.value.name.clone(), ..now.clone() })
                }
                (None, Some(failure)) if REFUSALS.iter().any(|&code| has_code(failure, code)) => {
                    Step::Forget
                }
                _ => Step::Create(repeated(&asked.value, asked.is_whole, claims)?),
            },
        )
    }

    fn check_informed(&self, claims: &Claims) -> Result<(), String> {
        match self.records.unreadable.first() {
            Some(problem) => Err(problem.clone()),
            None if claims.is_complete => Ok(()),
            None => Err("the folder of manifests has not been read whole".into()),
        }
    }

    /// Whether the agent deletes a volume unasked.
    fn check_reclaimable(
        &self,
        claim: &ObjectRef,
        claims: &Claims,
        made: &Provisioned,
    ) -> Result<(), String> {
        self.check_informed(claims)?;
        let why = match &made.provision {
            _ if !claims.is_up_to_date => STALE,
            _ if claims.named.contains(claim) => "a manifest still names its claim",
            _ if claims.names(made) => "a manifest names the volume",
            asked if !asked.deletes || claims.retains(claim, made) => {
                "its StorageClass or StatefulSet retains it"
            }
            asked if claims.classes.get(&asked.class) == Some(&None) => {
                "its StorageClass is malformed"
            }
            _ if !self.deletes => "the agent runs without --delete-volumes",
            _ => return Ok(()),
        };
        Err(why.into())
    }

    /// Nobody can override these.
    fn check_unused(
        &self,
        node: &Reconciler,
        claims: &Claims,
        made: &Provisioned,
    ) -> Result<(), String> {
        self.check_informed(claims)?;
        let why = match made.id() {
            _ if !claims.is_up_to_date => STALE,
            _ if claims.names(made) => "a manifest names the volume",
            id if !node.is_clear_of(&id) => "it is still in use on this node",
            id if self.records.attachments.contains_key(&id)
                || self.running.contains_key(&Key::Attachment(id.clone())) =>
            {
                "it is still attached"
            }
            id if self
                .records
                .claims
                .values()
                .filter(|it| it.volume().is_some_and(|it| it.id() == id))
                .count()
                > 1 =>
            {
                "the driver has given it to another claim too"
            }
            _ => return Ok(()),
        };
        Err(why.into())
    }

    pub(crate) fn delete_on_request(
        &mut self,
        node: &Reconciler,
        name: &str,
        reply: oneshot::Sender<Result<bool, String>>,
    ) {
        match self.check_request(node, name) {
            Ok((claim, step)) => self.take(claim, step, Some(reply)),
            Err(why) => _ = reply.send(Err(why)),
        }
    }

    fn check_request(&self, node: &Reconciler, name: &str) -> Result<(ObjectRef, Step), String> {
        let claims = self.claims.borrow();
        let is_it = |it: &Record| {
            it.volume_name() == name || it.volume().is_some_and(|it| it.handle.as_str() == name)
        };
        let mut provisioned = self.records.claims.iter().filter(|(_, it)| it.provision().is_some());
        let (claim, record) = provisioned
            .find(|(_, it)| is_it(it))
            .ok_or("the agent has provisioned no such volume")?;
        let step = match record {
            _ if claims.unbound.contains_key(claim) => {
                return Err(format!("its claim {claim} is in the folder"));
            }
            _ if self.running.contains_key(&Key::Claim(claim.clone())) => {
                return Err("a call for it is in flight".into());
            }
            Record::Created(made) | Record::Deleting(made) => self
                .check_unused(node, &claims, &made.value)
                .map(|()| Step::Delete(made.clone()))?,
            _ if self.failure(claim).is_some() => Step::Forget,
            _ => return Err("the driver has not yet said whether it has created it".into()),
        };
        Ok((claim.clone(), step))
    }

    fn take(
        &mut self,
        claim: ObjectRef,
        step: Step,
        reply: Option<oneshot::Sender<Result<bool, String>>>,
    ) {
        let (tools, mut record) = (self.tools.clone(), self.records.claims.get(&claim).cloned());
        let driver = match &step {
            Step::Create(asked) => Some(&asked.driver),
            Step::Delete(made) => Some(&made.value.provision.driver),
            Step::Match(_) | Step::Retain(_) | Step::Forget => None,
        };
        let task = driver.map(|driver| self.task(driver));
        self.spawn(Key::Claim(claim.clone()), Some(step.clone()), async move {
            let was_created = !matches!(step, Step::Forget);
            let result = match (step, task) {
                (Step::Create(asked), Some(task)) => task.create(&claim, &mut record, asked).await,
                (Step::Delete(made), Some(task)) => task.delete(&claim, &mut record, made).await,
                (Step::Match(volume), _) => {
                    tools.record(&claim, &mut record, Some(Record::Matched(volume))).await
                }
                (Step::Retain(made), _) => {
                    let mut kept = (*made.value).clone();
                    kept.provision.deletes = false;
                    tools
                        .record(
                            &claim,
                            &mut record,
                            Some(Record::Created(Known { value: kept.into(), ..made })),
                        )
                        .await
                }
                _ => tools.record(&claim, &mut record, None).await,
            };
            match (&result, &record) {
                (Ok(()), Some(record)) => {
                    info!("claim {claim}: bound to {}", Escaped(record.volume_name()))
                }
                (Ok(()), None) => info!("claim {claim}: it has no volume any more"),
                (Err(_), _) => {}
            }
            if let Some(reply) = reply {
                _ = reply
                    .send(result.clone().map(|()| was_created).map_err(|failure| failure.message));
            }
            Finished::Claim(claim, record, result)
        });
    }

    pub(crate) fn describe_claims(&self, claims: &Claims) -> (Bindings, Vec<ClaimReport>) {
        let (mut bindings, mut reports) = (Bindings::new(), Vec::new());
        for claim in BTreeSet::from_iter(self.records.claims.keys().chain(claims.unbound.keys())) {
            let (record, is_there) =
                (self.records.claims.get(claim), claims.unbound.contains_key(claim));
            let decision = self.decide(claim, claims);
            let failure = self.failure(claim).filter(|_| matches!(decision, Ok(Some(_))));
            let reason = decision.err().or(failure.map(ToString::to_string));
            // No pod may get a volume from the moment when its deletion is decided.
            let is_deleting =
                matches!(self.running.get(&Key::Claim(claim.clone())), Some(Some(Step::Delete(_))))
                    || matches!(record, Some(Record::Deleting(_)));
            let binding = match record.map(Record::binding) {
                Some(bound @ (Binding::Matched(_) | Binding::Provisioned(_))) if !is_deleting => {
                    bound
                }
                Some(Binding::Provisioning(why)) => {
                    Binding::Provisioning(reason.clone().unwrap_or(why))
                }
                _ => {
                    Binding::Pending(reason.clone().unwrap_or("the agent is at work on it".into()))
                }
            };
            let (state, reason) = match (&binding, is_there) {
                (Binding::Pending(why) | Binding::Provisioning(why), true) => {
                    (ClaimState::Pending, Some(why.clone()))
                }
                (_, true) => (ClaimState::Bound, None),
                _ if is_deleting => (ClaimState::Deleting, reason),
                _ => (ClaimState::Released, reason),
            };
            if is_there || !matches!(binding, Binding::Matched(_)) {
                reports.push(ClaimReport {
                    name: claim.clone(),
                    state,
                    volume: record.map(|it| it.volume_name().into()),
                    driver: record.and_then(Record::provision).map(|it| it.driver.clone()),
                    handle: record.and_then(Record::volume).map(|it| it.handle.clone()),
                    reason,
                });
            }
            bindings.insert(claim.clone(), binding);
        }
        (bindings, reports)
    }
}

/// An earlier request, with the secrets that its record has left out taken from its class.
fn repeated(earlier: &Provision, is_whole: bool, claims: &Claims) -> Result<Provision, String> {
    let mut asked = earlier.clone();
    if !is_whole {
        let class = claims.classes.get(&asked.class).cloned().flatten();
        let class = class.ok_or_else(|| {
            format!(
                "its record holds no secrets, so StorageClass {:?} must be in the folder",
                asked.class
            )
        })?;
        asked
            .parameters
            .extend(class.parameters.into_iter().filter(|(key, it)| !is_plain(key, it.expose())));
        asked
            .mount_options
            .extend(class.mount_options.into_iter().filter(|it| !is_plain("", it.expose())));
    }
    Ok(asked)
}
