//! Chooses a QEMU that is sound for the guest.
//!
//! The kernel patches its own code to attach a probe. Before 8.1, QEMU may have another CPU go on
//! running the breakpoint that stood there meanwhile, and the guest dies with `Oops: int3`.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use super::{debian, text};

pub(super) const PROGRAM: &str = "qemu-system-x86_64";
const SOUND_SINCE: (u32, u32) = (8, 1);
/// Its QEMU runs with the libraries and firmware that bookworm's own brings.
const SUITE: &str = "bookworm-backports";

/// The machine's QEMU if it will do for that many CPUs, and else a later one, which this fetches.
pub(super) fn for_cpus(cpus: u32) -> Result<PathBuf> {
    if cpus == 1 || is_sound(Path::new(PROGRAM))? {
        return Ok(PROGRAM.into());
    }
    fetch().with_context(|| {
        let (major, minor) = SOUND_SINCE;
        format!("a guest with {cpus} CPUs needs QEMU {major}.{minor} or later: install that")
    })
}

fn fetch() -> Result<PathBuf> {
    let dir = crate::tools::dir().join("qemu");
    debian::unpack(&dir, SUITE, |_| Ok(vec!["qemu-system-x86".into()]))?;
    let program = dir.join("usr/bin").join(PROGRAM);
    ensure!(is_sound(&program)?, "that of Debian {SUITE} is too old");
    Ok(program)
}

fn is_sound(program: &Path) -> Result<bool> {
    let banner = text(Command::new(program).arg("--version"))?;
    let version = version(&banner).with_context(|| format!("QEMU gives no version: {banner:?}"))?;
    Ok(version >= SOUND_SINCE)
}

fn version(banner: &str) -> Option<(u32, u32)> {
    let mut numbers = banner.split_once("version ")?.1.split('.').map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_is_read_as_numbers() {
        let banner = "QEMU emulator version 10.0.2 (Debian 1:10.0.2+ds-2)\nCopyright";
        assert_eq!(version(banner), Some((10, 0)));
        assert_eq!(version("QEMU emulator version 7.2.22"), Some((7, 2)));
        assert_eq!(version("not found"), None);
    }
}
