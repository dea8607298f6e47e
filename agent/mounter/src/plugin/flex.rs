//! Calls a FlexVolume driver.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::program;
use crate::error::{Result, refuse};

#[derive(Serialize, Deserialize)]
pub(super) struct Driver {
    pub(super) program: PathBuf,
    /// The JSON that the calls for the global mount carry.
    pub(super) options: String,
    /// The same for `mount`, with the pod's names and the Secret.
    pub(super) pod_options: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Reply {
    status: String,
    message: String,
    device: String,
    capabilities: BTreeMap<String, bool>,
}

/// What a driver has done about the global mount.
pub(super) enum GlobalMount {
    Made,
    /// It leaves the mount of this device to its caller.
    Left(PathBuf),
    /// Its volumes have none.
    Unneeded,
}

/// The name comes from a pod's spec, and must lead to no other program than a driver.
pub(super) fn program_of(driver: &str, plugin_dir: &Path) -> Result<PathBuf> {
    let (dir, name) = (driver.replace('/', "~"), driver.rsplit('/').next().unwrap_or_default());
    if name.is_empty() || [dir.as_str(), name].iter().any(|it| it.starts_with('.')) {
        return refuse(format!("{driver:?} is no name of a FlexVolume driver"));
    }
    Ok(plugin_dir.join(dir).join(name))
}

/// Returns `None` if the driver leaves this call to its caller.
pub(super) fn call(driver: &Path, name: &str, args: &[&OsStr]) -> Result<Option<Reply>> {
    let (_, output) = program::run(driver, &[&[name.as_ref()], args].concat())?;
    match serde_json::from_str::<Reply>(&output) {
        Ok(reply) if reply.status == "Success" => Ok(Some(reply)),
        Ok(reply) if reply.status == "Not supported" => Ok(None),
        Ok(reply) => refuse(format!("the driver's {name} failed: {}", reply.message)),
        // It may have printed its arguments, which hold secrets in a form of its own.
        Err(_) => refuse(format!("the driver's {name} did not answer with JSON")),
    }
}

impl Driver {
    pub(super) fn mount_device(&self, at: &Path) -> Result<GlobalMount> {
        let (driver, options) = (&self.program, self.options.as_ref());
        let can = call(driver, "init", &[])?.unwrap_or_default().capabilities;
        if can.get("attach") == Some(&false) {
            return Ok(GlobalMount::Unneeded);
        }
        let device =
            call(driver, "waitforattach", &["".as_ref(), options])?.unwrap_or_default().device;
        Ok(match call(driver, "mountdevice", &[at.as_ref(), device.as_ref(), options])? {
            Some(_) => GlobalMount::Made,
            None if device.is_empty() => GlobalMount::Unneeded,
            None => GlobalMount::Left(device.into()),
        })
    }

    /// Has the driver mount the volume for the pod. Returns false if it leaves that to its caller.
    pub(super) fn mount(&self, at: &Path) -> Result<bool> {
        Ok(call(&self.program, "mount", &[at.as_ref(), self.pod_options.as_ref()])?.is_some())
    }
}
