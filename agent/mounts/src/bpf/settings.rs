//! What the programs must be told of this kernel and this process.

use std::fs;
use std::os::unix::fs::MetadataExt;

use mountwarden_ebpf_events::{Layout, Settings};

use super::btf::Btf;
use crate::EbpfError;
use crate::error::refused;

/// The settings for the calling thread's namespaces. Fields that only the hooks read are looked up
/// if `for_hooks`, since older kernels lack some.
pub(super) fn gather(btf: &[u8], for_hooks: bool) -> Result<Settings, EbpfError> {
    let btf = Btf::parse(btf).ok_or_else(|| EbpfError::Btf("its format is unknown".into()))?;
    Ok(Settings {
        mount_namespace: inode("/proc/thread-self/ns/mnt")?,
        pid_namespace: inode("/proc/thread-self/ns/pid")?,
        layout: layout(&btf, for_hooks)?,
    })
}

fn inode(path: &str) -> Result<u32, EbpfError> {
    let metadata = fs::metadata(path).map_err(refused(format!("look at {path}")))?;
    u32::try_from(metadata.ino()).map_err(refused(format!("use the inode of {path}")))
}

fn layout(btf: &Btf<'_>, for_hooks: bool) -> Result<Layout, EbpfError> {
    let missing = |what: &str| EbpfError::Btf(format!("it has no {what}"));
    let at = |path| btf.offset(path).ok_or_else(|| missing(path));
    let hooks_at = |path| if for_hooks { at(path) } else { Ok(0) };
    Ok(Layout {
        task_leader: at("task_struct.group_leader")?,
        task_parent: at("task_struct.real_parent")?,
        task_comm: at("task_struct.comm")?,
        task_pid: at("task_struct.thread_pid")?,
        task_nsproxy: at("task_struct.nsproxy")?,
        task_cred: at("task_struct.cred")?,
        cred_user_ns: at("cred.user_ns")?,
        userns_level: at("user_namespace.level")?,
        nsproxy_mnt_ns: at("nsproxy.mnt_ns")?,
        pid_level: at("pid.level")?,
        pid_numbers: at("pid.numbers")?,
        upid_size: btf.size("upid").ok_or_else(|| missing("upid"))?,
        upid_nr: at("upid.nr")?,
        upid_ns: at("upid.ns")?,
        pidns_inum: at("pid_namespace.ns.inum")?,
        mntns_inum: at("mnt_namespace.ns.inum")?,
        mntns_user_ns: at("mnt_namespace.user_ns")?,
        mntns_event: at("mnt_namespace.event")?,
        mntns_nr_mounts: hooks_at("mnt_namespace.nr_mounts")?,
        mount_mnt: hooks_at("mount.mnt")?,
        mount_ns: hooks_at("mount.mnt_ns")?,
        mount_list: hooks_at("mount.mnt_list")?,
        mount_id_unique: hooks_at("mount.mnt_id_unique")?,
        mount_group_id: hooks_at("mount.mnt_group_id")?,
        path_mnt: hooks_at("path.mnt")?,
        fs_context_root: hooks_at("fs_context.root")?,
        dentry_sb: hooks_at("dentry.d_sb")?,
        sb_dev: hooks_at("super_block.s_dev")?,
        regs_arguments: arguments(btf),
    })
}

/// Where a system call's registers are saved. Only the programs on the calls' own functions read
/// these, and on another architecture those find no function.
fn arguments(btf: &Btf<'_>) -> [u32; 5] {
    match btf.offset("pt_regs.regs") {
        Some(arm64) => [0, 1, 2, 3, 4].map(|index| arm64 + 8 * index),
        None => ["di", "si", "dx", "r10", "r8"]
            .map(|x86| btf.offset(&format!("pt_regs.{x86}")).unwrap_or_default()),
    }
}
