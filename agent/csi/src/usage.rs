//! What a driver says of a volume's space.

use mountwarden_proto::csi::{self, volume_usage::Unit};

/// The answer to NodeGetVolumeStats. A driver may leave out any part.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The volume's bytes.
    pub bytes: Option<Amounts>,
    /// The volume's inodes.
    pub inodes: Option<Amounts>,
}

/// How much there is of one resource. A figure that the driver does not know is zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amounts {
    /// What a pod can still use.
    pub available: u64,
    /// The capacity.
    pub total: u64,
    /// What is taken.
    pub used: u64,
}

impl Usage {
    pub(crate) fn read(reply: csi::NodeGetVolumeStatsResponse) -> Self {
        let count = |figure: i64| figure.try_into().unwrap_or(0);
        let amounts = |unit| {
            reply.usage.iter().rfind(|usage| usage.unit() == unit).map(|usage| Amounts {
                available: count(usage.available),
                total: count(usage.total),
                used: count(usage.used),
            })
        };
        Self { bytes: amounts(Unit::Bytes), inodes: amounts(Unit::Inodes) }
    }
}
