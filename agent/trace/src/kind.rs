//! The kinds of event, with their fixed names.

use serde::{Deserialize, Serialize};

macro_rules! kinds {
    ($($(#[$doc:meta])* $kind:ident = $name:literal,)*) => {
        /// The kind of an event.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        pub enum Kind {
            $($(#[$doc])* #[serde(rename = $name)] $kind,)*
        }

        impl Kind {
            /// Every kind.
            pub const ALL: &[Self] = &[$(Self::$kind),*];

            /// The kind's name in flags and JSON.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$kind => $name,)*
                }
            }
        }
    };
}

kinds! {
    /// A mount or a bind, by either mount API.
    Mount = "mount",
    /// An unmount.
    Umount = "umount",
    /// A change of a mount's options or propagation.
    Remount = "remount",
    /// A mount was moved, or a root was pivoted.
    Move = "move",
    /// A mount call or CSI call has not returned yet.
    InFlight = "in-flight",
    /// A pod, or the list of pods, has changed.
    Desired = "desired",
    /// The reconciler has begun a step, is waiting, or has had a step fail. Or the start gate has
    /// met a volume that is not sound.
    Decision = "decision",
    /// A CSI call has ended.
    Csi = "csi",
    /// A driver has registered or gone.
    Driver = "driver",
    /// A finding was raised or cleared.
    Finding = "finding",
    /// A repair has begun or ended.
    Repair = "repair",
    /// The agent has started or stopped. Nothing is seen in between.
    Agent = "agent",
    /// Events are missing here.
    #[default]
    Gap = "gap",
}

impl Kind {
    /// Whether this is one of the four kinds for calls that change the mount table.
    pub fn is_mount_call(self) -> bool {
        matches!(self, Self::Mount | Self::Umount | Self::Remount | Self::Move)
    }
}
