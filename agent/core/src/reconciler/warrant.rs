//! One repair, from its last checks to its end. It asks the API server, reads the disk, and then
//! takes those of the planner's steps that its remedy covers. Any failure ends it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Reconciler, Task};
use crate::{
    Action, Place, Premise, Remedy, RepairNews, RepairState, Site, Step, Time,
    plan::{Clearance, Plan, plan},
    repair::Case,
    store::{Phase, Progress, Standing},
    symptom::symptoms,
};

/// How old the API server's answer may be when the first change is made.
const FRESH: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Warrant {
    case: Case,
    premise: Premise,
    /// Its names, which the stores forget as it succeeds.
    news: RepairNews,
    state: State,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
enum State {
    Granted,
    Verifying,
    Verified(Time),
    /// A step that changes something has been started.
    Acting,
    Failed(String),
}

/// What a warrant calls for next.
enum Next {
    Step(Step, Clearance),
    Done,
    Stop(String),
}

impl Warrant {
    /// Whether the site is being set up, and so must not be taken as set up already.
    pub(super) fn sets_up(&self) -> bool {
        self.case.remedy == Remedy::Republish
    }

    pub(super) fn started(&mut self, step: &Step) {
        match step {
            Step::Verify(_) => self.state = State::Verifying,
            Step::Inspect | Step::Census | Step::Attach(_) => {}
            _ => self.state = State::Acting,
        }
    }

    /// A step that was in flight before the warrant was granted is none of its business.
    pub(super) fn finished(&mut self, now: Time, failure: Option<&str>) {
        match (&self.state, failure) {
            (State::Granted, _) => {}
            (_, Some(why)) => self.state = State::Failed(why.into()),
            (State::Verifying, None) => self.state = State::Verified(now),
            _ => {}
        }
    }
}

impl Reconciler {
    pub(super) fn warrant_at(&self, site: &Site) -> Option<&Case> {
        self.tasks.get(site)?.warrant.as_ref().map(|warrant| &warrant.case)
    }

    pub(super) fn grant(&mut self, case: Case, manual: bool, vouched: bool) {
        let pod = case.uid.as_ref().and_then(|uid| self.node.desired.known(uid));
        let news = RepairNews {
            remedy: case.remedy,
            kind: case.key.0,
            place: case.key.1.clone(),
            uid: case.uid.clone(),
            pod: pod.map(|pod| pod.info.clone()),
            volume: case.volume.clone(),
            manual,
            state: RepairState::Started,
        };
        self.actions.push(Action::Repair(news.clone()));
        let premise = Premise { expected: case.expected(&self.node), vouched };
        self.assign(Warrant { case, premise, news, state: State::Granted });
    }

    fn assign(&mut self, warrant: Warrant) {
        let site = warrant.case.site.clone();
        self.changed.sites.insert(site.clone());
        self.tasks.entry(site).or_default().warrant = Some(Box::new(warrant));
    }

    /// The step that a site's warrant calls for. `None` if it has none, or that has just ended.
    pub(super) fn pursue(
        &mut self,
        now: Time,
        task: &mut Task,
        clearance: Clearance,
    ) -> Option<(Step, Clearance)> {
        let failure = match self.next(now, task.warrant.as_ref()?, clearance) {
            Next::Step(step, grants) => return Some((step, grants)),
            Next::Done => None,
            Next::Stop(why) => Some(why),
        };
        self.end(now, *task.warrant.take()?, failure);
        None
    }

    fn next(&self, now: Time, warrant: &Warrant, clearance: Clearance) -> Next {
        let Warrant { case, premise, state, .. } = warrant;
        let verify = || Next::Step(Step::Verify(premise.clone()), Clearance::None);
        match state {
            State::Failed(why) => Next::Stop(why.clone()),
            State::Acting => self.next_planned(now, case, clearance, true),
            State::Granted | State::Verifying => verify(),
            State::Verified(at) if now.since(*at) > FRESH => verify(),
            State::Verified(_) if clearance == Clearance::None && !is_pod_wide(case) => {
                Next::Step(Step::Inspect, Clearance::Inspected)
            }
            State::Verified(_) if !self.stands(case) => Next::Stop("the fault has gone".into()),
            State::Verified(_) => match case.check_safety(&self.node, now) {
                Ok(()) => self.next_planned(now, case, clearance, false),
                Err(hold) => Next::Stop(hold.to_string()),
            },
        }
    }

    /// Whether the stores, as they are this moment, still give the finding and the same remedy.
    fn stands(&self, case: &Case) -> bool {
        let (node, (kind, place)) = (&self.node, &case.key);
        let shown = node.observed.get(&case.key).is_some()
            || matches!(place, Place::Site(site) if symptoms(node, site).contains(kind));
        shown && Case::of(node, &case.key).is_some_and(|fresh| fresh.remedy == case.remedy)
    }

    fn next_planned(&self, now: Time, case: &Case, clearance: Clearance, acted: bool) -> Next {
        let (node, Case { remedy, site, .. }) = (&self.node, case);
        let only = |step: Option<Step>| match step {
            _ if acted => Next::Done,
            Some(step) => Next::Step(step, Clearance::None),
            None => Next::Stop("the fault has gone".into()),
        };
        match (remedy, &case.key.1) {
            (Remedy::Restore, _) => only(
                node.recorded.get(site).and_then(|it| it.identity().cloned()).map(Step::Restore),
            ),
            (Remedy::Evict, _) => {
                only(site.pod().and_then(|uid| node.desired.pod(uid)).map(|pod| {
                    let targets = pod.specs().filter(|spec| !node.mounts_nothing(&spec.id));
                    Step::Evict(
                        pod.info.clone(),
                        targets.map(|spec| spec.target(&pod.info.uid)).collect(),
                    )
                }))
            }
            (Remedy::Unmount, _) if !acted && clearance != Clearance::Vacant => {
                Next::Step(Step::Census, Clearance::Vacant)
            }
            (Remedy::Unmount, Place::Path(path)) => only(Some(Step::Unmount(path.clone()))),
            _ => match plan(node, site, clearance, now) {
                Ok(Plan::Do(Step::Remove(_), _)) if node.is_last_record(site) => Next::Done,
                // Staging would cover what lies in its directory, as publishing would.
                Ok(Plan::Do(Step::Prepare { record, .. }, grants))
                    if *remedy == Remedy::Republish =>
                {
                    let rescue = !node.mounts_nothing(&record.volume);
                    let step = Step::Prepare { record, rescue };
                    if grants == Clearance::ToSetUp { Next::Step(step, grants) } else { only(None) }
                }
                Ok(Plan::Do(step, grants)) if remedy.covers(&step) => Next::Step(step, grants),
                Ok(_) => only(None),
                Err(wait) => Next::Stop(wait.to_string()),
            },
        }
    }

    fn end(&mut self, now: Time, mut warrant: Warrant, failure: Option<String>) {
        let site = warrant.case.site.clone();
        if warrant.sets_up() {
            // Ownership and size were kubelet's to see to, and it has.
            if let Some(entry) = self.node.recorded.get_mut(&site)
                && matches!(entry.phase, Phase::Up(_))
            {
                (entry.phase, entry.standing) =
                    (Phase::Up(Progress::Settled(now)), Standing::Serving);
            }
            if let (Place::Site(target), None) = (&warrant.case.key.1, &failure)
                && *target != site
                && self.warrant_at(target).is_none()
            {
                self.timers.insert((now, target.clone()));
                (warrant.case.site, warrant.state) = (target.clone(), State::Granted);
                return self.assign(warrant);
            }
        }
        self.docket.ended(now, &warrant.case.key, failure.clone());
        let state = failure.map_or(RepairState::Done, RepairState::Failed);
        self.actions.push(Action::Repair(RepairNews { state, ..warrant.news }));
    }
}

/// Whether a case's site only stands for a pod, and has nothing on disk to read.
fn is_pod_wide(case: &Case) -> bool {
    matches!(case.remedy, Remedy::Evict | Remedy::Unmount)
}
