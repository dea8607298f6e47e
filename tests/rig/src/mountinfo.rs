//! The kernel's mount table, read with none of the product's code, so that tests can judge it.

use std::{
    ffi::OsString,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

/// The mount points of the calling thread's namespace, once for each mount, in the kernel's order.
pub fn mounts() -> Vec<PathBuf> {
    let table = std::fs::read("/proc/thread-self/mountinfo").expect("mountinfo is readable");
    table
        .split(|&byte| byte == b'\n')
        .filter_map(|line| line.split(|&byte| byte == b' ').nth(4))
        .map(unescape)
        .collect()
}

/// Whether the calling thread's namespace has a mount on exactly this path.
pub fn is_mounted(path: impl AsRef<Path>) -> bool {
    mounts().iter().any(|mount| mount == path.as_ref())
}

fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    loop {
        let (byte, rest) = match field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                ((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'), rest)
            }
            [byte, rest @ ..] => (*byte, rest),
            [] => return OsString::from_vec(bytes).into(),
        };
        bytes.push(byte);
        field = rest;
    }
}
