//! The commands, each with its own flags.

pub(crate) mod bundle;
pub(crate) mod check;
pub(crate) mod conditions;
pub(crate) mod delete_volume;
pub(crate) mod doctor;
pub(crate) mod exec;
pub(crate) mod explain;
pub(crate) mod manual;
pub(crate) mod mounts;
pub(crate) mod repair;
pub(crate) mod run;
pub(crate) mod status;
pub(crate) mod trace;
pub(crate) mod wait;
