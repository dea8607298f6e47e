//! Ways into the private parsers, for `tests/parsers`. These are no part of the API.

use crate::bpf::{Btf, Record, cause};
use crate::{Call, Cause, Mount, statmount};

/// The mount that a reply of statmount describes.
pub fn statmount_reply(reply: &[u8]) -> Option<Mount> {
    Some(statmount::decode(reply)?.mount)
}

/// Who caused a record of the ring buffer, and the call if it tells of one.
pub fn ring_record(record: &[u8]) -> Option<(Cause, Option<Call>)> {
    Some(match Record::decode(record)? {
        Record::Hook(mark) => (cause(&mark.actor), None),
        Record::Call(call) => (cause(&call.wire.flight.actor), Some((*call).into())),
    })
}

/// The offset of `struct.field` by this type information.
pub fn btf_offset(btf: &[u8], path: &str) -> Option<u32> {
    Btf::parse(btf)?.offset(path)
}
