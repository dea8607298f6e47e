//! What a mount call asks for. The new mount API spreads that over several calls, which descriptors
//! join.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use mountwarden_core::mask;
use mountwarden_mounts::{Call, Cause, Syscall};
use mountwarden_trace::{Event, Kind, name};
use nix::mount::MsFlags;

use super::flags::{self, FSCONFIG_CMD_RECONFIGURE, OPEN_TREE_CLONE};

/// How many descriptors are remembered, and for how long after their last call. Their closing is
/// not seen.
const DESCRIPTORS: usize = 256;
const UNUSED: Duration = Duration::from_secs(10);
/// How many options, and how many calls, one request lists.
const LISTED: usize = 64;

/// What a call asks for, with what the calls before it have asked. Its secrets are masked.
#[derive(Clone, Default)]
pub(super) struct Request {
    /// The mount point, as far as the calls tell.
    pub(super) target: PathBuf,
    /// Whether the call only prepares a change.
    pub(super) only_prepares: bool,
    /// Its descriptor is a filesystem context, which only `fsconfig` and `fsmount` take.
    is_context: bool,
    /// The request is for a mount that is attached nowhere.
    is_detached: bool,
    /// The source is a path: that of a bind or a move.
    is_of_a_path: bool,
    source: OsString,
    fstype: String,
    options: Vec<String>,
    flags: Vec<String>,
    prepared_by: Vec<String>,
    duration: Duration,
}

/// A process, by its number and its cgroup, and one of its descriptors.
type Descriptor = (Option<u32>, u64, i32);

/// The requests that are being prepared, each with the time of its last call.
#[derive(Default)]
pub(super) struct Requests(BTreeMap<Descriptor, (Duration, Request)>);

impl Requests {
    /// Returns the request that a call makes or continues.
    pub(super) fn follow(&mut self, call: &Call, syscall: Syscall) -> Request {
        let key = |number| (call.cause.pid, call.cause.cgroup, number);
        // With a path, the descriptor is only the directory that this starts from.
        let path = if syscall == Syscall::MoveMount {
            call.arguments.source.as_ref()
        } else {
            &*call.path
        };
        let own = call.arguments.descriptor.filter(|_| path == Path::new("")).map(key);
        let earlier = own.and_then(|it| self.0.get(&it));
        // The number may have been closed, and given to another file.
        let takes_context = matches!(syscall, Syscall::Fsconfig | Syscall::Fsmount);
        let earlier = earlier.filter(|(time, request)| {
            call.cause.began < *time + UNUSED && request.is_context == takes_context
        });
        let mut request = earlier.map(|(_, request)| request.clone()).unwrap_or_default();
        request.add(call, syscall);
        match (call.opened.map(key).or(own), call.errno) {
            (Some(descriptor), 0) if request.only_prepares => {
                self.keep(descriptor, call.time, request.clone().after(syscall));
            }
            (Some(descriptor), 0) if syscall != Syscall::MountSetattr => {
                drop(self.0.remove(&descriptor))
            }
            _ => {}
        }
        request
    }

    fn keep(&mut self, descriptor: Descriptor, time: Duration, request: Request) {
        self.0.insert(descriptor, (time, request));
        if self.0.len() > DESCRIPTORS {
            let oldest = self.0.iter().min_by_key(|(_, (time, _))| *time).map(|(key, _)| *key);
            oldest.and_then(|oldest| self.0.remove(&oldest));
        }
    }
}

