//! Filesystems that depend on a server or a daemon, and so can die or hang.

use mountwarden_mounts::Mount;

const NETWORKED: [&str; 16] = [
    "9p", "afs", "beegfs", "ceph", "cifs", "gfs2", "gpfs", "lustre", "nfs", "nfs4", "ocfs2",
    "panfs", "pvfs2", "smb3", "virtiofs", "wekafs",
];

pub(crate) fn is_fuse(mount: &Mount) -> bool {
    mount.fstype.as_encoded_bytes().starts_with(b"fuse")
}

/// The host name of a mount's server, or else its filesystem type. A local filesystem has none.
pub fn server_of(mount: &Mount) -> Option<String> {
    let fstype = mount.fstype.to_string_lossy();
    if !is_fuse(mount) && !NETWORKED.contains(&&*fstype) {
        return None;
    }
    let source = mount.source.to_string_lossy();
    // Whatever comes before an `@` may be a password.
    let source = source.rsplit('@').next().unwrap_or_default();
    let host = match &*fstype {
        "cifs" | "smb3" => source.trim_start_matches(['/', '\\']).split(['/', '\\']).next(),
        "nfs" | "nfs4" | "ceph" | "fuse.glusterfs" => source.split_once(":/").map(|(host, _)| host),
        _ => None,
    };
    Some(host.filter(|host| !host.is_empty()).unwrap_or(&fstype).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_is_named_without_its_share_or_credentials() {
        for (fstype, source, server) in [
            ("nfs4", "filer.example:/export/a", Some("filer.example")),
            ("nfs", "[fd00::1]:/a", Some("[fd00::1]")),
            ("cifs", "//user:hunter2@smb.example/share", Some("smb.example")),
            ("fuse.s3fs", "key:secret@bucket", Some("fuse.s3fs")),
            ("ext4", "/dev/sdb", None),
        ] {
            let mount = Mount { fstype: fstype.into(), source: source.into(), ..Mount::default() };
            assert_eq!(server_of(&mount).as_deref(), server);
        }
    }
}
