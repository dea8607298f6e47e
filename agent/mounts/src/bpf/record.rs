//! Turns the ring buffer's records into this crate's types.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use mountwarden_ebpf_events::{self as wire, Actor, PATH_MAX, kind, syscall};

use crate::sys::Plain;
use crate::{Arguments, Call, Cause, PendingCall, Syscall};

/// One record.
#[derive(Debug)]
pub(crate) enum Record {
    Hook(wire::Mark),
    Call(Box<ReturnedCall>),
}

/// A call that returned, with all that the programs know of it.
#[derive(Debug)]
pub(crate) struct ReturnedCall {
    pub(crate) wire: wire::Call,
    pub(crate) path: PathBuf,
    pub(crate) arguments: Arguments,
}

impl Record {
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        if u32::split_from(bytes)?.0 & (kind::CALL | kind::OTHER_CALL) == 0 {
            return Some(Self::Hook(wire::Mark::split_from(bytes)?.0));
        }
        let (wire, strings) = wire::Call::split_from(bytes)?;
        let mut strings = strings.split(|&byte| byte == 0).map(OsStr::from_bytes);
        let path = strings.next().unwrap_or_default().into();
        // One that fills its room may have been cut, just before what marks a secret as one.
        let mut whole = || strings.next().filter(|it| it.len() < PATH_MAX - 1).unwrap_or_default();
        let [source, name, options] = [whole(), whole(), whole()].map(Into::into);
        let descriptor = wire.flight.details.descriptor.checked_sub(1);
        let descriptor = descriptor.and_then(|it| it.try_into().ok());
        let [set, cleared, propagation] = wire.attributes;
        let arguments = Arguments { source, name, options, descriptor, set, cleared, propagation };
        Some(Self::Call(Box::new(ReturnedCall { wire, path, arguments })))
    }
}

impl From<ReturnedCall> for Call {
    fn from(ReturnedCall { wire, path, arguments }: ReturnedCall) -> Self {
        Self {
            cause: cause(&wire.flight.actor),
            path,
            flags: wire.flight.flags,
            errno: wire.errno.cast_signed(),
            in_namespace: wire.flight.actor.inside != 0,
            time: Duration::from_nanos(wire.time),
            arguments,
            opened: (wire.flight.opens() && wire.errno == 0).then_some(wire.result.cast_signed()),
        }
    }
}

impl From<wire::Flight> for PendingCall {
    fn from(wire::Flight { actor, path, flags, .. }: wire::Flight) -> Self {
        Self { cause: cause(&actor), flags, in_namespace: actor.inside != 0, path_address: path }
    }
}

/// Tells one call from every other: its thread, and when it began.
pub(crate) type CallId = (u32, u64);

pub(crate) fn id(flight: &wire::Flight) -> CallId {
    (flight.actor.thread, flight.actor.began)
}

pub(crate) fn cause(actor: &Actor) -> Cause {
    let syscall = match actor.syscall {
        syscall::MOUNT => Some(Syscall::Mount),
        syscall::UMOUNT => Some(Syscall::Umount),
        syscall::MOVE_MOUNT => Some(Syscall::MoveMount),
        syscall::MOUNT_SETATTR => Some(Syscall::MountSetattr),
        syscall::FSCONFIG => Some(Syscall::Fsconfig),
        syscall::PIVOT_ROOT => Some(Syscall::PivotRoot),
        syscall::FSOPEN => Some(Syscall::Fsopen),
        syscall::FSPICK => Some(Syscall::Fspick),
        syscall::FSMOUNT => Some(Syscall::Fsmount),
        syscall::OPEN_TREE => Some(Syscall::OpenTree),
        _ => None,
    };
    Cause {
        pid: Some(actor.pid).filter(|&pid| pid != 0),
        comm: string(&actor.comm).into(),
        syscall,
        parent: Some(actor.parent).filter(|&pid| pid != 0),
        parent_comm: string(&actor.parent_comm).into(),
        thread: Some(actor.tid).filter(|&tid| tid != 0),
        mount_namespace: actor.mount_namespace,
        uid: actor.uid,
        cgroup: actor.cgroup,
        began: Duration::from_nanos(actor.began),
    }
}

/// The text of a field that the programs fill, up to its first zero.
pub(crate) fn string(field: &[u8]) -> &OsStr {
    OsStr::from_bytes(field.split(|&byte| byte == 0).next().unwrap_or_default())
}

/// Splits a `dev_t` as the kernel keeps it, which differs from userspace's.
pub(crate) fn device(number: u64) -> (u32, u32) {
    ((number >> 20) as u32, (number & 0xf_ffff) as u32)
}
