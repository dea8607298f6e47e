//! Builds and lints the kernel programs.

use anyhow::{Result, bail};

/// Builds the kernel programs.
pub(crate) fn build() -> Result<()> {
    bail!("there are no kernel programs to build")
}

/// Checks the kernel programs with rustfmt and clippy.
pub(crate) fn lint() -> Result<()> {
    bail!("there are no kernel programs to lint")
}
