//! A mount call's kind and flags, by name.

use mountwarden_mounts::Syscall;
use mountwarden_trace::Kind;
use nix::mount::{MntFlags, MsFlags};

const FSCONFIG_CMD_RECONFIGURE: u64 = 7;
const AT_RECURSIVE: u64 = 0x8000;
const MOVE_MOUNT_BENEATH: u64 = 0x200;

/// Old programs put a magic number in the upper half.
fn of_mount(flags: u64) -> MsFlags {
    MsFlags::from_bits_truncate(if flags >> 16 == 0xc0ed { flags & 0xffff } else { flags })
}

/// `move_mount` counts as a mount here. Only its effect tells a move.
pub(super) fn kind(syscall: Syscall, flags: u64) -> Kind {
    let propagation =
        MsFlags::MS_SHARED | MsFlags::MS_PRIVATE | MsFlags::MS_SLAVE | MsFlags::MS_UNBINDABLE;
    match (syscall, of_mount(flags)) {
        (Syscall::Mount, flags) if flags.contains(MsFlags::MS_REMOUNT) => Kind::Remount,
        (Syscall::Mount, flags) if flags.contains(MsFlags::MS_BIND) => Kind::Mount,
        (Syscall::Mount, flags) if flags.intersects(propagation) => Kind::Remount,
        (Syscall::Mount, flags) if flags.contains(MsFlags::MS_MOVE) => Kind::Move,
        (Syscall::Fsconfig, _) if flags == FSCONFIG_CMD_RECONFIGURE => Kind::Remount,
        (Syscall::MountSetattr, _) => Kind::Remount,
        (Syscall::Umount, _) => Kind::Umount,
        (Syscall::PivotRoot, _) => Kind::Move,
        _ => Kind::Mount,
    }
}

/// Names the flags that say what is done, and omits those that say how a path is looked up.
pub(super) fn names(syscall: Syscall, flags: u64) -> Vec<String> {
    let names: Vec<&str> = match syscall {
        Syscall::Mount => of_mount(flags).iter_names().map(|(name, _)| name).collect(),
        Syscall::Umount => {
            MntFlags::from_bits_truncate(flags as i32).iter_names().map(|(name, _)| name).collect()
        }
        Syscall::MountSetattr if flags & AT_RECURSIVE != 0 => vec!["AT_RECURSIVE"],
        Syscall::MoveMount if flags & MOVE_MOUNT_BENEATH != 0 => vec!["MOVE_MOUNT_BENEATH"],
        _ => Vec::new(),
    };
    names.into_iter().map(Into::into).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_system_call_is_four_kinds_by_its_flags() {
        let of = |flags: MsFlags| kind(Syscall::Mount, flags.bits());
        assert_eq!(of(MsFlags::MS_BIND | MsFlags::MS_REC | MsFlags::MS_SLAVE), Kind::Mount);
        assert_eq!(of(MsFlags::MS_BIND | MsFlags::MS_REMOUNT), Kind::Remount);
        assert_eq!(of(MsFlags::MS_SHARED), Kind::Remount);
        assert_eq!(of(MsFlags::MS_MOVE), Kind::Move);
        assert_eq!(kind(Syscall::Mount, 0xc0ed_0001), Kind::Mount);
        assert_eq!(names(Syscall::Mount, 0xc0ed_0001), ["MS_RDONLY"]);
    }
}
