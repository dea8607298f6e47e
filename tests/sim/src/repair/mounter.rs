//! What the steps that give a pod its volume back do to the world, with the checks that the real
//! ones make in the kernel.

use std::path::PathBuf;

use mountwarden_core::{Location, PluginMount};

use super::{
    agent::{content, path},
    cast::Plugin,
    drivers::Answer,
    kernel::{Dir, Shows},
    world::World,
};

pub(super) fn refuse(is_so: bool, why: &'static str) -> Answer {
    if is_so { Err(why) } else { Ok(()) }
}

impl World {
    /// The directory that a finding's location names, if it is still there.
    pub(super) fn dir_at(&self, location: &Location) -> Option<Dir> {
        match location {
            Location::VolumeDir(dir) => self.dir(dir),
            Location::Path(at) => self.disk.keys().copied().find(|&dir| path(dir) == *at),
        }
    }

    pub(super) fn target_named(&self, pod: usize, name: &str) -> Option<Dir> {
        self.targets(pod).find(|it| self.cast.volumes[it.volume()].name.as_str() == name)
    }

    pub(super) fn lost_dir(&self, mount: &PluginMount) -> Option<Dir> {
        self.dir_at(&Location::Path(mount.path.clone()?))
    }

    /// Those of these paths whose mount is dead.
    pub(super) fn dead_among(&self, paths: &[PathBuf]) -> Vec<Dir> {
        paths.iter().filter_map(|it| self.mounted_at(it)).filter(|&it| self.is_dead(it)).collect()
    }

    pub(super) fn mount_plugin(&mut self, mount: &PluginMount) -> Answer {
        let at = self.lost_dir(mount).ok_or("the directory has gone")?;
        let (volume, global) = (at.volume(), Dir::Stage(at.volume()));
        let would_cover = |dir| self.has_files(dir) && self.kernel.top(dir).is_none();
        refuse(would_cover(at) || would_cover(global), "files lie there")?;
        match self.cast.volumes[volume].plugin {
            Plugin::Fc => {
                let is_bound =
                    self.kernel.mounts.values().any(|it| it.shows == Shows::Bare(global));
                refuse(
                    is_bound && self.kernel.top(global).is_none(),
                    "a mount would cover a bare bind",
                )?;
                self.stage(volume)?;
                refuse(self.is_dead(global), "the global mount is dead")?;
            }
            Plugin::Local => {
                let now = content(self.kernel.shown(Dir::Host(volume)));
                refuse(mount.had.as_ref() != Some(&now), "the pod had another directory")?;
            }
            _ => {}
        }
        at.pod().map_or(Ok(()), |_| self.publish(at))
    }

    pub(super) fn unmount_dead(&mut self, paths: &[PathBuf]) -> Answer {
        let dead = self.dead_among(paths);
        refuse(dead.is_empty(), "nothing proves that the mount is dead")?;
        for dir in dead {
            while self.is_dead(dir) && !self.kernel.taken_by_unmount(dir).is_empty() {
                self.kernel.unmount(dir);
            }
        }
        Ok(())
    }

    pub(super) fn heal_container(&mut self, pod: usize, name: &str) -> Answer {
        let target = self.target_named(pod, name).ok_or("the pod has no such volume")?;
        let fresh = self.kernel.top(target).ok_or("the host has no mount")?.shows;
        refuse(self.has_died(fresh), "the host's mount is dead")?;
        match self.in_container(target) {
            None => return Ok(()),
            Some(old) if old == fresh || self.has_died(old) => {}
            Some(Shows::Bare(dir)) if dir == target => {
                refuse(self.has_files(dir), "it has written to the bare directory")?;
            }
            Some(_) => return Err("its mount still works"),
        }
        let index = self.targets(pod).position(|it| it == target).unwrap_or_default();
        self.pods[pod].container.iter_mut().for_each(|views| views[index] = fresh);
        Ok(())
    }

    pub(super) fn rescue(&mut self, location: &Location) -> Answer {
        let dir = self.dir_at(location).ok_or("the directory has gone")?;
        refuse(self.kernel.top(dir).is_some(), "something is mounted there")?;
        self.disk.get_mut(&dir).ok_or("the directory has gone")?.files = false;
        let views = self.pods.iter_mut().flat_map(|pod| pod.container.iter_mut().flatten());
        views.filter(|it| **it == Shows::Bare(dir)).for_each(|it| *it = Shows::Rescued);
        Ok(())
    }
}
