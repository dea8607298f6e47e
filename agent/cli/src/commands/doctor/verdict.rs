//! The result of one check.

use std::fmt::Display;

use serde::Serialize;

#[derive(Serialize)]
pub(super) struct Verdict {
    pub(super) status: Status,
    pub(super) detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) remedy: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Status {
    Ok,
    /// The agent runs, and does less or costs more than it could.
    Warning,
    /// It can't do the mode's job.
    Failed,
}

pub(super) fn ok(detail: impl Display) -> Verdict {
    Verdict { status: Status::Ok, detail: detail.to_string(), remedy: None }
}

impl Status {
    pub(super) fn because(self, detail: impl Display, remedy: impl Display) -> Verdict {
        Verdict { status: self, detail: detail.to_string(), remedy: Some(remedy.to_string()) }
    }
}
