//! Audits of the mount table and the root: the volume plugins that are not CSI, and faults that no store shows.
