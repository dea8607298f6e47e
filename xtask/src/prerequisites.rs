//! The programs and kernels that the suites need.

use std::env;

use anyhow::Result;
use mountwarden_test_rig::guest::Kernel;

use crate::{deploy, tools};

const FROM_APT: [(&str, &str); 5] = [
    ("bindfs", "bindfs"),
    ("mkfs.xfs", "xfsprogs"),
    ("chromium", "chromium"),
    ("jsonschema", "python3-jsonschema"),
    ("mkfs.ext4", "e2fsprogs"),
];
const FOR_GUESTS: [(&str, &str); 3] = [
    ("qemu-system-x86_64", "qemu-system-x86"),
    ("busybox", "busybox-static"),
    ("/usr/share/keyrings/debian-archive-keyring.gpg", "debian-archive-keyring"),
];
const FROM_CONDA: [(&str, &str); 4] = [
    deploy::HELM,
    ("etcd", "etcd=3.4.16"),
    ("kube-apiserver", "kubernetes-server=1.34.3"),
    ("kubectl", "kubernetes-client=1.34.3"),
];

pub(crate) fn install() -> Result<()> {
    install_for_host()?;
    optional(tools::need_apt(&FOR_GUESTS))
}

pub(crate) fn install_for_host() -> Result<()> {
    optional(tools::need_apt(&FROM_APT))?;
    optional(tools::need_conda(&FROM_CONDA))
}

/// A test would fetch its kernel itself, but as root, into the user's `target`.
pub(crate) fn fetch_kernels() -> Result<()> {
    optional([Kernel::V5_10, Kernel::Latest].into_iter().try_for_each(Kernel::install))
}

/// Outside CI, what can't be installed costs only the tests that need it.
pub(crate) fn optional(installed: Result<()>) -> Result<()> {
    match installed {
        Err(error) if env::var_os("CI").is_none() => {
            eprintln!("warning: {error:#}\nThe tests that need this will say so.");
            Ok(())
        }
        installed => installed,
    }
}
