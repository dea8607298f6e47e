//! Tells whether a kubelet still renews the Node's Lease, without trusting its clock.
//!
//! A Lease's `renewTime` is by its holder's clock. The server stamps each write by its own, and
//! sends its own time with each answer, so those two can be compared whatever the skew.

use std::{fmt, time::Duration};

use k8s_openapi::{
    api::coordination::v1::Lease,
    jiff::{SignedDuration, Timestamp, fmt::rfc2822::DateTimeParser},
};
use mountwarden_core::ObjectRef;
use tokio::time::Instant;

use super::{
    client::{Client, optional},
    path::Path,
};
use crate::{ApiError, text::quoted};

const DEFAULT_SECONDS: i32 = 40;
/// The allowance for a renewal that is late, and for times that are cut to whole seconds.
const SLACK: SignedDuration = SignedDuration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_secs(1);

/// A Node's Lease that is still being renewed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LiveLease {
    /// Who holds it.
    pub holder: String,
    /// How long it lasts after each renewal.
    pub duration: Duration,
}

impl fmt::Display for LiveLease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (holder, seconds) = (quoted(&self.holder), self.duration.as_secs());
        write!(f, "{holder} renewed the Node's Lease within the last {seconds}s")
    }
}

pub(super) async fn live(client: &Client, node: &str) -> Result<Option<LiveLease>, ApiError> {
    let name = ObjectRef { namespace: "kube-node-lease".to_owned(), name: node.to_owned() };
    let path = Path::namespaced::<Lease>(&name);
    let Some((lease, headers)) = optional(client.get_with_headers::<Lease>(&path).await)? else {
        return Ok(None);
    };
    let spec = lease.spec.unwrap_or_default();
    let Some(renewed) = spec.renew_time else { return Ok(None) };
    let seconds = spec.lease_duration_seconds.unwrap_or(DEFAULT_SECONDS);
    let duration = SignedDuration::from_secs(seconds.into());
    let holder = spec.holder_identity.unwrap_or_default();
    let live = LiveLease { holder, duration: duration.unsigned_abs() };

    let date = headers.get(http::header::DATE);
    let server_now = date.and_then(|date| DateTimeParser::new().parse_timestamp(date).ok());
    let mut clocks = server_now.into_iter().chain([Timestamp::now()]);
    if clocks.any(|now| now.duration_since(renewed.0).abs() < duration) {
        return Ok(Some(live));
    }

    // It looks expired. If it was written lately all the same, see whether that happens again:
    // kubelet renews four times in each duration.
    let writes = lease.metadata.managed_fields.into_iter().flatten();
    let written = writes.filter_map(|write| Some(write.time?.0)).max();
    let idle = server_now.zip(written).map(|(now, written)| now.duration_since(written));
    if idle.is_some_and(|idle| idle > duration) {
        return Ok(None);
    }
    let deadline = Instant::now() + (duration / 4 + SLACK).unsigned_abs().min(LONGEST_WAIT);
    while Instant::now() < deadline {
        tokio::time::sleep(POLL).await;
        let again = client.find::<Lease>(&path).await?.and_then(|lease| lease.spec?.renew_time);
        if again.is_some_and(|again| again != renewed) {
            return Ok(Some(live));
        }
    }
    Ok(None)
}
