//! kubelet's directory layout, its records, and changes to them that lose no data.
