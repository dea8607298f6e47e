//! The URLs of objects. Every name is escaped, so none can address anything else.

use std::fmt::{Display, Write};

use k8s_openapi::Resource;
use mountwarden_core::ObjectRef;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::text::quoted;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// A URL's path and query, and the words for it in a message.
#[derive(Clone)]
pub(super) struct Path {
    pub(super) url: String,
    pub(super) what: String,
    /// A patch of it is a strategic one.
    pub(super) strategic: bool,
}

impl Path {
    /// All objects of a kind, in one namespace or in all.
    pub(super) fn collection<K: Resource>(namespace: Option<&str>) -> Self {
        let root = if K::GROUP.is_empty() { "api" } else { "apis" };
        let base = Self {
            url: format!("/{root}/{}", K::API_VERSION),
            what: format!("{}s", K::KIND),
            strategic: false,
        };
        match namespace {
            Some(namespace) => base.join("namespaces").join(namespace).join(K::URL_PATH_SEGMENT),
            None => base.join(K::URL_PATH_SEGMENT),
        }
    }

    pub(super) fn global<K: Resource>(name: &str) -> Self {
        let what = format!("{} {}", K::KIND, quoted(name));
        Self { what, ..Self::collection::<K>(None).join(name) }
    }

    pub(super) fn namespaced<K: Resource>(name: &ObjectRef) -> Self {
        let what = format!("{} {}", K::KIND, quoted(&name.to_string()));
        Self { what, ..Self::collection::<K>(Some(&name.namespace)).join(&name.name) }
    }

    pub(super) fn subresource(self, name: &str) -> Self {
        Self { what: format!("the {name} of {}", self.what), ..self.join(name) }
    }

    pub(super) fn with(mut self, key: &str, value: impl Display) -> Self {
        let separator = if self.url.contains('?') { '&' } else { '?' };
        let value = value.to_string();
        let _ = write!(self.url, "{separator}{key}={}", utf8_percent_encode(&value, ESCAPED));
        self
    }

    fn join(mut self, segment: &str) -> Self {
        let _ = write!(self.url, "/{}", utf8_percent_encode(segment, ESCAPED));
        self
    }
}
