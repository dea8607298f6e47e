//! The members of a bundle, and their limits.

use serde::{Deserialize, Serialize};

use crate::ReplayLog;

/// The format's version. It goes up only with a change that an older release would misread.
pub const VERSION: u32 = 1;
pub(super) const FORMAT: &str = "mountwarden-bundle";

pub(super) const MIB: u64 = 1024 * 1024;
/// The most history that a bundle holds. It is never in memory all at once.
pub const HISTORY_LIMIT: u64 = 1024 * MIB;

/// A member's name, and the most bytes that it may have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Member(pub(super) &'static str, pub(super) u64);

pub(super) const MANIFEST: Member = Member("manifest.json", MIB);
pub(super) const STATUS: Member = Member("status.json", 128 * MIB);
pub(super) const MOUNTS: Member = Member("mounts.json", 128 * MIB);
pub(super) const HISTORY: Member = Member("trace.jsonl", HISTORY_LIMIT);
pub(super) const CHECKPOINT: Member = Member("checkpoint.msgpack", 256 * MIB);
pub(super) const ENTRIES: Member = Member("tape.msgpack", 128 * MIB);

/// Where and when a bundle was made. Times are RFC 3339.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Manifest {
    /// The node's name.
    pub node: String,
    /// The agent's release.
    pub release: String,
    /// The kernel's release.
    pub kernel: String,
    /// When the agent started. The replay log's times count from this.
    pub started: String,
    /// When the state was taken.
    pub taken: String,
    /// What the bundle lacks, and why.
    pub omissions: Vec<String>,
}

/// The first member. Every version has these two fields.
#[derive(Serialize, Deserialize)]
pub(super) struct Head<T> {
    pub(super) format: String,
    pub(super) version: u32,
    #[serde(flatten)]
    pub(super) rest: T,
}

/// All of a bundle but its history, which is streamed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bundle {
    /// Where and when the bundle was made.
    pub manifest: Manifest,
    /// What `status -o json` printed.
    pub status: Vec<u8>,
    /// What `mounts -o json` printed.
    pub mounts: Vec<u8>,
    /// The replay log. If it is missing, the manifest says why.
    pub tape: Option<ReplayLog>,
}
