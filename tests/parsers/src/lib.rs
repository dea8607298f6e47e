//! What must hold of each parser for any input, for property tests and the fuzzer alike.
//!
//! This crate's test runs each [`Target`] on damaged samples. `cargo xtask fuzz` runs it under
//! libFuzzer.

#![forbid(unsafe_code)]

mod disk;
mod kernel;
mod nri;
mod text;

use std::{fs, io, path::Path};

/// One parser.
pub struct Target {
    /// Its name for `cargo xtask fuzz`.
    pub name: &'static str,
    /// Panics if the parser is wrong about this input, and else says whether it made sense of it.
    pub check: fn(&[u8]) -> bool,
    /// Inputs that it makes sense of.
    pub samples: fn() -> Vec<Vec<u8>>,
}

/// Every parser.
pub static TARGETS: [Target; 12] = [
    kernel::MOUNTINFO,
    kernel::STATMOUNT,
    kernel::RING,
    kernel::BTF,
    disk::RECORD,
    disk::NOTE,
    disk::MARKER,
    disk::LAYOUT,
    nri::FRAMES,
    text::MANIFEST,
    text::QUANTITY,
    text::SCRUBBER,
];

impl Target {
    /// Writes its samples to a folder of its name, in the current directory.
    pub fn write_samples(&self) -> io::Result<()> {
        let dir = Path::new(self.name);
        fs::create_dir_all(dir)?;
        let mut samples = (self.samples)().into_iter().enumerate();
        samples
            .try_for_each(|(index, sample)| fs::write(dir.join(format!("sample-{index}")), sample))
    }
}

fn texts(samples: &[&str]) -> Vec<Vec<u8>> {
    samples.iter().map(|&sample| sample.into()).collect()
}

fn contains(whole: &[u8], part: &[u8]) -> bool {
    part.is_empty() || whole.windows(part.len()).any(|window| window == part)
}

/// The same file as an editor on Windows would save it.
fn from_windows(file: &[u8]) -> Vec<u8> {
    let lines: Vec<_> = file.split(|&byte| byte == b'\n').collect();
    [BYTE_ORDER_MARK, &lines.join(&b"\r\n"[..])].concat()
}

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
