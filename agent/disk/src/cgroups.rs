//! Checks that a pod has no processes: its cgroup must be absent or empty in the host's view.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use mountwarden_core::PodUid;
use mountwarden_pacing::{Pace, Throttle};
use rustix::{fs::statfs, io::Errno};
use sha2::{Digest, Sha256};

const DEFAULT_ROOT: &str = "/sys/fs/cgroup";
/// The inode number that the kernel reserves for the first PID namespace.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

/// Why a pod can't be said to have no processes.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CgroupError {
    /// The pod has processes in this cgroup.
    #[error("processes of the pod still run, in the cgroup {0:?}")]
    Occupied(PathBuf),
    /// The cgroups can't show whether the pod has processes.
    #[error("can't tell from {path:?} whether processes of the pod still run: {reason}")]
    CannotLook {
        /// Where the agent looked.
        path: PathBuf,
        /// Why that shows nothing, and what to do.
        reason: String,
    },
}

/// The host's cgroups: version 1, version 2 or both.
#[derive(Clone, Debug)]
pub struct Cgroups {
    root: Option<PathBuf>,
    /// The name of the cgroup that holds the pods of `mountwarden exec`, for a manager.
    exec_parent: Option<String>,
    /// The last walk, which concurrent checks share.
    last_walk: Arc<Mutex<Option<Arc<Walk>>>>,
    /// The rest that follows that walk. This lock is not held during a walk.
    walks: Arc<Mutex<Throttle>>,
}

/// The rest after a walk lasts a hundred times as long as the walk did, but at most 250 ms.
const WALKS: Pace = Pace::new(100, Duration::ZERO, Duration::from_millis(250));

/// How long a report trusts the last walk to know where kubelet makes pods' cgroups.
const LAYOUT_LASTS: Duration = Duration::from_secs(300);

/// The pods' cgroups at one moment.
#[derive(Debug)]
struct Walk {
    began: Instant,
    /// The pods' cgroups, by the UID in their names with each `-` as `_`.
    pods: BTreeMap<String, Vec<PathBuf>>,
    /// The cgroup of each QoS class. A kubelet that makes these gives each pod a cgroup too.
    classes: Vec<PathBuf>,
}

impl Walk {
    fn new(began: Instant, found: Vec<PathBuf>) -> Self {
        let mut walk = Self { began, pods: BTreeMap::new(), classes: Vec::new() };
        for dir in &found {
            let name = name(dir).unwrap_or_default();
            for uid in uids_in(name) {
                walk.pods.entry(uid).or_default().push(dir.clone());
            }
            if let Some(above) = dir.parent().filter(|_| is_best_effort(name)) {
                let burstable = above.join(name.replace("besteffort", "burstable"));
                walk.classes.extend([above.into(), burstable, dir.clone()]);
            }
        }
        walk
    }

    fn of(&self, pod: &PodUid) -> &[PathBuf] {
        self.pods.get(&pod.as_str().replace('-', "_")).map_or(&[], Vec::as_slice)
    }

    /// Where kubelet has made a pod's cgroups, even since this walk.
    fn expected(&self, pod: &PodUid) -> impl Iterator<Item = PathBuf> {
        let entry = move |class: &PathBuf| match name(class)
            .and_then(|it| it.strip_suffix(".slice"))
        {
            Some(stem) => class.join(format!("{stem}-pod{}.slice", pod.as_str().replace('-', "_"))),
            None => class.join(format!("pod{pod}")),
        };
        self.classes.iter().map(entry).filter(|dir| dir.exists())
    }
}

/// Whether a cgroup and those below it have processes.
#[derive(Clone, Copy, PartialEq)]
enum Count {
    Occupied,
    Empty,
    /// The cgroup lists no process, but would leave out those of other PID namespaces.
    NoneVisible,
}

impl Cgroups {
    /// Takes a directory that is trusted to hold every pod's cgroup. Without one it uses
    /// `/sys/fs/cgroup`, if that is the top of the host's cgroups and not a container's part.
    pub fn new(root: Option<PathBuf>) -> Self {
        let walks = Arc::new(Mutex::new(Throttle::new(WALKS)));
        Self { root, exec_parent: None, last_walk: Arc::default(), walks }
    }