impl Request {
    fn add(&mut self, call: &Call, syscall: Syscall) {
        let arguments = &call.arguments;
        // `move_mount`'s descriptor belongs to its source.
        let starts_at_cwd = arguments.descriptor.is_none() || syscall == Syscall::MoveMount;
        let path =
            if starts_at_cwd { absolute(&call.cause, &call.path) } else { call.path.clone() };
        let (name, options) =
            (arguments.name.to_string_lossy(), arguments.options.to_string_lossy());
        if path != Path::new("") {
            self.target = path;
        }
        match syscall {
            Syscall::Mount => {
                let of_path = MsFlags::MS_BIND | MsFlags::MS_MOVE;
                self.is_of_a_path = call.flags & of_path.bits() != 0
                    && flags::kind(syscall, call.flags) != Kind::Remount;
                self.set_source(call, &arguments.source);
                self.fstype = name.into();
                self.options.extend((!options.is_empty()).then(|| mask::options(&options)));
            }
            Syscall::Fsopen => (self.fstype, self.is_detached) = (name.into(), true),
            Syscall::Fsconfig if name == "source" => self.source = mask::source(&arguments.options),
            Syscall::Fsconfig if name.is_empty() || self.options.len() >= LISTED => {}
            Syscall::Fsconfig if options.is_empty() => self.options.push(mask::option(&name)),
            Syscall::Fsconfig => self.options.push(mask::option(&format!("{name}={options}"))),
            Syscall::OpenTree if call.flags & OPEN_TREE_CLONE != 0 => {
                (self.is_of_a_path, self.is_detached) = (true, true);
                self.target.clear();
                self.set_source(call, call.path.as_os_str());
            }
            Syscall::MoveMount if !arguments.source.is_empty() => {
                self.is_of_a_path = true;
                self.set_source(call, &arguments.source);
            }
            _ => {}
        }
        self.is_context = matches!(syscall, Syscall::Fsopen | Syscall::Fspick | Syscall::Fsconfig);
        self.only_prepares = match syscall {
            Syscall::Fsconfig => call.flags != FSCONFIG_CMD_RECONFIGURE,
            Syscall::MountSetattr => self.is_detached,
            _ => call.opened.is_some(),
        };
        for flag in
            flags::names(syscall, call.flags).into_iter().chain(flags::attributes(arguments))
        {
            if !self.flags.contains(&flag) {
                self.flags.push(flag);
            }
        }
        self.duration += call.time.saturating_sub(call.cause.began);
    }

    fn set_source(&mut self, call: &Call, source: &OsStr) {
        // Masking comes first, since a path loses the `//` that marks an address.
        self.source = mask::source(source);
        if self.is_of_a_path && call.arguments.descriptor.is_none() {
            self.source = absolute(&call.cause, Path::new(&self.source)).into();
        }
    }

    /// The request as a later call finds it. That has only the flags that say what is mounted.
    fn after(mut self, syscall: Syscall) -> Self {
        let lasts = |flag: &str| {
            flag.contains("MOUNT_ATTR_")
                || flag.starts_with("MS_")
                || flag == "OPEN_TREE_CLONE"
                || flag == "AT_RECURSIVE"
        };
        self.flags.retain(|flag| lasts(flag));
        self.prepared_by.push(syscall.name().into());
        self.prepared_by.dedup();
        self.prepared_by.truncate(LISTED);
        self
    }

    /// Adds the request to its event. What the event has from the mount table stays, except that
    /// the source of a bind is its directory, if the call has a lasting name for that.
    pub(super) fn describe(self, event: &mut Event) {
        let path = Path::new(&self.source);
        let is_directory = self.is_of_a_path && path.is_absolute() && !path.starts_with("/proc");
        if is_directory || event.source.is_none() && !self.source.is_empty() {
            let (source, source_hex) = name(&self.source);
            (event.source, event.source_hex) = (Some(source), source_hex);
        }
        if event.fstype.is_none() && !self.fstype.is_empty() {
            event.fstype = Some(self.fstype);
        }
        event.options = (!self.options.is_empty()).then(|| self.options.join(","));
        (event.flags, event.prepared_by) = (self.flags, self.prepared_by);
        event.duration_micros = self.duration.as_micros().try_into().ok();
    }
}

/// Joins a relative path to the caller's working directory, unless the caller has exited.
pub(super) fn absolute(cause: &Cause, path: &Path) -> PathBuf {
    let cwd = || fs::read_link(format!("/proc/{}/cwd", cause.pid?)).ok();
    let base = (path.is_relative() && path != Path::new("")).then(cwd).flatten();
    base.unwrap_or_default().join(path).components().collect()
}
