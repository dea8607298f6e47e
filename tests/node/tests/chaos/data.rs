//! What workloads write: numbered blocks, each filled with the checksum of its own name.
//!
//! So a count says all that a volume must hold, and a block in the wrong volume or place shows.

use std::{
    fs::{self, File},
    os::unix::fs::{FileExt, FileTypeExt},
    path::Path,
};

use mountwarden_test_node::sha256;

const BLOCK: usize = 4096;
/// After this many blocks the oldest is overwritten, so that no run is too long for a volume.
const SLOTS: u64 = 2048;

fn content(volume: &str, number: u64) -> Vec<u8> {
    sha256(&format!("{volume}/{number}")).repeat(BLOCK / 64).into()
}

fn is_device(path: &Path) -> bool {
    fs::metadata(path).unwrap().file_type().is_block_device()
}

/// Writes and syncs a block: as a file, or on a raw device.
pub(crate) fn write(path: &Path, volume: &str, number: u64) {
    let (content, slot) = (content(volume, number), number % SLOTS);
    if is_device(path) {
        let device = File::options().write(true).open(path).unwrap();
        device.write_all_at(&content, slot * BLOCK as u64).unwrap();
    } else {
        let file = File::create(path.join(slot.to_string())).unwrap();
        file.write_all_at(&content, 0).and_then(|()| file.sync_all()).unwrap();
    }
    File::open(path).unwrap().sync_all().unwrap();
}

/// Checks the first `count` blocks, but for those that a later write may have touched. Returns how
/// many it checked.
pub(crate) fn verify(path: &Path, volume: &str, count: u64) -> u64 {
    let device = is_device(path).then(|| File::open(path).unwrap());
    let first = count.saturating_sub(SLOTS - 1);
    for number in first..count {
        let (slot, mut block) = (number % SLOTS, vec![0; BLOCK]);
        let found = match &device {
            Some(device) => device.read_exact_at(&mut block, slot * BLOCK as u64).map(|()| block),
            None => fs::read(path.join(slot.to_string())),
        };
        let found = found.unwrap_or_else(|error| panic!("{volume} lost block {number}: {error}"));
        assert!(found == content(volume, number), "block {number} of {volume} is damaged");
    }
    count - first
}
