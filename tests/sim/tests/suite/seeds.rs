//! The fixed set of seeds. `cargo xtask sim` runs any other.

use mountwarden_core::Remedy;
use mountwarden_sim::{
    manage::{Tally, simulate},
    repair,
};

#[test]
fn twenty_thousand_histories_keep_every_invariant_and_come_to_rest() {
    let mut total = Tally::default();
    for seed in 0..20_000 {
        total += simulate(seed).unwrap_or_else(|failure| panic!("{failure}"));
    }
    assert!(total.faults > 50_000 && total.restarts > 10_000, "too little went wrong: {total:?}");
}

#[test]
fn ten_thousand_histories_beside_kubelet_keep_every_invariant_and_make_every_repair() {
    let mut total = repair::Tally::default();
    for seed in 0..10_000 {
        total += repair::simulate(seed).unwrap_or_else(|failure| panic!("{failure}"));
    }
    for remedy in Remedy::ALL {
        assert!(total.repaired.get(remedy) > Some(&20), "too few of {remedy:?}: {total}");
    }
    assert!(total.races < 100, "the exceptions are no longer rare: {total}");
}

#[test]
fn a_seed_plays_the_same_history_each_time() {
    for seed in 0..100 {
        assert_eq!(simulate(seed).unwrap(), simulate(seed).unwrap());
        assert_eq!(repair::simulate(seed).unwrap(), repair::simulate(seed).unwrap());
    }
}
