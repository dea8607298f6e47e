//! CSI driver registration and calls.
