//! Plans each job, runs it, and cleans up after one that was cut short.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use mountwarden_core::Pod;
use mountwarden_disk::{Cgroups, Disk};
use mountwarden_host::Owner;
use mountwarden_pacing::on_own_thread;
use tracing::warn;

use crate::{
    container::{self, Planned, Replacement},
    error::{Doing, Result, refuse},
    helper,
    job::Job,
    journal::Journal,
    plugin::GlobalLocks,
};

/// How long a job waits for a volume that was answering, or was dead, a moment ago.
const DEADLINE: Duration = Duration::from_secs(20);
/// How many holders of a dead mount are named.
const NAMED: usize = 5;

/// Changes mounts on behalf of the repairs.
#[derive(Clone)]
pub struct Mounter(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) disk: Arc<Disk>,
    cgroups: Cgroups,
    journal: Journal,
    pub(crate) plugin_dir: PathBuf,
    pub(crate) is_in_pod: bool,
    pub(crate) globals: GlobalLocks,
}

impl Mounter {
    /// `plugin_dir` is the node's directory of FlexVolume drivers.
    pub fn new(disk: Arc<Disk>, cgroups: Cgroups, state_dir: &Path, plugin_dir: PathBuf) -> Self {
        let is_in_pod = Owner::of_pid(std::process::id()).is_some_and(|owner| owner.pod.is_some());
        let (journal, globals) = (Journal::new(state_dir), GlobalLocks::default());
        Self(Arc::new(Shared { disk, cgroups, journal, plugin_dir, is_in_pod, globals }))
    }

    /// Unmounts each mount at these paths that is proved to be dead, and fails if none is.
    pub async fn unmount_dead(&self, paths: Vec<PathBuf>) -> Result<()> {
        self.run(Job::UnmountDead(paths), DEADLINE).await.map(drop)
    }

    /// Gives a pod's containers the host's mount of the volume in the directory `volume`. Returns a
    /// sentence on what was done, and on who still holds an old mount.
    pub async fn heal_containers(&self, pod: Pod, volume: String) -> Result<String> {
        let plan = move |it: &Shared| container::plan(it.disk.layout(), &it.cgroups, &pod, &volume);
        let (mut healed, mut holders, mut failures) = (Vec::new(), Vec::new(), Vec::new());
        for Planned { place, replacement, held_by } in self.blocking(plan).await?? {
            let replaced = match replacement {
                Ok(replacement) => self.replace(replacement).await,
                Err(error) => Err(error),
            };
            match replaced {
                Ok(false) => {}
                Ok(true) => {
                    healed.push(place);
                    holders.extend(held_by);
                }
                Err(error) => failures.push(format!("{place}: {error}")),
            }
        }
        let mut said = failures.clone();
        said.extend(
            (!healed.is_empty()).then(|| format!("the fresh mount is in {}", healed.join(", "))),
        );
        if !holders.is_empty() {
            let more = holders.len().saturating_sub(NAMED);
            holders.truncate(NAMED);
            holders.extend((more > 0).then(|| format!("and {more} more")));
            said.push(format!(
                "these still hold the old mount, and must open it anew: {}",
                holders.join(", ")
            ));
        }
        match (failures.is_empty(), healed.is_empty()) {
            (true, true) => Ok("no container holds an old mount any more".into()),
            (true, false) => Ok(said.join("; ")),
            (false, _) => refuse(said.join("; ")),
        }
    }

    /// Finishes, in the background, the replacements that the last run was killed in.
    pub async fn finish_interrupted(&self) {
        let left = self.blocking(|it| it.journal.inherit().doing("read heals.json")).await;
        let left = left.flatten().inspect_err(|error| warn!("{error}")).unwrap_or_default();
        for replacement in left {
            let mounter = self.clone();
            tokio::spawn(async move {
                let mut again = replacement.clone();
                again.is_resumed = true;
                if let Err(error) = mounter.run(Job::Replace(Box::new(again)), DEADLINE).await {
                    warn!("can't finish an interrupted heal: {error}");
                }
                mounter.conclude(replacement, true).await;
            });
        }
    }

    async fn replace(&self, mut replacement: Replacement) -> Result<bool> {
        let noted = replacement.clone();
        let (to_note, to_look_at) = (noted.clone(), noted.clone());
        // A freeze that no successor would learn of could last for ever.
        if self.blocking(move |it| it.journal.add(&to_note)).await?.is_err() {
            replacement.freezer = None;
        }
        let mut result = self.run(Job::Replace(Box::new(replacement.clone())), DEADLINE).await;
        if result.is_err() && self.blocking(move |_| to_look_at.is_half_done()).await? {
            replacement.is_resumed = true;
            result = self.run(Job::Replace(Box::new(replacement)), DEADLINE).await;
        }
        self.conclude(noted, result.is_err()).await;
        result
    }

    async fn conclude(&self, replacement: Replacement, may_be_frozen: bool) {
        let conclude = move |it: &Shared| {
            if may_be_frozen {
                replacement.make_safe();
            }
            it.journal.remove(&replacement).doing("write heals.json")
        };
        if let Err(error) = self.blocking(conclude).await.flatten() {
            warn!("{error}");
        }
    }

    pub(crate) async fn run(&self, job: Job, deadline: Duration) -> Result<bool> {
        // kubelet and systemd each kill all that is left in a cgroup of theirs.
        let is_supervised = self.0.is_in_pod || std::env::var_os("INVOCATION_ID").is_some();
        let hierarchies = self.0.cgroups.hierarchies().ok().filter(|_| is_supervised);
        helper::run(&job, &hierarchies.unwrap_or_default(), deadline).await
    }

    pub(crate) async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Shared) -> T + Send + 'static,
    ) -> Result<T> {
        let shared = self.0.clone();
        on_own_thread("mounter", move || work(&shared)).await.doing("start a thread")
    }
}
