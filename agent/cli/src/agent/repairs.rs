//! The flags that bound repairs.

#[derive(clap::Args)]
pub(crate) struct RepairFlags {}
