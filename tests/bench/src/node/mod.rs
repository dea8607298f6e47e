//! The parts that need pods: a real API server, the dev driver, and a root on the machine's disk.

mod api;
mod calls;
pub(crate) mod changes;
pub(crate) mod churn;
mod control;
mod floor;
mod guest;
mod kubelet;
pub(crate) mod pods;
pub(crate) mod requests;
pub(crate) mod scale;
mod stand;
pub(crate) mod start_gate;
mod trials;
