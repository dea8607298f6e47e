//! What the provisioner remembers of a claim, and of an attachment.

use std::{collections::BTreeSet, sync::Arc};

use mountwarden_core::{ObjectRef, VolumeId};
use mountwarden_kube::claims::{Binding, Provision, Provisioned};

/// What has been done for one claim. It outlives the claim, for as long as the volume does.
#[derive(Clone, PartialEq)]
pub(crate) enum Record {
    /// It is bound to this PersistentVolume of the folder.
    Matched(String),
    /// CreateVolume may have been called.
    Creating(Known<Provision>),
    Created(Known<Provisioned>),
    /// DeleteVolume may have been called.
    Deleting(Known<Provisioned>),
}

/// A value that may lack its secrets, because it was read from a record.
#[derive(Clone, PartialEq)]
pub(crate) struct Known<T> {
    pub(crate) value: Arc<T>,
    pub(crate) is_whole: bool,
    /// The keys of the attributes in which the driver has repeated a Secret's value.
    pub(crate) secret_keys: BTreeSet<String>,
}

impl<T> Known<T> {
    pub(crate) fn new(value: T, is_whole: bool) -> Self {
        Self { value: Arc::new(value), is_whole, secret_keys: BTreeSet::new() }
    }

    pub(crate) fn whole(value: T) -> Self {
        Self::new(value, true)
    }
}

impl Record {
    /// What its volume was asked for as, if the agent has asked for it.
    pub(crate) fn provision(&self) -> Option<&Provision> {
        match self {
            Self::Matched(_) => None,
            Self::Creating(asked) => Some(&asked.value),
            Self::Created(made) | Self::Deleting(made) => Some(&made.value.provision),
        }
    }

    /// Its volume, once the driver has named it.
    pub(crate) fn volume(&self) -> Option<&Provisioned> {
        match self {
            Self::Matched(_) | Self::Creating(_) => None,
            Self::Created(made) | Self::Deleting(made) => Some(&made.value),
        }
    }

    /// The PersistentVolume's name.
    pub(crate) fn volume_name(&self) -> &str {
        match self {
            Self::Matched(name) => name,
            _ => self.provision().map_or("", |it| &it.name),
        }
    }

    pub(crate) fn binding(&self) -> Binding {
        let pending = |why: &str| Binding::Provisioning(why.into());
        match self {
            Self::Matched(volume) => Binding::Matched(volume.clone()),
            Self::Creating(_) => pending("its volume is being created"),
            Self::Created(made) if made.is_whole => Binding::Provisioned(made.value.clone()),
            Self::Created(_) => {
                pending("its volume's attributes hold secrets, which the driver is asked for again")
            }
            Self::Deleting(_) => pending("its earlier volume is being deleted"),
        }
    }
}

/// What a task does to a claim's record.
#[derive(Clone)]
pub(crate) enum Step {
    Match(String),
    Create(Provision),
    Delete(Known<Provisioned>),
    /// Record that it is never deleted unasked, whatever becomes of its class.
    Retain(Known<Provisioned>),
    /// Remove the record of a volume that the driver has not created.
    Forget,
}

/// A volume for which ControllerPublishVolume may have been called.
#[derive(Clone, PartialEq)]
pub(crate) struct Attachment {
    pub(crate) volume: VolumeId,
    pub(crate) node_id: String,
    pub(crate) secret: Option<ObjectRef>,
}