    /// Also looks for the processes that `mountwarden exec` starts for the pods of this root.
    #[must_use]
    pub fn with_exec(self, root_dir: &Path) -> Self {
        let digest = Sha256::digest(root_dir.as_os_str().as_encoded_bytes());
        Self {
            exec_parent: Some(format!("kubepods-mountwarden-{}", hex::encode(&digest[..4]))),
            ..self
        }
    }

    /// Where `mountwarden exec` puts a pod's processes, in a hierarchy that can freeze them.
    pub fn exec_cgroup(&self, pod: &PodUid) -> Option<PathBuf> {
        Some(self.exec_parent()?.join(format!("pod{pod}")))
    }

    /// Removes what `mountwarden exec` has left for a pod. The kernel keeps each that is in use.
    pub fn remove_exec_cgroups(&self, pod: &PodUid) {
        let Some(cgroup) = self.exec_cgroup(pod).filter(|it| it.exists()) else { return };
        let containers = subdirectories(&cgroup).unwrap_or_default();
        for dir in containers.iter().map(PathBuf::as_path).chain(cgroup.ancestors().take(2)) {
            _ = fs::remove_dir(dir);
        }
    }

    fn exec_parent(&self) -> Option<PathBuf> {
        let name = self.exec_parent.as_ref()?;
        let roots = self.root.as_deref().into_iter().chain([Path::new(DEFAULT_ROOT)]);
        let mut tops =
            roots.flat_map(|root| [root.into(), root.join("unified"), root.join("freezer")]);
        Some(tops.find(|top: &PathBuf| is_top(top).is_some())?.join(name))
    }

    /// Succeeds only if no process lives in a cgroup of this pod.
    pub fn check_empty(&self, pod: &PodUid) -> Result<(), CgroupError> {
        self.check_empty_since(pod, Instant::now())
    }

    /// As [`Self::check_empty`], but it may use any walk that began after `asked`.
    pub fn check_empty_since(&self, pod: &PodUid, asked: Instant) -> Result<(), CgroupError> {
        all_empty(self.walk(Some(asked))?.of(pod).iter().cloned())
    }

    /// Returns when the rest after the last walk ends, or `None` if it is over. A walk costs in
    /// proportion to the node, so checks that are in no hurry wait for this moment, and share the
    /// first walk after it.
    pub fn rest_ends(&self) -> Option<Instant> {
        let now = Instant::now().into();
        let ends = self.walks.lock().unwrap_or_else(PoisonError::into_inner).ready_at(now);
        (ends > now).then(|| ends.into())
    }

    /// Whether a pod has a cgroup, even an empty one, by a look that began after `asked`.
    pub fn exists(&self, pod: &PodUid, asked: Instant) -> Result<bool, CgroupError> {
        Ok(!self.walk(Some(asked))?.of(pod).is_empty())
    }

    /// The file that freezes all of a pod's processes: version 1's if there is one.
    pub fn freezer(&self, pod: &PodUid) -> Option<PathBuf> {
        let walk = self.walk(Some(Instant::now())).ok()?;
        let file = |name| {
            let top = walk.of(pod).iter().filter(|dir| dir.join(name).exists()).min()?;
            Some(top.join(name))
        };
        file("freezer.state").or_else(|| file("cgroup.freeze"))
    }

    /// Moves a child of the agent's to the top of these hierarchies, so that it neither ends with
    /// the agent's pod nor keeps that from being removed.
    pub fn move_to_top(pid: u32, hierarchies: &[PathBuf]) {
        for top in hierarchies {
            if let Err(error) = fs::write(top.join("cgroup.procs"), pid.to_string()) {
                tracing::debug!("process {pid} stays in the agent's cgroup: {top:?}: {error}");
            }
        }
    }

