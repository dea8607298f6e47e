//! Finds the pod, container and user of a mount call's process. The process is often gone before
//! its event is read, so this also uses what the kernel recorded of it.

use std::{
    collections::BTreeMap,
    fs,
    time::{Duration, Instant},
};

use mountwarden_disk::Cgroups;
use mountwarden_host::Owner;
use mountwarden_mounts::Cause;
use mountwarden_trace::{self as trace, name};

pub(crate) struct Callers {
    cgroups: Cgroups,
    /// The unified hierarchy's paths, by id. One that was looked for in vain is empty.
    paths: BTreeMap<u64, String>,
    users: BTreeMap<u32, String>,
    /// The owner that `/proc` has given for each caller since that moment.
    recent: (Instant, BTreeMap<Caller, Owner>),
}

/// A process, its parent and its cgroup.
type Caller = (Option<u32>, Option<u32>, u64);

/// How long what `/proc` said of a caller is reused for its further calls.
const FRESH: Duration = Duration::from_millis(500);

impl Callers {
    pub(crate) fn new(cgroups: Cgroups) -> Self {
        // In a pod, the first process's root is the host's.
        let mut files = ["/proc/1/root/etc/passwd", "/etc/passwd"].into_iter();
        let passwd = files.find_map(|file| fs::read_to_string(file).ok()).unwrap_or_default();
        let user = |line: &str| {
            let mut fields = line.split(':');
            let name = fields.next()?.to_owned();
            Some((fields.nth(1)?.parse().ok()?, name))
        };
        let users = passwd.lines().rev().filter_map(user).chain([(0, "root".into())]).collect();
        Self { cgroups, paths: BTreeMap::new(), users, recent: (Instant::now(), BTreeMap::new()) }
    }

    /// Finds the pod and container by the cgroup at the time of the call, or else by `/proc`.
    pub(crate) fn owner(&mut self, cause: &Cause) -> Owner {
        let caller = (cause.pid, cause.parent, cause.cgroup);
        if self.recent.0.elapsed() > FRESH {
            self.recent = (Instant::now(), BTreeMap::new());
        } else if let Some(known) = self.recent.1.get(&caller) {
            return known.clone();
        }
        let by_pid = cause.pid.into_iter().chain(cause.parent).filter_map(Owner::of_pid);
        let mut owners = self.cgroup(cause).map(Owner::of_cgroup).into_iter().chain(by_pid);
        let owner = owners.find(|owner| *owner != Owner::default()).unwrap_or_default();
        self.recent.1.entry(caller).or_insert(owner).clone()
    }

    /// Returns `None` for the root cgroup, which has all processes on a host with only cgroup v1.
    fn cgroup(&mut self, cause: &Cause) -> Option<&str> {
        if cause.cgroup > 1 && !self.paths.contains_key(&cause.cgroup) {
            self.paths = self.cgroups.unified();
            self.paths.entry(cause.cgroup).or_default();
        }
        self.paths.get(&cause.cgroup).map(String::as_str).filter(|path| path.len() > 1)
    }

    pub(crate) fn describe(&mut self, cause: &Cause) -> trace::Process {
        let (Owner { pod, container }, (comm, comm_hex)) = (self.owner(cause), name(&cause.comm));
        trace::Process {
            pid: cause.pid,
            comm,
            comm_hex,
            uid: Some(cause.uid),
            user: self.users.get(&cause.uid).cloned(),
            parent_pid: cause.parent,
            parent_comm: Some(name(&cause.parent_comm).0).filter(|it| !it.is_empty()),
            tid: cause.thread,
            mount_namespace: Some(cause.mount_namespace),
            cgroup: self.cgroup(cause).map(Into::into),
            container,
            pod: pod.map(|uid| trace::Pod { uid: uid.to_string(), ..trace::Pod::default() }),
            ..trace::Process::default()
        }
    }
}
