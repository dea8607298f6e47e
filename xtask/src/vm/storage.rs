//! Real filesystems and servers in a guest, and the agent's verdict when each is broken.

use std::{env, path::Path};

use anyhow::{Context, Result, ensure};
use mountwarden_test_rig::guest::Kernel;

use super::{Suite, passed, programs, with_agent};
use crate::tools;

const GUARDING: Suite = ("node/tests/guarding/main.rs", "--include-ignored");
const FILESYSTEMS: &str = "an_ext4_error_that errors_that_ext4 an_xfs a_frozen_filesystem no_free_inode \
                           an_aborted_filesystem";
const HEALING: &str = "healing::replicas healing::containers republishing::a_flexvolume";
/// These would start services if they were installed, so they are only unpacked.
const PACKAGES: [&str; 14] = [
    "bindfs",
    "btrfs-progs",
    "dmsetup",
    "ksmbd-tools",
    "mdadm",
    "nfs-kernel-server",
    "open-iscsi",
    "libfuse2t64|libfuse2",
    "libisns0t64|libisns0",
    "liblzo2-2",
    "libnl-3-200",
    "libnl-genl-3-200",
    "libopeniscsiusr",
    "libwrap0",
];
const SERVERS: &str = "usr/bin/bindfs sbin/mkfs.btrfs sbin/dmsetup sbin/iscsid sbin/iscsiadm \
                       usr/sbin/ksmbd.mountd usr/sbin/ksmbd.adduser usr/sbin/exportfs \
                       usr/sbin/rpc.mountd usr/sbin/rpc.nfsd sbin/mdadm";
const PROGRAMS: &str = "mkfs.ext4 mkfs.xfs xfs_io findmnt nsenter";
const MODULES: &str = "loop ext4 xfs btrfs fuse nfsd nfsv4 sd_mod iscsi_tcp iscsi_target_mod \
                       target_core_file dm-multipath dm-round-robin dm-crypt raid0";
/// A guest has no modprobe, and kernels differ in which of these algorithms are modules.
const ALGORITHMS: &str = "crc32c_generic crc32c-cryptoapi crct10dif_generic aes_generic ecb ctr \
                          cmac ccm ghash-generic gcm md4 md5 sha512_generic";

pub(crate) fn unpack_servers() -> Result<std::path::PathBuf> {
    tools::unpack("servers", &PACKAGES)
}

/// Returns a line on what was run.
pub(super) fn test(kernel: Kernel, agent: &Path) -> Result<String> {
    let unpacked = unpack_servers()?;
    let mut guest = with_agent(kernel, agent)?.unpacked(&unpacked, SERVERS.split(' '));
    for name in PROGRAMS.split(' ') {
        guest = guest.binary(tools::find(name).with_context(|| format!("{name} is missing"))?);
    }
    guest = ALGORITHMS.split(' ').fold(guest, |guest, name| guest.module_if_any(name));
    guest = MODULES.split(' ').fold(guest, |guest, name| guest.module(name));
    let mut tests = format!("{FILESYSTEMS} servers::fuse servers::nfs {HEALING}");
    if kernel != Kernel::V5_10 {
        tests += " the_kernel_tells";
    }
    // Linux 6.1's iSCSI target hangs its own initiator, and its ksmbd oopses. 5.10 has no ksmbd.
    if kernel != Kernel::V6_1 {
        tests += " servers::iscsi";
    }
    if !matches!(kernel, Kernel::V5_10 | Kernel::V6_1) {
        tests += " servers::smb";
        guest = guest.module("nls_utf8").module("cifs").module("ksmbd");
    }
    let tests = env::var("MOUNTWARDEN_GUEST_TESTS").unwrap_or(tests);

    let program = programs(&[GUARDING])?.remove(0);
    let name = program.file_name().unwrap_or_default().display();
    let mut running = guest.binary(&program).boot(&format!(
        "echo root:x:0:0::/:/bin/sh >/etc/passwd
         printf 'nfs 2049/tcp\\nnfs 2049/udp\\n' >/etc/services
         CI=1 MOUNTWARDEN_IN_GUEST=1 MOUNTWARDEN_TEST_HEALS=3 {name} --nocapture --test-threads 1 {} {tests}",
        GUARDING.1
    ))?;
    // A guest whose servers are broken may never finish its last sync.
    running.wait_for(" filtered out")?;
    let console = running.console();
    let passed = passed(&console);
    ensure!(passed > 0, "a test of storage failed in the guest");
    for filter in tests.split_whitespace() {
        ensure!(console.contains(filter), "no test's name has {filter}");
    }
    Ok(format!("{}: {passed} tests of storage pass", kernel.series()))
}
