//! The parsers of what the kernel says.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

use mountwarden_mounts::{Mount, fuzzing, mountinfo};

use crate::{Target, contains, texts};

/// No line is skipped, and what was read is read again from the kernel's spelling of it.
pub(crate) const MOUNTINFO: Target = Target {
    name: "mountinfo",
    check: |input| {
        let lines: Vec<_> = input.split(|&byte| byte == b'\n').collect();
        let mounts = match mountinfo::parse(input) {
            Ok(mounts) => mounts,
            Err(error) => {
                assert!(mountinfo::parse(lines[error.line - 1]).is_err(), "{error} is a good line");
                return false;
            }
        };
        assert_eq!(mounts.len(), lines.iter().filter(|line| !line.is_empty()).count());
        let table: Vec<_> = mounts.iter().flat_map(line).collect();
        let again = mountinfo::parse(&table).expect("the kernel's spelling parses");
        assert_eq!(again.iter().flat_map(line).collect::<Vec<_>>(), table);
        assert_eq!(again, mounts);
        true
    },
    samples: || {
        texts(&[
            "36 35 98:0 /a//deleted /m\\040n rw,noatime shared:1 master:2 - ext4 /dev/sda rw,a=b c\n",
            "7 7 0:5 / / ro unbindable novel:x - fuse.x  ro\n8 7 0:6 / /\\134 rw - tmpfs t rw\n",
        ])
    },
};

fn line(mount: &Mount) -> Vec<u8> {
    let escape = |name: &OsStr| -> Vec<u8> {
        let one = |&byte: &u8| match byte {
            b' ' | b'\t' | b'\n' | b'\\' => format!("\\{byte:03o}").into_bytes(),
            _ => vec![byte],
        };
        name.as_bytes().iter().flat_map(one).collect()
    };
    let Mount { id, parent_id, device: (major, minor), options, propagation, .. } = mount;
    let mut fields = vec![format!("{id} {parent_id} {major}:{minor}").into_bytes()];
    fields.extend([&mount.root, &mount.target].map(|path| escape(path.as_os_str())));
    fields.push(options.clone().into());
    fields.extend(propagation.shared.map(|group| format!("shared:{group}").into()));
    fields.extend(propagation.master.map(|group| format!("master:{group}").into()));
    fields.extend(propagation.unbindable.then(|| "unbindable".into()));
    fields.push("-".into());
    fields.extend([&mount.fstype, &mount.source, &mount.super_options].map(|name| escape(name)));
    [fields.join(&b' '), vec![b'\n']].concat()
}

// Byte offsets in `struct statmount`, from `linux/mount.h`.
const MASK: usize = 8;
const DEVICE: usize = 16;
const OLD_IDS: usize = 56;
const MOUNT_POINT: usize = 108;
const STRINGS: usize = 512;

/// Each field comes from its place in the reply, and each name is a whole string of it.
pub(crate) const STATMOUNT: Target = Target {
    name: "statmount",
    check: |input| {
        let Some(mount) = fuzzing::statmount_reply(input) else { return false };
        let pair = |at| (word(input, at), word(input, at + 4));
        assert_eq!((mount.id, mount.parent_id), (pair(OLD_IDS).0.into(), pair(OLD_IDS).1.into()));
        assert_eq!(mount.device, pair(DEVICE));
        let ended = |name: &OsStr| [name.as_bytes(), b"\0"].concat();
        let target = &input[STRINGS + word(input, MOUNT_POINT) as usize..];
        assert!(target.starts_with(&ended(mount.target.as_os_str())));
        for name in [mount.target.as_os_str(), mount.root.as_os_str(), &mount.source] {
            assert!(!name.as_bytes().contains(&0) && contains(&input[STRINGS..], &ended(name)));
        }
        assert_eq!(mountinfo::parse(&line(&mount)), Ok(vec![mount]), "mountinfo could say it too");
        true
    },
    samples: || {
        let mut reply = vec![0; STRINGS];
        for (at, value) in [(MASK, 0x3ff), (DEVICE, 7), (OLD_IDS, 42), (MOUNT_POINT, 6_u32)] {
            reply[at..at + 4].copy_from_slice(&value.to_ne_bytes());
        }
        vec![[&reply[..], b"a\\054\0/mnt/a b\0"].concat()]
    },
};

const CALL: u32 = 1;
const OTHER_CALL: u32 = 1 << 8;
const CALL_SIZE: usize = 216;
const MARK_SIZE: usize = 104;

/// A record is taken exactly if it is whole, and a call's path keeps every byte.
pub(crate) const RING: Target = Target {
    name: "ring",
    check: |input| {
        let is_call = input.len() >= 4 && word(input, 0) & (CALL | OTHER_CALL) != 0;
        let (size, actor) = if is_call { (CALL_SIZE, 48) } else { (MARK_SIZE, 16) };
        let record = fuzzing::ring_record(input);
        assert_eq!(record.is_some(), input.len() >= size);
        let Some((cause, call)) = record else { return false };
        assert_eq!(cause.pid.unwrap_or(0), word(input, actor + 4));
        let comm = input[actor + 56..actor + 72].iter().copied().take_while(|&byte| byte != 0);
        assert_eq!(cause.comm.as_bytes(), comm.collect::<Vec<_>>());
        let path = call.as_ref().map(|call| call.path.as_os_str().as_bytes());
        assert_eq!(path, input[size..].split(|&byte| byte == 0).next().filter(|_| is_call));
        true
    },
    samples: || {
        let record = |kind: u32, size| [&kind.to_ne_bytes()[..], &vec![b'm'; size - 4]].concat();
        vec![record(CALL, CALL_SIZE + 9), record(2, MARK_SIZE)]
    },
};

/// An answer rests on names that the data holds, and on nothing past its sections.
pub(crate) const BTF: Target = Target {
    name: "btf",
    check: |input| {
        let longer = [input, b"s\0b\0"].concat();
        let offsets = ["s.a", "s.b", "s.a.b"].map(|path| {
            let offset = fuzzing::btf_offset(input, path)?;
            assert_eq!(fuzzing::btf_offset(&longer, path), Some(offset));
            assert!(path.split('.').all(|name| contains(input, format!("{name}\0").as_bytes())));
            Some(offset)
        });
        offsets.iter().any(Option::is_some)
    },
    // `int`, `union { int b; }`, and `struct s { int a; union { int b; }; }`.
    samples: || {
        let types = [
            &[0, 1 << 24, 4, 32][..],
            &[0, (5 << 24) | 1, 4, 5, 1, 0],
            &[1, (4 << 24) | 2, 8, 3, 1, 0, 0, 2, 32],
        ]
        .concat();
        let (size, strings) = (4 * types.len() as u32, b"\0s\0a\0b\0");
        let words = [24, 0, size, size, strings.len() as u32].into_iter().chain(types);
        let start = 0xeb9f_u16.to_ne_bytes().into_iter().chain([1, 0]);
        vec![start.chain(words.flat_map(u32::to_ne_bytes)).chain(*strings).collect()]
    },
};

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_ne_bytes(*bytes[at..].first_chunk().expect("what was accepted is long enough"))
}