    /// Whether a pod has a process, if the cgroups show that. It looks only where kubelet puts
    /// pods, so use it for reports and never before a teardown.
    pub fn has_processes(&self, pod: &PodUid) -> Option<bool> {
        let now = Instant::now();
        let mut walk = self.walk(now.checked_sub(LAYOUT_LASTS)).ok()?;
        let look = |walk: &Walk| all_empty(walk.of(pod).iter().cloned().chain(walk.expected(pod)));
        let mut seen = look(&walk);
        if walk.classes.is_empty() && !matches!(seen, Err(CgroupError::Occupied(_))) {
            walk = self.walk(Some(now)).ok()?;
            seen = look(&walk);
        }
        match seen {
            Ok(()) => (!walk.classes.is_empty() || !walk.of(pod).is_empty()).then_some(false),
            Err(error) => matches!(error, CgroupError::Occupied(_)).then_some(true),
        }
    }

    /// The path, from the top, of each cgroup of the unified hierarchy, by its inode number.
    pub fn unified(&self) -> BTreeMap<u64, String> {
        let tops = self.hierarchies().unwrap_or_else(|_| Vec::from_iter(self.root.clone()));
        let Some(top) = tops.into_iter().find(|top| top.join("cgroup.controllers").exists()) else {
            return BTreeMap::new();
        };
        let entry = |dir: PathBuf| {
            let path = Path::new("/").join(dir.strip_prefix(&top).ok()?);
            Some((fs::metadata(&dir).ok()?.ino(), path.to_string_lossy().into()))
        };
        search(vec![top.clone()], |_| true).into_iter().flatten().filter_map(entry).collect()
    }

    /// The top of each hierarchy.
    pub fn hierarchies(&self) -> Result<Vec<PathBuf>, CgroupError> {
        host_hierarchies(self.root.as_deref().unwrap_or(DEFAULT_ROOT.as_ref()))
    }

    /// A walk that began no earlier than `asked`.
    fn walk(&self, asked: Option<Instant>) -> Result<Arc<Walk>, CgroupError> {
        let mut last = self.last_walk.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(walk) = last.as_ref().filter(|walk| Some(walk.began) > asked) {
            return Ok(walk.clone());
        }
        let began = Instant::now();
        let mut tops = match &self.root {
            Some(root) => fs::read_dir(root).map(|_| vec![root.clone()]).map_err(failed(root))?,
            None => self.hierarchies()?,
        };
        tops.extend(self.exec_parent().filter(|it| !tops.iter().any(|top| it.starts_with(top))));
        let found = search(tops, |name| name.contains("pod") || is_best_effort(name))?;
        let mut walks = self.walks.lock().unwrap_or_else(PoisonError::into_inner);
        walks.charge(Instant::now().into(), began.elapsed());
        Ok(last.insert(Arc::new(Walk::new(began, found))).clone())
    }
}

fn name(dir: &Path) -> Option<&str> {
    dir.file_name()?.to_str()
}

/// Succeeds only if none of one pod's cgroups has a process.
fn all_empty(cgroups: impl Iterator<Item = PathBuf>) -> Result<(), CgroupError> {
    let (mut proven, mut doubtful) = (false, None);
    for cgroup in cgroups {
        match count(&cgroup)? {
            Count::Occupied => return Err(CgroupError::Occupied(cgroup)),
            Count::Empty => proven = true,
            Count::NoneVisible => doubtful = Some(cgroup),
        }
    }
    match doubtful {
        Some(path) if !proven => Err(CgroupError::CannotLook {
            path,
            reason: "this cgroup hides those of other PID namespaces; run the agent in the host's \
                     (hostPID), or let it see the pids controller"
                .into(),
        }),
        _ => Ok(()),
    }
}

fn is_best_effort(name: &str) -> bool {
    name == "besteffort" || name.ends_with("-besteffort.slice")
}

/// The hierarchies at or in `root`, if each is shown from its very top.
fn host_hierarchies(root: &Path) -> Result<Vec<PathBuf>, CgroupError> {
    let mut hierarchies = vec![root.to_owned()];
    if is_top(root).is_none() {
        hierarchies = subdirectories(root)?;
        hierarchies.retain(|dir| is_top(dir).is_some());
    }
    if hierarchies.is_empty() || hierarchies.iter().any(|dir| is_top(dir) != Some(true)) {
        let reason = "it is not the top of the host's cgroups; mount the host's /sys/fs/cgroup \
                      there, or pass --cgroup-root with a directory that holds all pods' cgroups";
        return Err(CgroupError::CannotLook { path: root.into(), reason: reason.into() });
    }
    Ok(hierarchies)
}

