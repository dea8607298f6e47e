//! Tests of the real binary, with real mounts and a real driver.
