//! Builds, tests and runs mountwarden.

fn main() {}
