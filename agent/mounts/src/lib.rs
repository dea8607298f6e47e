//! A live mount table, kept by eBPF events.
