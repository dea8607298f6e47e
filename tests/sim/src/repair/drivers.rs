//! What the CSI drivers and the other plugins do to the node. Each call is idempotent, and trusts
//! its caller as real drivers do: it binds whatever the stage holds, and erases what it has
//! unmounted.

use super::{cast::Plugin, kernel::Dir, world::World};

/// How a driver is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Condition {
    Well,
    /// It is not registered.
    Away,
    /// It is registered, and fails each call.
    Failing,
    /// It answers the next unpublish with OK, and leaves the mount.
    Pretending,
}

pub(super) type Answer = Result<(), &'static str>;

impl World {
    fn reach_driver(&self, volume: usize) -> Answer {
        match self.cast.driver_of(volume).map(|driver| self.drivers[driver]) {
            Some(Condition::Away) => Err("the driver is not registered"),
            Some(Condition::Failing) => Err("the driver fails"),
            _ => Ok(()),
        }
    }

    /// Mounts of one share have one superblock for as long as any of them lives.
    fn mount_volume(&mut self, at: Dir) {
        let share = self.cast.volumes[at.volume()].share;
        let mut kin = self.kernel.mounts.values().filter(|mount| {
            self.cast.volumes[mount.at.volume()].share == share && !self.is_dead(mount.at)
        });
        let live = kin.find_map(|mount| match mount.shows {
            super::kernel::Shows::Filesystem(device) => Some(device),
            _ => None,
        });
        self.last_device += u32::from(live.is_none());
        self.kernel.mount(at, live.unwrap_or(self.last_device));
    }

    pub(super) fn stage(&mut self, volume: usize) -> Answer {
        self.reach_driver(volume)?;
        let at = Dir::Stage(volume);
        self.disk.get(&at).ok_or("the staging directory does not exist")?;
        if self.kernel.top(at).is_none() {
            self.mount_volume(at);
        }
        Ok(())
    }

    pub(super) fn publish(&mut self, at: Dir) -> Answer {
        let volume = at.volume();
        self.reach_driver(volume)?;
        self.disk.get(&at).ok_or("the pod's directory does not exist")?;
        match self.cast.volumes[volume].plugin {
            _ if self.kernel.top(at).is_some() => {}
            Plugin::Local => self.kernel.bind(Dir::Host(volume), at),
            _ if self.cast.is_staged(volume) => self.kernel.bind(Dir::Stage(volume), at),
            _ => self.mount_volume(at),
        }
        Ok(())
    }

    pub(super) fn unmount(&mut self, at: Dir) -> Answer {
        if self.held.contains(&at) && self.kernel.top(at).is_some() {
            return Err("the mount is busy");
        }
        self.kernel.unmount(at);
        Ok(())
    }

    /// NodeUnpublishVolume or NodeUnstageVolume, or another plugin's teardown.
    pub(super) fn take_down(&mut self, at: Dir) -> Answer {
        self.reach_driver(at.volume())?;
        let Some(driver) = self.cast.driver_of(at.volume()) else { return self.unmount(at) };
        if self.drivers[driver] == Condition::Pretending && at.pod().is_some() {
            self.drivers[driver] = Condition::Well;
            return Ok(());
        }
        self.unmount(at)?;
        if let Some(directory) = self.disk.get_mut(&at).filter(|_| self.kernel.top(at).is_none()) {
            directory.files = false;
        }
        Ok(())
    }
}
