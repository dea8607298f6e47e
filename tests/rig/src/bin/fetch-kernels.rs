//! Downloads the kernels that tests boot, for `cargo xtask test`.

use mountwarden_test_rig::guest::Kernel;

fn main() -> anyhow::Result<()> {
    [Kernel::V5_10, Kernel::V6_12, Kernel::Latest].into_iter().try_for_each(Kernel::install)
}