/// Whether a cgroup is its hierarchy's real root, which a namespace or a bind can't imitate. `None`
/// for a directory that is no cgroup.
fn is_top(dir: &Path) -> Option<bool> {
    let kind = statfs(dir).ok()?.f_type;
    if kind == libc::CGROUP2_SUPER_MAGIC as rustix::fs::FsWord {
        Some(dir.join("cgroup.events").try_exists().is_ok_and(|exists| !exists))
    } else if kind == libc::CGROUP_SUPER_MAGIC as rustix::fs::FsWord {
        Some(dir.join("release_agent").exists())
    } else {
        None
    }
}

/// The UIDs that a name may hold, with each `-` as `_`. It is `pod<uid>`, or systemd's
/// `<parents>-pod<u_i_d>.slice`, to which a runtime may have appended its own.
fn uids_in(name: &str) -> BTreeSet<String> {
    let whole = name.strip_prefix("pod").map(|uid| uid.replace('-', "_"));
    let slices = name.split('-').filter_map(|part| part.strip_prefix("pod"));
    let sliced =
        slices.flat_map(|rest| rest.match_indices(".slice").map(|(end, _)| rest[..end].into()));
    whole.into_iter().chain(sliced).collect()
}

/// The directories below `tops` whose names are `wanted`.
fn search(tops: Vec<PathBuf>, wanted: impl Fn(&str) -> bool) -> Result<Vec<PathBuf>, CgroupError> {
    let (mut unvisited, mut found) = (tops, Vec::new());
    while let Some(dir) = unvisited.pop() {
        if name(&dir).is_some_and(&wanted) {
            found.push(dir.clone());
        }
        // Most cgroups have dozens of files and no children, which their link count shows.
        if !fs::metadata(&dir).is_ok_and(|dir| dir.nlink() == 2) {
            unvisited.extend(subdirectories(&dir)?);
        }
    }
    Ok(found)
}

fn subdirectories(dir: &Path) -> Result<Vec<PathBuf>, CgroupError> {
    let list = || -> io::Result<_> {
        let mut found = Vec::new();
        for entry in fs::read_dir(dir)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                found.push(entry.path());
            }
        }
        Ok(found)
    };
    Ok(unless_gone(list(), dir)?.unwrap_or_default())
}

fn count(cgroup: &Path) -> Result<Count, CgroupError> {
    let read = |path: PathBuf| unless_gone(fs::read_to_string(&path), &path);
    let empty_if = |empty| if empty { Count::Empty } else { Count::Occupied };
    if let Some(events) = read(cgroup.join("cgroup.events"))? {
        return Ok(empty_if(events.lines().any(|line| line == "populated 0")));
    }
    for dir in search(vec![cgroup.into()], |_| true)? {
        if read(dir.join("cgroup.procs"))?.is_some_and(|pids| !pids.trim().is_empty()) {
            return Ok(Count::Occupied);
        }
    }
    let namespace = fs::metadata("/proc/self/ns/pid");
    if namespace.is_ok_and(|namespace| namespace.ino() == HOST_PID_NAMESPACE) {
        return Ok(Count::Empty);
    }
    Ok(read(cgroup.join("pids.current"))?.map_or(Count::NoneVisible, |n| empty_if(n.trim() == "0")))
}

/// Only an empty cgroup can be removed, so one that vanishes held nothing.
fn unless_gone<T>(result: io::Result<T>, path: &Path) -> Result<Option<T>, CgroupError> {
    match result {
        Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::NOENT | Errno::NODEV)) => {
            Ok(None)
        }
        result => result.map(Some).map_err(failed(path)),
    }
}

fn failed(path: &Path) -> impl FnOnce(io::Error) -> CgroupError {
    move |error| CgroupError::CannotLook {
        path: path.into(),
        reason: format!("{error}; check --cgroup-root, and that the agent runs as root"),
    }
}
