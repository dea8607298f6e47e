//! Finds the calls whose return a kretprobe has missed.
//!
//! The kernel keeps room for only a few calls of each probed function at a time, about two for each
//! CPU. A call beyond those is seen to begin, and would stay in flight for ever.

use std::fs;
use std::io::ErrorKind;
use std::time::{Duration, Instant};

use aya::maps::{HashMap, MapData};
use mountwarden_ebpf_events::{Flight, syscall};
use nix::libc;
use nix::time::{ClockId, clock_gettime};

use crate::sys::Pod;

/// How old a call is before its thread is looked at, and how often that is done.
const PERIOD: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct LostReturns {
    last_cleared: Option<Instant>,
}

impl LostReturns {
    /// Forgets those calls, and returns whether there were any.
    pub(super) fn clear(&mut self, flights: &mut HashMap<MapData, u32, Pod<Flight>>) -> bool {
        if self.last_cleared.is_some_and(|last| last.elapsed() < PERIOD) {
            return false;
        }
        self.last_cleared = Some(Instant::now());
        let lost = Vec::from_iter(flights.iter().flatten().filter(|(_, it)| has_returned(&it.0)));
        lost.iter().filter(|(thread, _)| flights.remove(thread).is_ok()).count() > 0
    }
}

/// Whether the call's thread has exited, or waits in another call.
pub(super) fn has_returned(Flight { actor, .. }: &Flight) -> bool {
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from).unwrap_or_default();
    if actor.tid == 0 || now < Duration::from_nanos(actor.began) + PERIOD {
        return false;
    }
    match fs::read_to_string(format!("/proc/{}/syscall", actor.tid)) {
        Ok(state) => {
            let waits_in = state.split(' ').next().and_then(|number| number.parse().ok());
            waits_in.is_some_and(|it: libc::c_long| it != number(actor.syscall))
        }
        Err(error) => error.kind() == ErrorKind::NotFound,
    }
}

fn number(call: u32) -> libc::c_long {
    match call {
        syscall::MOUNT => libc::SYS_mount,
        syscall::UMOUNT => libc::SYS_umount2,
        syscall::MOVE_MOUNT => libc::SYS_move_mount,
        syscall::MOUNT_SETATTR => libc::SYS_mount_setattr,
        syscall::FSCONFIG => libc::SYS_fsconfig,
        syscall::PIVOT_ROOT => libc::SYS_pivot_root,
        syscall::FSOPEN => libc::SYS_fsopen,
        syscall::FSPICK => libc::SYS_fspick,
        syscall::FSMOUNT => libc::SYS_fsmount,
        _ => libc::SYS_open_tree,
    }
}
