//! A volume's directory under `volume-subpaths`.
//!
//! kubelet replaces each `/` in a volume's name with `~` under `volumes`, but not here. Only two
//! kinds of name have slashes, both of inline volumes that were migrated to CSI: an azureDisk is
//! named by its URI, and a vsphereVolume by its driver and the path of its `.vmdk` file.

/// Splits the names below `volume-subpaths` into the volume's escaped name and the remaining names.
pub(super) fn split_volume<'a>(names: &'a [&'a str]) -> Option<(String, &'a [&'a str])> {
    let (prefix, length) = match names {
        [first, _, _, _, providers, _, disks, _, ..]
            if [(first, "subscriptions"), (providers, "providers"), (disks, "disks")]
                .iter()
                .all(|(name, word)| name.eq_ignore_ascii_case(word)) =>
        {
            ("~", 8)
        }
        [first, ..] if first.starts_with("csi.vsphere.vmware.com-[") => {
            ("", names.iter().position(|name| name.ends_with(".vmdk")).unwrap_or(0) + 1)
        }
        _ => ("", 1),
    };
    let (volume, rest) = names.split_at_checked(length)?;
    let is_plain = |name: &&str| !matches!(*name, "" | "." | "..");
    volume.iter().all(is_plain).then(|| (format!("{prefix}{}", volume.join("~")), rest))
}

/// The inverse of [`split_volume`]: the nested directories that stand for an escaped name.
pub(super) fn volume_dirs(escaped: &str) -> Vec<&str> {
    let names = Vec::from_iter(escaped.trim_start_matches('~').split('~'));
    match split_volume(&names) {
        Some((name, [])) if name == escaped => names,
        _ => vec![escaped],
    }
}
