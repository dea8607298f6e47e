//! Every order of events for two pods that share one volume, with a bounded number of faults.
//!
//! Each pod is created, has its claim read, may start, is force-deleted and exits, each at any
//! moment. Three things are left to the simulator, to keep the states few enough to visit: lag
//! between the populator and the reconciler, graceful deletion, and a retry that comes due while
//! something else can still happen of itself.

use mountwarden_core::Step;
use mountwarden_sim::{
    Violation,
    manage::{Cast, Event, World},
};
use stateright::{Checker, Model, Property};

struct TwoPods {
    cast: Cast,
    faults: u8,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct State {
    world: World,
    created: [bool; 2],
    faults_left: u8,
    broken: Option<Violation>,
}

/// Events that are taken as soon as they can be, and so are no choice.
fn is_immediate(world: &World, event: &Event) -> bool {
    match event {
        Event::HearUpdate | Event::SyncNode | Event::Report(_) | Event::Boot => true,
        // A step on the agent's own disk commutes with all that could come before its answer.
        Event::Answer(dir) => {
            !matches!(world.step_at(dir), Some(Step::Call(_) | Step::CheckCgroupEmpty))
        }
        _ => false,
    }
}

impl TwoPods {
    fn apply(&self, mut state: State, event: Event) -> State {
        let mut next = Some(event);
        while let Some(event) = next.filter(|_| state.broken.is_none()) {
            state.broken = state.world.apply(&self.cast, &event).err();
            next = state.world.progress().into_iter().find(|e| is_immediate(&state.world, e));
        }
        state
    }

    /// What happens with no new pod, deletion or fault.
    fn inevitable(&self, world: &World) -> Vec<Event> {
        let mut events = world.progress();
        if events.is_empty() {
            let retries = world.awaits_time() && world.check_converged(&self.cast).is_err();
            events.extend(world.remedy(&self.cast).or(retries.then_some(Event::Tick)));
        }
        events
    }
}

impl Model for TwoPods {
    type State = State;
    /// An event, and whether it is a fault.
    type Action = (Event, bool);

    fn init_states(&self) -> Vec<State> {
        let mut world = World::new(&self.cast);
        world.apply(&self.cast, &Event::DriverStart).unwrap();
        let state = State { world, created: [false; 2], faults_left: self.faults, broken: None };
        vec![self.apply(state, Event::Boot)]
    }

    fn actions(&self, state: &State, actions: &mut Vec<Self::Action>) {
        let world = &state.world;
        let workload = world.workload(&self.cast).into_iter().filter(|event| match *event {
            Event::Create(pod) => !state.created[pod] && (pod == 0 || state.created[0]),
            Event::Terminate(_) | Event::Exit(_) => false,
            _ => true,
        });
        actions.extend(self.inevitable(world).into_iter().chain(workload).map(|e| (e, false)));
        if state.faults_left > 0 {
            let faults = world.step_faults().into_iter().chain(world.mishaps(&self.cast));
            actions.extend(faults.map(|event| (event, true)));
        }
    }

    fn next_state(&self, state: &State, (event, fault): Self::Action) -> Option<State> {
        let mut state = state.broken.is_none().then(|| state.clone())?;
        state.faults_left -= u8::from(fault);
        if let Event::Create(pod) = event {
            state.created[pod] = true;
        }
        Some(self.apply(state, event))
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("the invariants hold", |_, state: &State| state.broken.is_none()),
            Property::always("a node at rest is as desired", |model: &Self, state: &State| {
                !model.inevitable(&state.world).is_empty()
                    || state.world.check_converged(&model.cast).is_ok()
            }),
            Property::sometimes("both pods are ready", |model: &Self, state: &State| {
                (0..2).all(|pod| state.world.is_called_ready(&model.cast, pod))
            }),
        ]
    }
}

/// `MOUNTWARDEN_MODEL_FAULTS` raises the bound.
#[test]
fn two_pods_and_one_volume_keep_every_invariant_in_every_order() {
    let faults = std::env::var("MOUNTWARDEN_MODEL_FAULTS").map_or(1, |n| n.parse().unwrap());
    let model = TwoPods { cast: Cast::two_pods_one_volume(), faults };
    let checker = model.checker().spawn_dfs().join();
    println!("{} states, {} transitions", checker.unique_state_count(), checker.state_count());
    for (property, path) in checker.discoveries() {
        let broken = path.last_state().broken;
        let wanted = property == "both pods are ready";
        assert!(wanted, "not so that {property}: {broken:?} after {:#?}", path.into_actions());
    }
    checker.assert_properties();
}
