//! A real CSI driver for development, with faults to inject.
