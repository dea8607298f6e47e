//! What the programs must be told of this kernel and this process.

use std::fs;
use std::os::unix::fs::MetadataExt;

use mountwarden_ebpf_events::rows::RowLayout;
use mountwarden_ebpf_events::{Layout, Settings, reported};

use super::btf::Btf;
use crate::error::refused;
use crate::{EbpfError, ReportedCalls};

/// How the hooks name a mount.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Naming {
    /// By the 64-bit id that statmount takes.
    ById,
    /// By its address, which the programs that describe mounts take.
    ByAddress,
}

/// The settings for the calling thread's namespaces. Only the fields that these `hooks` read are
/// looked up, since no kernel has all.
pub(super) fn gather(
    btf: &[u8],
    calls: ReportedCalls,
    hooks: Option<Naming>,
) -> Result<Settings, EbpfError> {
    let btf = Btf::parse(btf).ok_or_else(|| EbpfError::Btf("its format is unknown".into()))?;
    Ok(Settings {
        mount_namespace: inode("/proc/thread-self/ns/mnt")?,
        pid_namespace: inode("/proc/thread-self/ns/pid")?,
        by_address: (hooks == Some(Naming::ByAddress)).into(),
        reported: match calls {
            ReportedCalls::Changes => reported::CHANGES,
            ReportedCalls::Preparations => reported::PREPARATIONS,
            ReportedCalls::All => reported::ALL,
        },
        layout: layout(&btf, hooks)?,
    })
}

fn inode(path: &str) -> Result<u32, EbpfError> {
    let metadata = fs::metadata(path).map_err(refused(format!("look at {path}")))?;
    u32::try_from(metadata.ino()).map_err(refused(format!("use the inode of {path}")))
}

fn missing(what: &str) -> EbpfError {
    EbpfError::Btf(format!("it has no {what}"))
}

fn layout(btf: &Btf<'_>, hooks: Option<Naming>) -> Result<Layout, EbpfError> {
    let at = |path| btf.offset(path).ok_or_else(|| missing(path));
    let hooks_at = |path| if hooks.is_some() { at(path) } else { Ok(0) };
    let id_at = |path| if hooks == Some(Naming::ById) { at(path) } else { Ok(0) };
    Ok(Layout {
        rows: if hooks == Some(Naming::ByAddress) { rows(btf)? } else { RowLayout::default() },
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
        mntns_nr_mounts: hooks_at("mnt_namespace.nr_mounts")
            .or_else(|_| at("mnt_namespace.mounts"))?,
        mount_mnt: hooks_at("mount.mnt")?,
        mount_ns: hooks_at("mount.mnt_ns")?,
        mount_list: id_at("mount.mnt_list")?,
        mount_id_unique: id_at("mount.mnt_id_unique")?,
        mount_group_id: hooks_at("mount.mnt_group_id")?,
        path_mnt: hooks_at("path.mnt")?,
        fs_context_root: hooks_at("fs_context.root")?,
        dentry_sb: hooks_at("dentry.d_sb")?,
        sb_dev: hooks_at("super_block.s_dev")?,
        regs_arguments: arguments(btf),
        regs_result: btf.offset("pt_regs.regs").or_else(|| btf.offset("pt_regs.ax")).unwrap_or(0),
    })
}

fn rows(btf: &Btf<'_>) -> Result<RowLayout, EbpfError> {
    // Linux 6.17 keeps propagation there, and unmounts without the hook that the rows rely on.
    if btf.offset("mount.mnt_t_flags").is_some() {
        return Err(EbpfError::NoStatmount);
    }
    let at = |path| btf.offset(path).ok_or_else(|| missing(path));
    Ok(RowLayout {
        task_fs: at("task_struct.fs")?,
        fs_root_mnt: at("fs_struct.root.mnt")?,
        mount_id: at("mount.mnt_id")?,
        mount_parent: at("mount.mnt_parent")?,
        mount_mountpoint: at("mount.mnt_mountpoint")?,
        mount_root: at("mount.mnt.mnt_root")?,
        mount_sb: at("mount.mnt.mnt_sb")?,
        mount_flags: at("mount.mnt.mnt_flags")?,
        mount_idmap: at("mount.mnt.mnt_idmap").or_else(|_| at("mount.mnt.mnt_userns")).unwrap_or(0),
        mount_mounts: at("mount.mnt_mounts")?,
        mount_child: at("mount.mnt_child")?,
        mount_master: at("mount.mnt_master")?,
        mount_devname: at("mount.mnt_devname")?,
        sb_flags: at("super_block.s_flags")?,
        sb_magic: at("super_block.s_magic")?,
        sb_type: at("super_block.s_type")?,
        sb_subtype: at("super_block.s_subtype")?,
        sb_op: at("super_block.s_op")?,
        sop_show_path: at("super_operations.show_path")?,
        sop_show_devname: at("super_operations.show_devname")?,
        fstype_name: at("file_system_type.name")?,
        dentry_parent: at("dentry.d_parent")?,
        dentry_name: at("dentry.d_name.name")?,
        dentry_hash_pprev: at("dentry.d_hash.pprev")?,
        dentry_inode: at("dentry.d_inode")?,
        inode_ino: at("inode.i_ino")?,
        inode_private: at("inode.i_private")?,
        ns_ops: at("ns_common.ops")?,
        nsops_name: at("proc_ns_operations.name")?,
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
