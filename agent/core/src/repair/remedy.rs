//! The list of repairs.

use serde::{Deserialize, Serialize};

use super::{Pacing, Repair, Terms};

/// Declares the enum, its list and its dispatch from one list, so that they can't differ.
macro_rules! remedies {
    ($($(#[$doc:meta])* $variant:ident => $repair:path,)*) => {
        /// One way to repair a finding.
        #[derive(
            Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
        )]
        pub enum Remedy {
            $($(#[$doc])* $variant,)*
        }

        impl Remedy {
            /// All of them.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub(crate) fn repair(self) -> &'static dyn Repair {
                match self {
                    $(Self::$variant => &$repair,)*
                }
            }
        }
    };
}

remedies! {
    /// Write a record whose content is known.
    Restore => super::restore::Restore,
    /// Unpublish an orphan at which nothing is mounted, and later remove its record.
    Clear => super::clear::Clear,
    /// Have the driver unpublish a volume of a pod that is gone or has ended.
    Unpublish => super::unpublish::Unpublish,
    /// Unmount an orphan's mount that has no driver.
    Unmount => super::unmount::Unmount,
    /// Set up a mount that is missing.
    Republish => super::republish::Republish,
    /// Have the driver unstage a volume that nothing uses.
    Unstage => super::unstage::Unstage,
    /// Evict a pod that a controller will replace.
    Evict => super::evict::Evict,
    /// Replace a dead FUSE or network mount, on the host and in running containers.
    Heal => super::heal::Heal,
    /// Move a bare volume's directory that holds files out of the way.
    Rescue => super::rescue::Rescue,
}

impl Remedy {
    pub(crate) fn terms(self) -> Terms {
        self.repair().terms()
    }

    /// Its name in flags, JSON and metrics.
    pub fn name(self) -> &'static str {
        self.terms().name
    }

    /// What it does, in words that follow "would".
    pub fn deed(self) -> &'static str {
        self.terms().deed
    }

    /// Whether it runs only when `--allow` names it.
    pub fn is_opt_in(self) -> bool {
        self.terms().opt_in
    }

    pub(crate) fn is_prompt(self) -> bool {
        self.terms().is_prompt
    }

    pub(crate) fn is_paced(self) -> bool {
        self.terms().pacing == Pacing::OneAtATime
    }
}
