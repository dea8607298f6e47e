//! Enters another mount namespace, before the process has a second thread.

use std::{
    fs::File,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// The namespace that was left, which keeps its mounts, and the service account's folder in it.
static LEFT: OnceLock<(File, Option<File>)> = OnceLock::new();

/// Takes a process id, or a namespace's file.
pub(crate) fn enter(namespace: &Path) -> Result<()> {
    let path = match namespace.to_str().map(str::parse::<u32>) {
        Some(Ok(pid)) => format!("/proc/{pid}/ns/mnt").into(),
        _ => namespace.to_owned(),
    };
    let enter = || {
        let (there, here) = (File::open(&path)?, File::open("/proc/self/ns/mnt")?);
        LEFT.get_or_init(|| (here, File::open(SERVICE_ACCOUNT).ok()));
        setns(there, CloneFlags::CLONE_NEWNS)
            .context("it must be a mount namespace, and this root")?;
        ensure!(Path::new("/proc/self/ns").exists(), "its /proc is of another PID namespace");
        Ok(())
    };
    enter().with_context(|| format!("can't enter --mount-namespace {path:?}"))
}

/// The way back to the pod's own service account, after [`enter`].
pub(crate) fn service_account() -> Option<PathBuf> {
    Some(format!("/proc/self/fd/{}", LEFT.get()?.1.as_ref()?.as_raw_fd()).into())
}
