//! The agent's side of mounting and unmounting these volumes.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use mountwarden_core::{DriverName, PluginMount, PluginSpec, PodUid, SecretMap};
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::{PluginJob, Unmount, paths::GlobalNames};
use crate::{
    error::Result,
    job::Job,
    mounter::{Mounter, Shared},
};

/// Two pods may need one global mount. Only one must make it, and none take it away meanwhile.
#[derive(Default)]
pub(crate) struct GlobalLocks(Mutex<BTreeMap<OsString, Arc<Mutex<()>>>>);

impl GlobalLocks {
    async fn lock(&self, name: OsString) -> OwnedMutexGuard<()> {
        let mut locks = self.0.lock().await;
        locks.retain(|_, lock| Arc::strong_count(lock) > 1);
        let lock = locks.entry(name).or_default().clone();
        drop(locks);
        lock.lock_owned().await
    }
}

impl Mounter {
    /// Mounts an in-tree or FlexVolume volume as kubelet would, but never formats, checks or logs in.
    pub async fn mount_plugin(
        &self,
        mount: &PluginMount,
        secrets: &SecretMap,
        deadline: Duration,
    ) -> Result<()> {
        let (spec, planned, secrets) = (mount.spec.clone(), mount.clone(), secrets.clone());
        let name = move |it: &Shared| Some(GlobalNames::of(it.disk.layout(), &spec)?.name());
        let _turn = match self.blocking(name).await? {
            Some(name) => Some(self.0.globals.lock(name).await),
            None => None,
        };
        let plan = move |it: &Shared| {
            PluginJob::plan(&it.disk, &planned, &secrets, &it.plugin_dir, it.is_in_pod)
        };
        let job = self.blocking(plan).await??;
        // One that an earlier attempt or a pod that has gone left behind is made anew.
        if let (Some(global), Some(target)) = (&job.global, &job.target)
            && job.distrusts_global
            && !mount.has_namesake
            && self
                .unused_globals(&Arc::from([target.clone()]), &Arc::default())
                .await?
                .contains(global)
        {
            self.unmount(Unmount::at(&self.0.disk, global.clone(), &self.0.plugin_dir)?, deadline)
                .await?;
        }
        let result = self.run(Job::MountPlugin(Box::new(job)), deadline).await;
        if mount.path.is_none() {
            let uid = mount.pod.uid.clone();
            self.blocking(move |it| it.disk.note_mounted(&uid)).await??;
        }
        result.map(drop)
    }

    /// Takes down all that [`Self::mount_plugin`] has made for a pod, but for the global mounts of
    /// the `wanted` volumes. The pod's directories go last, so an agent that is killed on the way
    /// finds them, and does it all again.
    pub async fn unmount_plugins(
        &self,
        pod: PodUid,
        wanted: Vec<PluginSpec>,
        no_mount_drivers: &BTreeSet<DriverName>,
        deadline: Duration,
    ) -> Result<()> {
        let layout = self.0.disk.layout();
        let is_left_alone = |path: &PathBuf| {
            let role = layout.volume_of(path);
            let driver = role.as_ref().and_then(|it| it.plugin()?.flex_driver());
            no_mount_drivers.iter().any(|it| Some(it.as_str()) == driver)
        };
        let points = self.blocking(move |it| it.disk.mount_points_of(&pod)).await??;
        let points = points.iter().map(|it| layout.in_table(it)).filter(|it| !is_left_alone(it));
        let points = Arc::<[PathBuf]>::from_iter(points);
        if points.is_empty() {
            return Ok(());
        }
        let own = points.clone();
        for unmount in
            self.blocking(move |it| Unmount::of_pod(&it.disk, &own, &it.plugin_dir)).await??
        {
            self.unmount(unmount, deadline).await?;
        }
        let wanted = Arc::<[PluginSpec]>::from(wanted);
        for global in self.unused_globals(&points, &wanted).await? {
            let _turn = self.0.globals.lock(global.file_name().unwrap_or_default().into()).await;
            if self.unused_globals(&points, &wanted).await?.contains(&global) {
                self.unmount(
                    Unmount::at(&self.0.disk, global.clone(), &self.0.plugin_dir)?,
                    deadline,
                )
                .await?;
                self.blocking(move |it| it.disk.remove_mount_point(&global)).await??;
            }
        }
        let remove =
            move |it: &Shared| points.iter().try_for_each(|path| it.disk.remove_mount_point(path));
        Ok(self.blocking(remove).await??)
    }

    async fn unused_globals(
        &self,
        points: &Arc<[PathBuf]>,
        wanted: &Arc<[PluginSpec]>,
    ) -> Result<Vec<PathBuf>> {
        let (points, wanted) = (points.clone(), wanted.clone());
        let look = move |it: &Shared| {
            let kept = wanted
                .iter()
                .filter_map(|spec| GlobalNames::of(it.disk.layout(), spec)?.existing());
            let (kept, mut unused) =
                (BTreeSet::from_iter(kept), Unmount::unused_globals(&it.disk, &points)?);
            unused.retain(|path| !kept.contains(path));
            Ok(unused)
        };
        self.blocking(look).await?
    }

    async fn unmount(&self, mut unmount: Unmount, deadline: Duration) -> Result<()> {
        unmount.is_in_pod = self.0.is_in_pod;
        self.run(Job::Unmount(unmount), deadline).await.map(drop)
    }
}
