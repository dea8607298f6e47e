//! Looks at the host beyond one mount table: probes, processes, other namespaces and block devices.
