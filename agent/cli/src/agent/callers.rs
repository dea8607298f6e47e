//! Whose a mount call's process is. It is often gone before its event is read, so this goes by what
//! the kernel said of it too.

use std::{collections::BTreeMap, fs};

use mountwarden_disk::Cgroups;
use mountwarden_host::{Owner, Process};
use mountwarden_mounts::Cause;
use mountwarden_trace::{self as trace, name};

pub(crate) struct Callers {
    cgroups: Cgroups,
    /// The unified hierarchy's paths, by id. One that was looked for in vain is empty.
    paths: BTreeMap<u64, String>,
    users: BTreeMap<u32, String>,
}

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
        Self { cgroups, paths: BTreeMap::new(), users }
    }

    /// Its pod and container: by its cgroup at the time, else by its own or its parent's now.
    pub(crate) fn owner(&mut self, cause: &Cause) -> Owner {
        let by_pid = [cause.pid, cause.parent].into_iter().flatten().filter_map(Owner::of_pid);
        let mut owners = self.cgroup(cause).map(Owner::of_cgroup).into_iter().chain(by_pid);
        owners.find(|owner| *owner != Owner::default()).unwrap_or_default()
    }

    /// `None` at the top, which is where all processes are on a host that uses version 1 alone.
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
            parent_comm: cause.parent.and_then(Process::of).map(|parent| parent.comm),
            cgroup: self.cgroup(cause).map(Into::into),
            container,
            pod: pod.map(|uid| trace::Pod { uid: uid.to_string(), ..trace::Pod::default() }),
            ..trace::Process::default()
        }
    }
}
