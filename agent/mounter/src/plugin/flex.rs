//! Calls a FlexVolume driver.

use std::{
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
struct Reply {
    status: String,
    message: String,
    device: String,
}

impl Driver {
    /// Returns `None` if the driver leaves this call to its caller.
    fn call(&self, name: &str, args: &[&OsStr]) -> Result<Option<Reply>> {
        let (_, output) = program::run(&self.program, &[&[name.as_ref()], args].concat())?;
        match serde_json::from_str::<Reply>(&output) {
            Ok(reply) if reply.status == "Success" => Ok(Some(reply)),
            Ok(reply) if reply.status == "Not supported" => Ok(None),
            Ok(reply) => refuse(format!("the driver's {name} failed: {}", reply.message)),
            // It may have printed its arguments, which hold secrets in a form of its own.
            Err(_) => refuse(format!("the driver's {name} did not answer with JSON")),
        }
    }

    /// Has the driver make the global mount. If it leaves that to its caller, returns the device.
    pub(super) fn mount_device(&self, at: &Path) -> Result<Option<PathBuf>> {
        let attached = self.call("waitforattach", &["".as_ref(), self.options.as_ref()])?;
        let device = attached.unwrap_or_default().device;
        match self.call("mountdevice", &[at.as_ref(), device.as_ref(), self.options.as_ref()])? {
            Some(_) => Ok(None),
            None if device.is_empty() => {
                refuse("the driver neither mounts its device nor names it")
            }
            None => Ok(Some(device.into())),
        }
    }

    /// Has the driver mount the volume for the pod. Returns false if it leaves that to its caller.
    pub(super) fn mount(&self, at: &Path) -> Result<bool> {
        Ok(self.call("mount", &[at.as_ref(), self.pod_options.as_ref()])?.is_some())
    }
}
