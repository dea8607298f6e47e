//! A mount call's kind and flags, by name.

use mountwarden_mounts::{Arguments, Syscall};
use mountwarden_trace::Kind;
use nix::mount::{MntFlags, MsFlags};

pub(super) const FSCONFIG_CMD_RECONFIGURE: u64 = 7;
pub(super) const OPEN_TREE_CLONE: u64 = 1;
pub(super) const AT_RECURSIVE: u64 = 0x8000;

/// By their numbers.
const FSCONFIG: [&str; 9] = [
    "FSCONFIG_SET_FLAG",
    "FSCONFIG_SET_STRING",
    "FSCONFIG_SET_BINARY",
    "FSCONFIG_SET_PATH",
    "FSCONFIG_SET_PATH_EMPTY",
    "FSCONFIG_SET_FD",
    "FSCONFIG_CMD_CREATE",
    "FSCONFIG_CMD_RECONFIGURE",
    "FSCONFIG_CMD_CREATE_EXCL",
];
const FSPICK: [(u64, &str); 4] = [
    (1, "FSPICK_CLOEXEC"),
    (2, "FSPICK_SYMLINK_NOFOLLOW"),
    (4, "FSPICK_NO_AUTOMOUNT"),
    (8, "FSPICK_EMPTY_PATH"),
];
const OPEN_TREE: [(u64, &str); 2] =
    [(OPEN_TREE_CLONE, "OPEN_TREE_CLONE"), (0x8_0000, "OPEN_TREE_CLOEXEC")];
const AT: [(u64, &str); 4] = [
    (0x100, "AT_SYMLINK_NOFOLLOW"),
    (0x800, "AT_NO_AUTOMOUNT"),
    (0x1000, "AT_EMPTY_PATH"),
    (AT_RECURSIVE, "AT_RECURSIVE"),
];
const MOVE_MOUNT: [(u64, &str); 8] = [
    (0x1, "MOVE_MOUNT_F_SYMLINKS"),
    (0x2, "MOVE_MOUNT_F_AUTOMOUNTS"),
    (0x4, "MOVE_MOUNT_F_EMPTY_PATH"),
    (0x10, "MOVE_MOUNT_T_SYMLINKS"),
    (0x20, "MOVE_MOUNT_T_AUTOMOUNTS"),
    (0x40, "MOVE_MOUNT_T_EMPTY_PATH"),
    (0x100, "MOVE_MOUNT_SET_GROUP"),
    (0x200, "MOVE_MOUNT_BENEATH"),
];
const ATTRIBUTES: [(u64, &str); 9] = [
    (0x1, "MOUNT_ATTR_RDONLY"),
    (0x2, "MOUNT_ATTR_NOSUID"),
    (0x4, "MOUNT_ATTR_NODEV"),
    (0x8, "MOUNT_ATTR_NOEXEC"),
    (0x10, "MOUNT_ATTR_NOATIME"),
    (0x20, "MOUNT_ATTR_STRICTATIME"),
    (0x80, "MOUNT_ATTR_NODIRATIME"),
    (0x10_0000, "MOUNT_ATTR_IDMAP"),
    (0x20_0000, "MOUNT_ATTR_NOSYMFOLLOW"),
];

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
        (Syscall::MountSetattr | Syscall::Fspick, _) => Kind::Remount,
        (Syscall::Umount, _) => Kind::Umount,
        (Syscall::PivotRoot, _) => Kind::Move,
        _ => Kind::Mount,
    }
}

/// Names a call's flags, or `fsconfig`'s command.
pub(super) fn names(syscall: Syscall, flags: u64) -> Vec<String> {
    let names: Vec<&str> = match syscall {
        Syscall::Mount => of_mount(flags).iter_names().map(|(name, _)| name).collect(),
        Syscall::Umount => {
            MntFlags::from_bits_truncate(flags as i32).iter_names().map(|(name, _)| name).collect()
        }
        Syscall::Fsconfig => Vec::from_iter(FSCONFIG.get(flags as usize).copied()),
        Syscall::Fsopen => set_in(flags, &[(1, "FSOPEN_CLOEXEC")]).collect(),
        Syscall::Fsmount => set_in(flags, &[(1, "FSMOUNT_CLOEXEC")]).collect(),
        Syscall::Fspick => set_in(flags, &FSPICK).collect(),
        Syscall::OpenTree => set_in(flags, &OPEN_TREE).chain(set_in(flags, &AT)).collect(),
        Syscall::MountSetattr => set_in(flags, &AT).collect(),
        Syscall::MoveMount => set_in(flags, &MOVE_MOUNT).collect(),
        _ => Vec::new(),
    };
    names.into_iter().map(Into::into).collect()
}

/// Names what `fsmount` or `mount_setattr` sets, and with a `-` before it what the latter clears.
pub(super) fn attributes(arguments: &Arguments) -> impl Iterator<Item = String> {
    let cleared =
        set_in(arguments.cleared & !arguments.set, &ATTRIBUTES).map(|name| format!("-{name}"));
    let set = set_in(arguments.set, &ATTRIBUTES).map(String::from);
    set.chain(cleared).chain(names(Syscall::Mount, arguments.propagation))
}

fn set_in(flags: u64, names: &[(u64, &'static str)]) -> impl Iterator<Item = &'static str> {
    names.iter().filter(move |(flag, _)| flags & flag != 0).map(|&(_, name)| name)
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
