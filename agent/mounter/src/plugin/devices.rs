//! Finds an FC or iSCSI LUN's device by what the kernel's sysfs says of it.
//!
//! A name under `/dev` proves nothing, since it may have passed to another LUN.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::error::{Result, refuse};

/// How a volume's spec names its LUN.
#[derive(Serialize, Deserialize)]
pub(super) enum Lun {
    Iscsi { iqn: String, lun: u32 },
    Fc { targets: Vec<String>, lun: u32 },
    Wwid(Vec<String>),
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

fn names(dir: impl AsRef<Path>) -> impl Iterator<Item = String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

impl Lun {
    /// The kernel's name for the device to mount, such as `sdb`, or `dm-3` for a multipath device.
    ///
    /// A second mount through another path would corrupt the filesystem. So if one path `is_claimed`,
    /// only that will do.
    pub(super) fn device(&self, sys: &Path, is_claimed: fn(&str) -> bool) -> Result<String> {
        let block = |name: &str, file: &str| sys.join("block").join(name).join(file);
        let paths = Vec::from_iter(names(sys.join("block")).filter(|disk| {
            block(disk, "device").canonicalize().is_ok_and(|device| self.is(sys, &device))
        }));
        let wwids = BTreeSet::from_iter(paths.iter().map(|disk| read(block(disk, "device/wwid"))));
        let holders =
            BTreeSet::from_iter(paths.iter().flat_map(|disk| names(block(disk, "holders"))));
        let is_running = |disk: &&String| read(block(disk, "device/state")) == "running";
        let is_its_multipath = |name: &str| {
            read(block(name, "dm/uuid")).starts_with("mpath-")
                && names(block(name, "slaves"))
                    .all(|it| wwids.contains(&read(block(&it, "device/wwid"))))
        };
        match (paths.iter().filter(is_running).min(), &Vec::from_iter(holders)[..]) {
            _ if wwids.len() > 1 => refuse("several different disks answer to the volume's name"),
            (None, _) => refuse(
                "the node has no working path to the LUN, and the agent logs in to no target",
            ),
            (Some(_), [multipath]) if is_its_multipath(multipath) => Ok(multipath.clone()),
            (Some(disk), []) => {
                match Vec::from_iter(paths.iter().filter(|it| is_claimed(it)))[..] {
                    [] => Ok(disk.clone()),
                    [claimed] if is_running(&claimed) => Ok(claimed.clone()),
                    _ => refuse(
                        "the LUN is still open through a path that is down, or through several",
                    ),
                }
            }
            (Some(_), _) => refuse("a device that is not its multipath device is built on the LUN"),
        }
    }

    /// `device` is a SCSI device's directory, which ends in `target<H:C:T>/<H:C:T:L>`.
    fn is(&self, sys: &Path, device: &Path) -> bool {
        let class = |class: &str, prefix: &str, file: &str| {
            let mut above = device.iter().filter_map(|name| name.to_str());
            let name = above.rfind(|name| name.starts_with(prefix)).unwrap_or_default();
            read(PathBuf::from_iter([
                sys,
                "class".as_ref(),
                class.as_ref(),
                name.as_ref(),
                file.as_ref(),
            ]))
        };
        let has_number = |lun| device.to_string_lossy().ends_with(&format!(":{lun}"));
        match self {
            Self::Iscsi { iqn, lun } => {
                has_number(lun)
                    && class("iscsi_session", "session", "targetname").eq_ignore_ascii_case(iqn)
            }
            Self::Fc { targets, lun } => {
                let port = class("fc_transport", "target", "port_name");
                has_number(lun)
                    && targets.iter().any(|it| port.eq_ignore_ascii_case(&format!("0x{it}")))
            }
            // udev writes an NAA id with the digit 3 in front, and an EUI with 2.
            Self::Wwid(wwids) => {
                let own = read(device.join("wwid")).replace("naa.", "3").replace("eui.", "2");
                wwids.iter().any(|it| it.eq_ignore_ascii_case(&own))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn write(path: PathBuf, text: &str) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn add_disk(sys: &Path, name: &str, (target, lun): (u8, u8), wwid: &str) {
        let device = sys.join(format!("devices/host1/target1:0:{target}/1:0:{target}:{lun}"));
        write(device.join("wwid"), wwid);
        write(device.join("state"), "running\n");
        write(
            sys.join(format!("class/fc_transport/target1:0:{target}/port_name")),
            &format!("0x5a{target}\n"),
        );
        fs::create_dir_all(sys.join("block").join(name)).unwrap();
        symlink(device, sys.join("block").join(name).join("device")).unwrap();
    }

    #[test]
    fn an_fc_lun_is_found_by_its_port_or_its_id_and_never_among_different_disks() {
        let dir = tempfile::tempdir().unwrap();
        let sys = dir.path();
        add_disk(sys, "sda", (0, 11), "naa.60b");
        add_disk(sys, "sdb", (0, 1), "naa.60a");
        add_disk(sys, "sdc", (1, 1), "naa.60a");
        let both =
            || Lun::Fc { targets: vec!["5A0".into(), "5a1".into()], lun: 1 }.device(sys, |_| false);
        assert_eq!(both().unwrap(), "sdb");
        assert_eq!(Lun::Wwid(vec!["360a".into()]).device(sys, |it| it == "sdc").unwrap(), "sdc");
        assert_eq!(Lun::Wwid(vec!["360b".into()]).device(sys, |_| false).unwrap(), "sda");
        assert!(Lun::Fc { targets: vec!["5a2".into()], lun: 1 }.device(sys, |_| false).is_err());

        for disk in ["sdb", "sdc"] {
            write(sys.join(format!("block/{disk}/holders/dm-0")), "");
            write(sys.join(format!("block/dm-0/slaves/{disk}")), "");
        }
        assert!(both().unwrap_err().to_string().contains("not its multipath device"));
        write(sys.join("block/dm-0/dm/uuid"), "mpath-360a");
        assert_eq!(both().unwrap(), "dm-0");
        write(sys.join("block/sdc/device/wwid"), "naa.60c");
        assert!(both().unwrap_err().to_string().contains("several different disks"));
    }
}
