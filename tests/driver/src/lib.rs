//! A test's handle on `mountwarden-dev-driver`, a real CSI driver with faults to inject.
//!
//! ```no_run
//! use mountwarden_test_driver::{DevDriver, Fault, Method};
//!
//! let driver = DevDriver::start("/scratch/root", "/scratch/data");
//! driver.inject(Fault::hang_after(Method::Publish).volume("vol-1").once());
//! // ... have the agent publish it ...
//! driver.wait_held(Method::Publish);
//! driver.release();
//! assert_eq!(driver.successes("vol-1"), [Method::Stage, Method::Publish]);
//! ```
//!
//! Faults and the journal are files in the data directory, so both outlast the driver's process.

#![forbid(unsafe_code)]

mod fault;
mod handle;
mod journal;
mod outside;

use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

pub use fault::{Fault, FaultId, FaultStore, Misdeed, When};
pub use handle::{DevDriver, Options};
pub use journal::{Call, Entry, Journal, Method, Request};
pub use outside::{Provisioner, SharedDir};
pub use tonic::Code;

/// The driver's name, unless it is given another.
pub const DEFAULT_NAME: &str = "dev.csi.example";

/// Where a volume is kept: under its handle if that is a plain name, and else under its digest.
pub fn volume_dir(data_dir: &Path, handle: &str) -> PathBuf {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
    let name = match handle.len() {
        1..=128 if handle.bytes().all(plain) => handle.to_owned(),
        _ => format!("sha256.{}", hex::encode(Sha256::digest(handle))),
    };
    data_dir.join("volumes").join(name)
}

/// Writes a gRPC code by its name, such as `DeadlineExceeded`.
mod code_name {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};
    use tonic::Code;

    pub(crate) fn serialize<S: Serializer>(code: &Code, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(&format_args!("{code:?}"))
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Code, D::Error> {
        let name = String::deserialize(input)?;
        let code = (0..=16).map(Code::from_i32).find(|code| format!("{code:?}") == name);
        code.ok_or_else(|| {
            D::Error::custom(format!("{name:?} is no gRPC code, as \"NotFound\" is"))
        })
    }
}
