//! The records as they are stored, in version 1. No value that may be a secret is among them.

use std::collections::{BTreeMap, BTreeSet};

use mountwarden_core::{
    AccessMode, DriverName, ObjectRef, Secret, SecretMap, VolumeHandle, VolumeId, VolumeMode,
};
use mountwarden_csi::is_plain;
use mountwarden_kube::claims::{Provision, Provisioned, access_mode};
use serde::{Deserialize, Serialize};

use crate::record::{Attachment, Known, Record};

pub(crate) const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct Stored {
    pub(crate) version: u32,
    #[serde(flatten)]
    pub(crate) entry: EntryV1,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "lowercase", rename_all_fields = "camelCase")]
pub(crate) enum EntryV1 {
    Matched { claim: NameV1, volume: String },
    Creating { claim: NameV1, request: RequestV1 },
    Created { claim: NameV1, request: RequestV1, volume: VolumeV1 },
    Deleting { claim: NameV1, request: RequestV1, volume: VolumeV1 },
    Attached { driver: DriverName, handle: VolumeHandle, node_id: String, secret: Option<NameV1> },
}

/// What one file holds.
pub(crate) enum Entry {
    Claim(ObjectRef, Record),
    Attachment(Attachment),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct NameV1 {
    namespace: String,
    name: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct RequestV1 {
    name: String,
    class: String,
    driver: DriverName,
    parameters: BTreeMap<String, String>,
    fs_type: String,
    mount_options: Vec<String>,
    secrets: BTreeMap<String, NameV1>,
    required_bytes: u64,
    limit_bytes: u64,
    access_modes: Vec<String>,
    block: bool,
    deletes: bool,
    /// Some parameters, options or attributes are left out.
    withheld: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct VolumeV1 {
    handle: VolumeHandle,
    bytes: u64,
    attributes: BTreeMap<String, String>,
    attaches: bool,
}

/// Picks the values that may be stored.
struct Sieve {
    withheld: bool,
}

impl Sieve {
    fn keep(&mut self, value: &Secret, is_plain: bool) -> Option<String> {
        self.withheld |= !is_plain;
        is_plain.then(|| value.expose().into())
    }

    fn map(&mut self, map: &SecretMap, secret_keys: &BTreeSet<String>) -> BTreeMap<String, String> {
        let keep = |(key, value): (&String, &Secret)| {
            let is_plain = is_plain(key, value.expose()) && !secret_keys.contains(key);
            Some((key.clone(), self.keep(value, is_plain)?))
        };
        map.iter().filter_map(keep).collect()
    }

    fn request(mut self, asked: &Provision) -> RequestV1 {
        let name = |mode: &AccessMode| match mode {
            AccessMode::ReadWriteOnce => "ReadWriteOnce".into(),
            AccessMode::ReadWriteOncePod => "ReadWriteOncePod".into(),
            AccessMode::ReadOnlyMany => "ReadOnlyMany".into(),
            AccessMode::ReadWriteMany => "ReadWriteMany".into(),
        };
        RequestV1 {
            name: asked.name.clone(),
            class: asked.class.clone(),
            driver: asked.driver.clone(),
            parameters: self.map(&asked.parameters, &BTreeSet::new()),
            fs_type: asked.fs_type.clone(),
            mount_options: asked
                .mount_options
                .iter()
                .filter_map(|it| self.keep(it, is_plain("", it.expose())))
                .collect(),
            secrets: asked
                .secrets
                .iter()
                .map(|(purpose, it)| (purpose.clone(), it.into()))
                .collect(),
            required_bytes: asked.bytes,
            limit_bytes: asked.limit_bytes,
            access_modes: asked.access.iter().map(name).collect(),
            block: asked.mode == VolumeMode::Block,
            deletes: asked.deletes,
            withheld: self.withheld,
        }
    }
}

impl EntryV1 {
    pub(crate) fn of_claim(claim: &ObjectRef, record: &Record) -> Self {
        let (claim, sieve) = (claim.into(), |is_whole: bool| Sieve { withheld: !is_whole });
        let parts = |made: &Known<Provisioned>| {
            let (mut sieve, it) = (sieve(made.is_whole), &made.value);
            let attributes = sieve.map(&it.attributes, &made.secret_keys);
            let volume = VolumeV1 {
                handle: it.handle.clone(),
                bytes: it.bytes,
                attributes,
                attaches: it.attaches,
            };
            (sieve.request(&it.provision), volume)
        };
        match record {
            Record::Matched(volume) => Self::Matched { claim, volume: volume.clone() },
            Record::Creating(asked) => {
                Self::Creating { claim, request: sieve(asked.is_whole).request(&asked.value) }
            }
            Record::Created(made) => {
                let (request, volume) = parts(made);
                Self::Created { claim, request, volume }
            }
            Record::Deleting(made) => {
                let (request, volume) = parts(made);
                Self::Deleting { claim, request, volume }
            }
        }
    }

    pub(crate) fn of_attachment(Attachment { volume, node_id, secret }: &Attachment) -> Self {
        let VolumeId { driver, handle } = volume.clone();
        Self::Attached {
            driver,
            handle,
            node_id: node_id.clone(),
            secret: secret.as_ref().map(Into::into),
        }
    }
}

impl From<EntryV1> for Entry {
    fn from(entry: EntryV1) -> Self {
        let made = |request: RequestV1, VolumeV1 { handle, bytes, attributes, attaches }| {
            let (is_whole, attributes) = (!request.withheld, Secret::map(attributes));
            let value =
                Provisioned { provision: request.into(), handle, bytes, attributes, attaches };
            Known::new(value, is_whole)
        };
        let (claim, record) = match entry {
            EntryV1::Matched { claim, volume } => (claim, Record::Matched(volume)),
            EntryV1::Creating { claim, request } => {
                let is_whole = !request.withheld;
                (claim, Record::Creating(Known::new(request.into(), is_whole)))
            }
            EntryV1::Created { claim, request, volume } => {
                (claim, Record::Created(made(request, volume)))
            }
            EntryV1::Deleting { claim, request, volume } => {
                (claim, Record::Deleting(made(request, volume)))
            }
            EntryV1::Attached { driver, handle, node_id, secret } => {
                let (volume, secret) = (VolumeId { driver, handle }, secret.map(Into::into));
                return Self::Attachment(Attachment { volume, node_id, secret });
            }
        };
        Self::Claim(claim.into(), record)
    }
}

impl From<RequestV1> for Provision {
    fn from(request: RequestV1) -> Self {
        Self {
            name: request.name,
            class: request.class,
            driver: request.driver,
            parameters: Secret::map(request.parameters),
            fs_type: request.fs_type,
            mount_options: request.mount_options.into_iter().map(Into::into).collect(),
            secrets: request
                .secrets
                .into_iter()
                .map(|(purpose, it)| (purpose, it.into()))
                .collect(),
            bytes: request.required_bytes,
            limit_bytes: request.limit_bytes,
            access: request.access_modes.iter().filter_map(|it| access_mode(it)).collect(),
            mode: if request.block { VolumeMode::Block } else { VolumeMode::Filesystem },
            deletes: request.deletes,
        }
    }
}

impl From<&ObjectRef> for NameV1 {
    fn from(it: &ObjectRef) -> Self {
        Self { namespace: it.namespace.clone(), name: it.name.clone() }
    }
}

impl From<NameV1> for ObjectRef {
    fn from(NameV1 { namespace, name }: NameV1) -> Self {
        Self { namespace, name }
    }
}
