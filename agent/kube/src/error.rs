//! What can go wrong. Each message is fit to show a user, and holds no secret.

use std::{io, path::PathBuf, time::Duration};

use mountwarden_core::ObjectRef;

/// A failure of a [`Source`](crate::Source). Each message includes its cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no usable way to reach an API server.
    #[error("can't use {what}: {why}")]
    Config {
        /// The kubeconfig, or whatever stood in for one.
        what: String,
        /// What is wrong with it.
        why: String,
    },
    /// The folder of manifests can't be read or watched.
    #[error("can't watch the manifests folder {path:?}: {cause}")]
    Folder {
        /// The folder, as it was given.
        path: PathBuf,
        /// What the kernel said.
        cause: io::Error,
    },
    /// A request to the API server failed.
    #[error(transparent)]
    Api(#[from] ApiError),
    /// The Node's status does not list the volume yet, so it could be detached at any moment.
    #[error("the Node's volumesInUse does not list the volume yet: {0}")]
    NotInUse(String),
    /// The volume is not attached to this node.
    #[error("the volume is not attached: VolumeAttachment {name} {state}")]
    NotAttached {
        /// The name of the VolumeAttachment.
        name: String,
        /// What is the matter with it.
        state: String,
    },
    /// There is no such Secret.
    #[error("Secret {:?} does not exist", .0.to_string())]
    NoSecret(ObjectRef),
    /// CSI carries secrets as text, and this one is not.
    #[error("the value of {key:?} in Secret {:?} is not UTF-8, which CSI needs", .secret.to_string())]
    BinarySecret {
        /// The Secret.
        secret: ObjectRef,
        /// The key of the value.
        key: String,
    },
    /// The source is not an API server.
    #[error("that takes an API server, and pods come from manifests")]
    NoServer,
    /// Only an API server can issue tokens.
    #[error(
        "the driver asks for service account tokens, which manifests can't supply: \
         remove tokenRequests from its CSIDriver, or use an API server"
    )]
    NoTokens,
    /// A driver reports a topology that the Node's labels contradict.
    #[error(
        "the driver's topology has {key:?} = {wanted:?}, but the Node is labelled {found:?}: \
         correct the label or the driver's settings"
    )]
    TopologyConflict {
        /// The label.
        key: String,
        /// The driver's value.
        wanted: String,
        /// The Node's value.
        found: String,
    },
}

/// A request that the API server refused or did not answer.
#[derive(Clone, Debug, thiserror::Error)]
#[error("can't {action}: {why}")]
pub struct ApiError {
    pub(crate) action: String,
    pub(crate) why: String,
    pub(crate) code: Option<u16>,
    pub(crate) retry_after: Option<Duration>,
}

impl ApiError {
    /// The HTTP status, if the server refused the request.
    pub fn code(&self) -> Option<u16> {
        self.code
    }
}
