//! What is known of a fleet, as `-o json` prints it.

use mountwarden_proto::control::Finding;
use serde::Serialize;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Report<'a> {
    pub(crate) node: &'a str,
    pub(crate) findings: Vec<Finding>,
    /// How many findings `-n` has left out.
    pub(crate) other_findings: usize,
    /// What its agent can't read or look at.
    pub(crate) blind_spots: Vec<String>,
    /// Why its agent gave no answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) error: Option<String>,
    /// Its agent was not asked, or gave no answer, so its findings are those of the Events.
    pub(crate) from_events: bool,
    /// Its agent's mode, source of mount events and start gate, if that has answered.
    #[serde(skip)]
    pub(crate) settings: [String; 3],
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Fleet<'a> {
    pub(crate) nodes: Vec<Report<'a>>,
    pub(crate) nodes_without_agent: Vec<&'a str>,
    /// Why the Nodes can't be listed. Those with no agent are then unknown.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) nodes_error: Option<String>,
    /// Why the Events can't be listed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) events_error: Option<String>,
    /// Why some agents were not asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) not_asked: Option<&'static str>,
}
