//! The pod and container that a cgroup stands for, under every runtime and cgroup driver.

use std::fs;

use mountwarden_core::PodUid;

/// What runtimes put before a container's id in the name of its cgroup.
const RUNTIMES: [&str; 6] = ["cri-containerd-", "crio-", "docker-", "libpod-", "nerdctl-", "kata_"];

/// The pod and container of a process. The default stands for a process of the host.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Owner {
    /// The pod's UID.
    pub pod: Option<PodUid>,
    /// The runtime's id for its container, which need not be a pod's.
    pub container: Option<String>,
}

impl Owner {
    /// Reads a cgroup's path, or any end of it. Of nested pods, the outermost counts.
    pub fn of_cgroup(path: &str) -> Self {
        // containerd's cgroupfs driver under kubelet's systemd one writes `slice:runtime:id`.
        let names: Vec<_> = path.split(['/', ':']).collect();
        let pod = names.iter().enumerate().find_map(|(at, name)| {
            let among_pods = names[..=at].iter().any(|name| name.contains("kubepods"));
            Some((at, pod_uid(name, among_pods)?))
        });
        let inside = &names[pod.as_ref().map_or(0, |(at, _)| at + 1)..];
        let container = inside.iter().find_map(|name| container_id(name)).map(Into::into);
        Self { pod: pod.map(|(_, uid)| uid), container }
    }

    /// Parses `/proc/<pid>/cgroup`, and uses the hierarchy that names the most.
    pub fn of_listing(listing: &str) -> Self {
        let paths = listing.lines().filter_map(|line| line.splitn(3, ':').nth(2));
        let telling = |owner: &Self| (owner.pod.is_some(), owner.container.is_some());
        paths.map(Self::of_cgroup).max_by_key(telling).unwrap_or_default()
    }

    /// The owner of a process, or `None` if the process has exited.
    pub fn of_pid(pid: u32) -> Option<Self> {
        let listing = fs::read(format!("/proc/{pid}/cgroup")).ok()?;
        Some(Self::of_listing(&String::from_utf8_lossy(&listing)))
    }
}

/// Parses `pod<uid>`, or systemd's `<parents>-pod<u_i_d>.slice`. A cgroup namespace can hide the
/// parents, and then only a UID's usual shape tells a pod from `podman`.
fn pod_uid(name: &str, among_pods: bool) -> Option<PodUid> {
    let uid = match name.strip_suffix(".slice") {
        Some(slice) => slice.rsplit('-').next()?.strip_prefix("pod")?.replace('_', "-"),
        None => name.strip_prefix("pod")?.into(),
    };
    let usual = uid.len() >= 32 && uid.bytes().all(|b| b.is_ascii_hexdigit() || b == b'-');
    PodUid::new(&uid).ok().filter(|_| usual || among_pods)
}

fn container_id(name: &str) -> Option<&str> {
    let name = name.strip_suffix(".scope").unwrap_or(name);
    let id = RUNTIMES.iter().find_map(|runtime| name.strip_prefix(runtime)).unwrap_or(name);
    (id.len() == 64 && id.bytes().all(|b| b.is_ascii_hexdigit())).then_some(id)
}

#[cfg(test)]
mod tests {
    use super::*;

    const UID: &str = "0a1b2c3d-0000-4000-8000-000000000001";

    #[test]
    fn each_cgroup_driver_and_runtime_gives_the_same_pod_and_container() {
        let (id, slice) = ("ab".repeat(32), UID.replace('-', "_"));
        let pod = format!("kubepods-burstable-pod{slice}.slice");
        for path in [
            format!("/kubepods/burstable/pod{UID}/{id}"),
            format!("/kubepods.slice/kubepods-burstable.slice/{pod}/cri-containerd-{id}.scope"),
            format!("/kubepods.slice/{pod}/crio-{id}.scope/container"),
            format!("/system.slice/containerd.service/{pod}:cri-containerd:{id}"),
            format!("/../../pod{UID}/{id}"),
        ] {
            let expected = Owner { pod: PodUid::new(UID).ok(), container: Some(id.clone()) };
            assert_eq!(Owner::of_cgroup(&path), expected, "{path}");
        }
    }

    #[test]
    fn the_hosts_own_cgroups_are_nobodys() {
        for path in
            ["/", "/system.slice/podman.service", "/user.slice/user-0.slice/session-1.scope"]
        {
            assert_eq!(Owner::of_cgroup(path), Owner::default(), "{path}");
        }
    }
}
