//! Turns the ring buffer's records into this crate's types.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use mountwarden_ebpf_events::{self as wire, Actor, kind, syscall};

use crate::sys::Plain;
use crate::{Call, Cause, PendingCall, Syscall};

/// One record.
#[derive(Debug)]
pub(crate) enum Record {
    Hook(wire::Mark),
    Call(ReturnedCall),
}

/// A call that returned, with all that the programs know of it.
#[derive(Debug)]
pub(crate) struct ReturnedCall {
    pub(crate) wire: wire::Call,
    pub(crate) path: PathBuf,
}

impl Record {
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        if u32::split_from(bytes)?.0 != kind::CALL {
            return Some(Self::Hook(wire::Mark::split_from(bytes)?.0));
        }
        let (wire, path) = wire::Call::split_from(bytes)?;
        Some(Self::Call(ReturnedCall { wire, path: OsStr::from_bytes(path).into() }))
    }
}

impl From<ReturnedCall> for Call {
    fn from(ReturnedCall { wire, path }: ReturnedCall) -> Self {
        Self {
            cause: cause(&wire.flight.actor),
            path,
            flags: wire.flight.flags,
            errno: wire.errno.cast_signed(),
            in_namespace: wire.flight.actor.inside != 0,
            time: Duration::from_nanos(wire.time),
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
    let comm = actor.comm.split(|&byte| byte == 0).next().unwrap_or_default();
    let syscall = match actor.syscall {
        syscall::MOUNT => Some(Syscall::Mount),
        syscall::UMOUNT => Some(Syscall::Umount),
        syscall::MOVE_MOUNT => Some(Syscall::MoveMount),
        syscall::MOUNT_SETATTR => Some(Syscall::MountSetattr),
        syscall::FSCONFIG => Some(Syscall::Fsconfig),
        syscall::PIVOT_ROOT => Some(Syscall::PivotRoot),
        _ => None,
    };
    Cause {
        pid: Some(actor.pid).filter(|&pid| pid != 0),
        comm: OsStr::from_bytes(comm).into(),
        syscall,
        parent: Some(actor.parent).filter(|&pid| pid != 0),
        uid: actor.uid,
        cgroup: actor.cgroup,
        began: Duration::from_nanos(actor.began),
    }
}
