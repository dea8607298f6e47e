//! Names, checked once at the edge. Each one that becomes a directory name is a single, harmless
//! path component by construction.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// The longest file name that Linux filesystems take.
const NAME_MAX: usize = 255;
/// CSI asks for 128 bytes at most. Real drivers go past that, and kubelet lets them.
const HANDLE_MAX: usize = 4096;
/// How much of a refused name its error repeats.
const EXCERPT_CHARS: usize = 48;

/// A name that can't be used. The message quotes it escaped and cut short.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{excerpt:?} is not a valid {what}: {problem}")]
pub struct InvalidName {
    what: &'static str,
    excerpt: String,
    problem: &'static str,
}

fn check_component(name: &str) -> Result<(), &'static str> {
    match name {
        "" => Err("it is empty"),
        "." | ".." => Err("it would name another directory"),
        _ if name.len() > NAME_MAX => Err("it is longer than 255 bytes"),
        _ if name.contains('/') => Err("it has a slash"),
        _ if name.contains(char::is_control) => Err("it has a control character"),
        _ => Ok(()),
    }
}

fn check_driver(name: &str) -> Result<(), &'static str> {
    check_component(name)?;
    let inner = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '.' | '_');
    match name {
        _ if name.len() > 63 => Err("it is longer than 63 bytes"),
        _ if !name.chars().all(inner) => Err("it may hold only letters, digits, '-', '_' and '.'"),
        // Each driver has a directory beside these two.
        "pv" | "volumeDevices" => Err("kubelet's layout reserves it"),
        _ => Ok(()),
    }
}

fn check_handle(handle: &str) -> Result<(), &'static str> {
    match handle.len() {
        0 => Err("it is empty"),
        1..=HANDLE_MAX => Ok(()),
        _ => Err("it is longer than 4096 bytes"),
    }
}

macro_rules! name {
    ($(#[$doc:meta])* $name:ident, $what:literal, $check:ident) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(Arc<str>);

        impl $name {
            /// Checks the name.
            pub fn new(name: &str) -> Result<Self, InvalidName> {
                $check(name).map(|()| Self(name.into())).map_err(|problem| InvalidName {
                    what: $what,
                    excerpt: name.chars().take(EXCERPT_CHARS).collect(),
                    problem,
                })
            }

            /// The name as it was given.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl TryFrom<String> for $name {
            type Error = InvalidName;

            fn try_from(name: String) -> Result<Self, InvalidName> {
                Self::new(&name)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

name!(
    /// A CSI driver's name.
    DriverName, "driver name", check_driver
);
name!(
    /// A driver's own name for a volume. It is opaque, and never part of a path.
    VolumeHandle, "volume handle", check_handle
);
name!(
    /// A pod's UID, which names its directory.
    PodUid, "pod UID", check_component
);
name!(
    /// The name of a volume's directory: the PersistentVolume's name for a claim, and the name in
    /// the pod's spec for an inline volume.
    DirName, "volume name", check_component
);

impl PodUid {
    /// Whether it has the shape that kubelet gives a static pod's, which no API object need match.
    pub fn is_digest(&self) -> bool {
        self.0.len() == 32 && self.0.bytes().all(|byte| byte.is_ascii_hexdigit())
    }
}

impl DirName {
    /// The name that kubelet gives the directory in which a volume is staged.
    pub fn digest_of(handle: &VolumeHandle) -> Self {
        Self(sha256(&[handle.as_str()]).into())
    }
}

/// The one identity of a volume, however a pod came to name it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct VolumeId {
    /// The driver that serves it.
    pub driver: DriverName,
    /// The driver's name for it.
    pub handle: VolumeHandle,
}

impl VolumeId {
    /// The identity that kubelet derives for the inline volume `name` of a pod.
    pub fn inline(driver: DriverName, pod: &PodUid, name: &DirName) -> Self {
        let handle = format!("csi-{}", sha256(&[pod.as_str(), name.as_str()]));
        Self { driver, handle: VolumeHandle(handle.into()) }
    }

    /// The name of the VolumeAttachment that attaches this volume to `node`.
    pub fn attachment_name(&self, node: &str) -> String {
        format!("csi-{}", sha256(&[self.handle.as_str(), self.driver.as_str(), node]))
    }
}

impl fmt::Display for VolumeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}^{}", self.driver, self.handle)
    }
}

/// The namespace and name of a Kubernetes object.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ObjectRef {
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
}

impl fmt::Display for ObjectRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

fn sha256(parts: &[&str]) -> String {
    hex::encode(parts.iter().fold(Sha256::new(), Digest::chain_update).finalize())
}
