//! `kubectl mountwarden`: this binary under the name `kubectl-mountwarden`.

use std::process::ExitCode;

use anyhow::Result;

/// `None` unless the binary was started under the plugin's name.
pub(crate) fn run_as_plugin() -> Option<Result<ExitCode>> {
    None
}
