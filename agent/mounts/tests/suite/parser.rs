//! The mountinfo parser, on what kernels write and on anything at all.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use mountwarden_mounts::mountinfo::parse;
use mountwarden_mounts::{Mount, Propagation};
use proptest::collection::vec;
use proptest::prelude::*;

fn one(line: &[u8]) -> Mount {
    let [mount] = parse(line).unwrap().try_into().unwrap();
    mount
}

#[test]
fn a_line_gives_each_field() {
    let mount = one(b"41 7 8:2 /a\\040b//deleted /m\\134\xff rw,nodev shared:3 new:1 master:9 - fuse.x s\\011 rw,k=v\n");
    let expected = Mount {
        id: 41,
        parent_id: 7,
        device: (8, 2),
        root: "/a b//deleted".into(),
        target: OsStr::from_bytes(b"/m\\\xff").into(),
        options: "rw,nodev".into(),
        propagation: Propagation { shared: Some(3), master: Some(9), unbindable: false },
        fstype: "fuse.x".into(),
        source: "s\t".into(),
        super_options: "rw,k=v".into(),
    };
    assert_eq!(mount, expected);
    assert_eq!(mount.root.as_os_str(), "/a b//deleted");
}

#[test]
fn a_source_may_be_empty_or_a_dash() {
    assert_eq!(one(b"1 1 0:1 / / rw - tmpfs  rw").source, "");
    assert_eq!(one(b"1 1 0:1 / / rw - tmpfs - rw").source, "-");
}

#[test]
fn stray_spaces_stay_in_the_options() {
    let mount = one(b"1 1 0:1 / / rw - cifs //h/s rw,unc=\\\\h\\My Share - x,v=3");
    assert_eq!(mount.super_options, "rw,unc=\\\\h\\My Share - x,v=3");
}

#[test]
fn an_error_names_its_line_and_field() {
    let error = |text: &[u8]| parse(text).unwrap_err().to_string();
    assert_eq!(error(b"1 1 0:1 / / rw - t s rw\n2 1 0 / /"), "line 2 has no valid device number");
    assert_eq!(error(b"1 1 0:1 / / rw shared:1"), "line 1 has no valid separator");
    assert_eq!(error(b"1 1 0:1 / / rw - t s"), "line 1 has no valid filesystem options");
}

fn name() -> impl Strategy<Value = OsString> {
    let byte = prop_oneof![1..=255_u8, proptest::sample::select(&b" \t\n\\#-/0147"[..])];
    vec(byte, 0..12).prop_map(OsString::from_vec)
}

prop_compose! {
    fn mount()(
        (id, parent_id, device, shared, master, unbindable) in any::<(u64, u64, (u32, u32), Option<u64>, Option<u64>, bool)>(),
        [root, target, fstype, source, super_options] in [name(), name(), name(), name(), name()],
        options in "r[ow](,[a-z]{1,8}){0,3}",
    ) -> Mount {
        let (root, target) = (root.into(), target.into());
        let propagation = Propagation { shared, master, unbindable };
        Mount { id, parent_id, device, root, target, options, propagation, fstype, source, super_options }
    }
}

/// Writes a line as the kernel does, with an optional field from its future.
fn line(mount: &Mount) -> Vec<u8> {
    let escape = |name: &OsStr| -> Vec<u8> {
        let one = |&byte: &u8| match byte {
            b' ' | b'\t' | b'\n' | b'\\' | b'#' => format!("\\{byte:03o}").into_bytes(),
            _ => vec![byte],
        };
        name.as_bytes().iter().flat_map(one).collect()
    };
    let Mount { id, parent_id, device: (major, minor), options, propagation, .. } = mount;
    let mut fields = vec![format!("{id} {parent_id} {major}:{minor}").into_bytes()];
    fields.extend([&mount.root, &mount.target].map(|path| escape(path.as_os_str())));
    fields.push(options.clone().into());
    fields.extend(propagation.shared.map(|group| format!("shared:{group}").into()));
    fields
        .extend(propagation.master.map(|group| format!("master:{group} propagate_from:1").into()));
    fields.extend(propagation.unbindable.then(|| "unbindable".into()));
    fields.push("novel:x -".into());
    fields.extend([&mount.fstype, &mount.source, &mount.super_options].map(|name| escape(name)));
    [fields.join(&b' '), vec![b'\n']].concat()
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn what_a_kernel_writes_is_read_back_byte_for_byte(mounts in vec(mount(), 0..5)) {
        let text: Vec<u8> = mounts.iter().flat_map(line).collect();
        let parsed = parse(&text).unwrap();
        // Paths compare by their components, so the lines are compared too.
        prop_assert_eq!(parsed.iter().flat_map(line).collect::<Vec<_>>(), text);
        prop_assert_eq!(parsed, mounts);
    }

    #[test]
    fn a_damaged_table_is_refused_or_loses_no_line(mount in mount(), at: usize, noise in vec(any::<u8>(), 0..20)) {
        let mut text = line(&mount);
        let at = at % text.len();
        text.splice(at..=at, noise);
        let lines = text.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()).count();
        prop_assert!(parse(&text).map_or(true, |mounts| mounts.len() == lines));
    }
}
