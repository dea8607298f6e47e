//! A node agent that keeps a Kubernetes node's volumes true to the kernel.

fn main() {}
