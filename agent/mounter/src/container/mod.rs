//! Puts the host's fresh mount in place of a running container's old one.
//!
//! Only a dead mount or an empty bare directory is ever replaced. A mount that still answers may
//! hold the only copy of what the container has written.
//!
//! Nothing that a pod can write steers a mount. The sources are kubelet's directories, the places
//! come from the pod's spec, no lookup follows a symlink, and the mount that is found at a place
//! must be the very one that was planned for.

mod freezer;
mod plan;
mod replacement;
mod swap;
mod tree;

pub(crate) use self::{
    plan::{Planned, is_bare, plan},
    replacement::Replacement,
    swap::replace,
};
