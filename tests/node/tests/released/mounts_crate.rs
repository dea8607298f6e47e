//! The public items of `mountwarden-mounts`, which others may depend on.
//!
//! This file is the list. If an item goes or changes its type, it does not compile.

use std::{
    ffi::OsString,
    fmt::{Debug, Display},
    io,
    os::fd::{AsFd, AsRawFd},
    path::PathBuf,
    time::Duration,
};

use mountwarden_mounts::{
    ActiveSource, Call, CallProbes, Cause, Change, Counters, EbpfError, Error, Mount, Options,
    PendingCall, Propagation, Resyncs, Source, Syscall, Table, Update, Watcher,
    mountinfo::{self, ParseError},
};

/// Each of these types has each of these traits.
macro_rules! implements {
    ($($($item:ty),+: [$($bounds:tt)+];)+) => {$(
        const _: () = {
            const fn has<T: $($bounds)+>() {}
            $(has::<$item>();)+
        };
    )+};
}

/// Each struct has these fields.
macro_rules! fields {
    ($($item:ident { $($field:ident: $kind:ty),+ $(,)? })+) => {$($(
        const _: fn($item) -> $kind = |item| item.$field;
    )+)+};
}

/// Each enum has these variants, and the fields that a pattern binds have these types.
macro_rules! variants {
    ($($item:ident { $($pattern:pat $(=> ($($field:ident: $kind:ty),+))?),+ $(,)? })+) => {$($(
        const _: fn($item) = |item| {
            use $item::*;
            if let $pattern = item {
                $($(let _: $kind = $field;)+)?
            }
        };
    )+)+};
}

implements! {
    ActiveSource, Call, Cause, Change, PendingCall, Update: [Clone + Debug + Eq + Send + Sync];
    Mount, Table: [Clone + Debug + Default + Eq + Send + Sync];
    CallProbes, Counters, Propagation, Resyncs, Source: [Copy + Debug + Default + Eq + Send + Sync];
    Syscall: [Copy + Debug + Display + Eq + Send + Sync];
    Options: [Clone + Debug + Default + Send + Sync];
    ActiveSource: [Display];
    Table: [FromIterator<Mount>];
    Watcher: [AsFd + AsRawFd + Debug + Send];
    Error, EbpfError, ParseError: [std::error::Error + Send + Sync];
    EbpfError, ParseError: [Clone + Eq];
}

fields! {
    Call { cause: Cause, path: PathBuf, flags: u64, errno: i32, in_namespace: bool, time: Duration }
    Cause {
        pid: Option<u32>, comm: OsString, syscall: Option<Syscall>, parent: Option<u32>, uid: u32,
        cgroup: u64, began: Duration,
    }
    Counters {
        mountinfo_reads: u64, mountinfo_reads_since_boot: u64, events: u64, dropped_events: u64,
        skipped_calls: u64, statmount_calls: u64, resyncs: Resyncs,
    }
    Mount {
        id: u64, parent_id: u64, device: (u32, u32), root: PathBuf, target: PathBuf,
        options: String, propagation: Propagation, fstype: OsString, source: OsString,
        super_options: OsString,
    }
    Options { source: Source, ring_bytes: u32, hooks: bool, fanotify: bool, calls: CallProbes }
    ParseError { line: usize, field: &'static str }
    PendingCall { cause: Cause, flags: u64, in_namespace: bool }
    Propagation { shared: Option<u64>, master: Option<u64>, unbindable: bool }
    Resyncs { overflow: u64, unexplained: u64, unnamed: u64, refresh: u64, requested: u64 }
    Update { change: Change, cause: Option<Cause> }
}

variants! {
    ActiveSource {
        Fanotify { why } => (why: EbpfError),
        Tracepoints { statmount, why } => (statmount: bool, why: EbpfError),
        Mountinfo { why } => (why: EbpfError),
    }
    Change {
        Added(mount) => (mount: Mount),
        Removed(mount) => (mount: Mount),
        Changed { old, new } => (old: Mount, new: Mount),
    }
    EbpfError {
        Denied(action) => (action: String),
        Btf(cause) => (cause: String),
        Tracefs(cause) => (cause: String),
        Refused { action, cause } => (action: String, cause: String),
    }
    Error {
        Ebpf(cause) => (cause: EbpfError),
        Parse(cause) => (cause: ParseError),
        Io { action, error } => (action: &'static str, error: io::Error),
    }
}

const _: ActiveSource = ActiveSource::Hooks;
const _: [CallProbes; 2] = [CallProbes::Tracepoints, CallProbes::Fentry];
const _: [EbpfError; 2] = [EbpfError::Disabled, EbpfError::NoStatmount];
const _: Error = Error::ForeignThread;
const _: [Source; 3] = [Source::Auto, Source::Ebpf, Source::Mountinfo];

type Updates = Result<Vec<Update>, Error>;

const _: fn(&[u8]) -> Result<Vec<Mount>, ParseError> = mountinfo::parse;
const _: fn(&ActiveSource) -> &'static str = ActiveSource::name;
const _: fn(&ActiveSource) -> bool = ActiveSource::is_ebpf;
const _: fn(&ActiveSource) -> Option<&EbpfError> = ActiveSource::why_not_ebpf;
const _: fn(&Change) -> &Mount = Change::mount;
const _: fn(&PendingCall) -> Option<PathBuf> = PendingCall::read_path;
const _: fn(&Resyncs) -> Option<(&'static str, u64)> = |resyncs| resyncs.by_reason().next();
const _: fn(&Resyncs) -> u64 = Resyncs::total;
const _: fn(&Table) -> (usize, Option<&Mount>) = |table| (table.iter().len(), table.iter().next());
const _: fn(&Table, u64) -> Option<&Mount> = Table::get;
const _: fn(&Table) -> usize = Table::len;
const _: fn(&Table) -> bool = Table::is_empty;
const _: fn(Options) -> Result<Watcher, Error> = Watcher::open;
const _: fn(&mut Watcher) -> Updates = Watcher::catch_up;
const _: fn(&mut Watcher) -> Updates = Watcher::resync;
const _: fn(&mut Watcher) -> Updates = Watcher::check_filesystems;
const _: fn(&Watcher) -> &Table = Watcher::table;
const _: fn(&Watcher) -> &ActiveSource = Watcher::source;
const _: fn(&Watcher) -> Counters = Watcher::counters;
const _: fn(&mut Watcher) -> Vec<Call> = Watcher::take_calls;
const _: fn(&Watcher) -> Vec<PendingCall> = Watcher::pending_calls;

// These three can be built from their fields, which `#[non_exhaustive]` would forbid.
const _: fn() -> Mount = || Mount { id: 1, ..Mount::default() };
const _: fn() -> Options = || Options { hooks: false, ..Options::default() };
const _: fn() -> Propagation = || Propagation { unbindable: true, ..Propagation::default() };

#[test]
fn the_default_options_and_the_names_of_system_calls_remain() {
    let Options { source, ring_bytes, hooks, fanotify, calls, .. } = Options::default();
    assert_eq!((source, calls), (Source::Auto, CallProbes::Tracepoints));
    assert_eq!((ring_bytes, hooks, fanotify), (1 << 20, true, true));
    for (call, name) in [
        (Syscall::Mount, "mount"),
        (Syscall::Umount, "umount"),
        (Syscall::MoveMount, "move_mount"),
        (Syscall::MountSetattr, "mount_setattr"),
        (Syscall::Fsconfig, "fsconfig"),
        (Syscall::PivotRoot, "pivot_root"),
    ] {
        assert_eq!(call.name(), name);
    }
}
