//! Which requests a [`Proxy`](crate::Proxy) breaks, and how.

use std::time::Duration;

use crate::Request;

/// What happens to a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// It gets this status, as the API server would send it: a 429 has `Retry-After: 1`, and a
    /// watch gets its 410 as an event.
    Status(u16),
    /// It gets no answer, and is reset once the rules are cleared.
    Hang,
    /// It is passed on after this long.
    Delay(Duration),
    /// Its connection is reset.
    Reset,
    /// It takes effect, and its connection is reset before the answer.
    LoseAnswer,
}

/// A fault, and the requests that suffer it. By default that is all of them, until cleared.
#[derive(Clone, Debug)]
pub struct Rule {
    fault: Fault,
    method: Option<String>,
    parts: Vec<String>,
    left: usize,
}

impl Rule {
    /// A rule for every request.
    pub fn new(fault: Fault) -> Self {
        Self { fault, method: None, parts: Vec::new(), left: usize::MAX }
    }

    /// Only for this method.
    pub fn method(self, method: &str) -> Self {
        Self { method: Some(method.to_owned()), ..self }
    }

    /// Only where `path?query` contains this, and whatever else was named so.
    pub fn path(mut self, part: &str) -> Self {
        self.parts.push(part.to_owned());
        self
    }

    /// Only for the first `count` requests that match.
    pub fn times(self, count: usize) -> Self {
        Self { left: count, ..self }
    }

    pub(crate) fn strike(&mut self, request: &Request) -> Option<Fault> {
        let matches = self.method.as_ref().is_none_or(|method| *method == request.method)
            && self.parts.iter().all(|part| request.mentions(part));
        self.left = self.left.checked_sub(1).filter(|_| matches)?;
        Some(self.fault)
    }
}
