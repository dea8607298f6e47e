//! A call's request and reply as JSON, with their secrets masked, for the trace.

use std::sync::LazyLock;

use mountwarden_core::{
    SecretMap,
    mask::{self, MASK, is_secret_key},
};
use mountwarden_proto::csi::DESCRIPTORS;
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor};
use serde_json::Value;

use crate::secrecy::Scrubber;

/// How many entries of one map or list are shown.
const SHOWN_ENTRIES: usize = 100;

static POOL: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(DESCRIPTORS).unwrap_or_default());

/// What was sent and what came back, in protobuf's JSON.
#[derive(Clone, Debug, Default)]
pub struct Exchange {
    /// The request, if it could be built.
    pub request: Option<Value>,
    /// The reply, if the call succeeded.
    pub reply: Option<Value>,
}

impl Exchange {
    /// Also masks the values of a Secret that this call did not carry.
    pub fn hide(&mut self, secrets: &SecretMap) {
        let scrubber = Scrubber::of(secrets, [], &[]);
        let messages =
            self.request.iter_mut().chain(&mut self.reply).filter(|_| !secrets.is_empty());
        messages.for_each(|message| hide(message, false, &scrubber));
    }
}

/// Whether nothing in a parameter, an attribute or an option looks like a secret.
pub fn is_plain(key: &str, value: &str) -> bool {
    !is_secret_key(key)
        && mask::text(value) == value
        && mask::options(value) == value
        && !is_secret_file(value)
}

/// A value can be a whole configuration file, in which `key = value` has spaces.
fn is_secret_file(text: &str) -> bool {
    let mut keys = text.lines().filter_map(|line| Some(line.split_once(['=', ':'])?.0));
    (text.contains('\n') || text.contains(" =")) && keys.any(is_secret_key)
}

/// The same as it went over the wire, with its secrets.
#[derive(Default)]
pub(crate) struct RawExchange {
    request: Option<Vec<u8>>,
    reply: Option<Vec<u8>>,
}

impl RawExchange {
    pub(crate) fn sending<M: Message>(&mut self, request: M) -> M {
        self.request = Some(request.encode_to_vec());
        request
    }

    pub(crate) fn received<M: Message>(&mut self, reply: M) -> M {
        self.reply = Some(reply.encode_to_vec());
        reply
    }

    pub(crate) fn masked(self, method: &str, scrubber: &Scrubber) -> Exchange {
        let find = |service: prost_reflect::ServiceDescriptor| {
            service.methods().find(|it| it.name() == method)
        };
        let Some(method) = POOL.services().find_map(find) else { return Exchange::default() };
        let show = |kind: MessageDescriptor, bytes: Option<Vec<u8>>| {
            let message = DynamicMessage::decode(kind, bytes?.as_slice()).ok()?;
            let mut json = serde_json::to_value(message).ok()?;
            hide(&mut json, false, scrubber);
            Some(json)
        };
        Exchange {
            request: show(method.input(), self.request),
            reply: show(method.output(), self.reply),
        }
    }
}

/// Keys stay, so that one sees which secrets a driver was given.
fn hide(json: &mut Value, is_secret: bool, scrubber: &Scrubber) {
    match json {
        Value::String(text) if is_secret || is_secret_file(text) => *text = MASK.into(),
        Value::String(text) => *text = scrubber.clean(&mask::options(text)),
        Value::Array(items) => {
            items.truncate(SHOWN_ENTRIES);
            items.iter_mut().for_each(|item| hide(item, is_secret, scrubber));
        }
        Value::Object(entries) => {
            let shown = std::mem::take(entries).into_iter().take(SHOWN_ENTRIES);
            entries.extend(shown.map(|(key, mut value)| {
                hide(&mut value, is_secret || is_secret_key(&key), scrubber);
                (scrubber.clean(&key), value)
            }));
        }
        _ => {}
    }
}
