//! The core's identities as version 1 of the files spells them.
//!
//! These names are on users' disks. They stay as they are when the core's types are renamed.

use std::path::PathBuf;

use mountwarden_core::{self as core, DirName, DriverName, FindingKind, PodUid, VolumeHandle};
use serde::{Deserialize, Serialize};

pub(crate) const VERSION: u32 = 1;

/// A kind of finding, written as its released name in Pascal case: `MissingMount`.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct KindV1(pub(crate) FindingKind);

impl From<KindV1> for String {
    fn from(KindV1(kind): KindV1) -> Self {
        kind.name().split('-').map(|word| word[..1].to_uppercase() + &word[1..]).collect()
    }
}

impl TryFrom<String> for KindV1 {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        let is_it = |kind: &&FindingKind| kind.name().replace('-', "").eq_ignore_ascii_case(&name);
        FindingKind::ALL.iter().find(is_it).map(|&kind| Self(kind)).ok_or("unknown kind of finding")
    }
}

/// Declares a stored type and both conversions from one list of `stored shape = core value` pairs.
macro_rules! stored {
    (@match $($shape:tt)*) => { $($shape)* };
    (@build $($name:ident)::+ ($($field:ident),*)) => { $($name)::+($($field.into()),*) };
    (@build $($name:ident)::+ {$($key:ident: $field:ident),*}) => {
        $($name)::+ { $($key: $field.into()),* }
    };
    (@build $($name:ident)::+) => { $($name)::+ };
    ($item:item $stored:ident = $core:ty { $([$($ours:tt)*] = [$($theirs:tt)*],)* }) => {
        #[derive(Serialize, Deserialize)]
        $item

        impl From<$core> for $stored {
            fn from(value: $core) -> Self {
                match value { $(stored!(@match $($theirs)*) => stored!(@build $($ours)*),)* }
            }
        }

        impl From<$stored> for $core {
            fn from(value: $stored) -> Self {
                match value { $(stored!(@match $($ours)*) => stored!(@build $($theirs)*),)* }
            }
        }
    };
}

stored! {
    pub(crate) enum LocationV1 { #[serde(rename = "Site")] Dir(DirV1), Path(#[serde(with = "core::path_bytes")] PathBuf) }
    LocationV1 = core::Location {
        [LocationV1::Dir(dir)] = [core::Location::VolumeDir(dir)],
        [LocationV1::Path(path)] = [core::Location::Path(path)],
    }
}

stored! {
    pub(crate) enum DirV1 { Target(TargetV1), Stage(StageV1), Pod(PodUid) }
    DirV1 = core::VolumeDir {
        [DirV1::Target(target)] = [core::VolumeDir::Target(target)],
        [DirV1::Stage(stage)] = [core::VolumeDir::Stage(stage)],
        [DirV1::Pod(uid)] = [core::VolumeDir::Pod(uid)],
    }
}

stored! {
    pub(crate) struct TargetV1 { pod: PodUid, dir: DirName, mode: ModeV1 }
    TargetV1 = core::Target {
        [TargetV1 { pod: p, dir: d, mode: m }] = [core::Target { pod: p, dir: d, mode: m }],
    }
}

stored! {
    pub(crate) enum ModeV1 { Filesystem, Block }
    ModeV1 = core::VolumeMode {
        [ModeV1::Filesystem] = [core::VolumeMode::Filesystem],
        [ModeV1::Block] = [core::VolumeMode::Block],
    }
}

stored! {
    pub(crate) enum StageV1 { Hashed(DriverName, DirName), Legacy(DirName), Block(DirName) }
    StageV1 = core::Stage {
        [StageV1::Hashed(driver, digest)] = [core::Stage::Hashed(driver, digest)],
        [StageV1::Legacy(name)] = [core::Stage::Legacy(name)],
        [StageV1::Block(name)] = [core::Stage::Block(name)],
    }
}

stored! {
    pub(crate) struct VolumeV1 { driver: DriverName, handle: VolumeHandle }
    VolumeV1 = core::VolumeId {
        [VolumeV1 { driver: d, handle: h }] = [core::VolumeId { driver: d, handle: h }],
    }
}

stored! {
    pub(crate) struct ObjectV1 { namespace: String, name: String }
    ObjectV1 = core::ObjectRef {
        [ObjectV1 { namespace: s, name: n }] = [core::ObjectRef { namespace: s, name: n }],
    }
}
