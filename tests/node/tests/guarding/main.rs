//! `observe`, `repair` and `check` on a tree in kubelet's layout, with the faults that people have
//! met on real nodes. `manage` lays the tree out, and is then stopped.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]
#![allow(clippy::disallowed_methods, reason = "tests remove directories as kubelet does")]

mod chart;
mod checking;
mod child_namespaces;
mod containers;
mod devices;
mod drivers;
mod evicting;
mod healing;
mod kubelets_turn;
mod limits;
mod managed_plugins;
mod mounts;
mod orphans;
mod plugins;
mod probes;
mod reporting;
mod republishing;
mod restoring;
mod start_gate;
mod storage;
mod support;
mod unmounting;
mod waiting;
