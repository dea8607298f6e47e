//! Detects a kubelet that runs on a root. kubelet takes no lock, so this looks for its socket and
//! its process.

use std::{
    ffi::OsStr,
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{Mode, OFlags, ResolveFlags, fstat, open, openat, openat2},
    io::Errno,
    net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType},
};

use crate::{
    dir::{Dir, Identity},
    error::Kubelet,
    layout::KUBELET_SOCKET,
    lookup::proc_path,
};

const DEFAULT_ROOT: &[u8] = b"/var/lib/kubelet";

pub(crate) fn find(root: &Dir) -> Option<Kubelet> {
    if listens(root).unwrap_or(false) {
        return Some(Kubelet::Socket);
    }
    let root = root.identity().ok()?;
    fs::read_dir("/proc")
        .ok()?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .find(|&pid| kubelet_root(pid) == Some(root))
        .map(Kubelet::Process)
}

/// The socket's file outlives a crash, so only a connection counts.
fn listens(root: &Dir) -> rustix::io::Result<bool> {
    // The root's own path may be too long for an address.
    let address = SocketAddrUnix::new(proc_path(root).join(KUBELET_SOCKET))?;
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    // A listener that is too busy to accept is still there.
    Ok(matches!(net::connect(&socket, &address), Ok(()) | Err(Errno::AGAIN)))
}

/// The root directory of a process, if that is a kubelet.
fn kubelet_root(pid: u32) -> Option<Identity> {
    let process = PathBuf::from(format!("/proc/{pid}"));
    let stat = fs::read(process.join("stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let (name, state) = stat.split_once(" (")?.1.rsplit_once(") ")?;
    // Reading the arguments of a process that is stuck on a dead mount can get stuck too.
    if name != "kubelet" && state.starts_with('D') {
        return None;
    }
    let command = fs::read(process.join("cmdline")).ok()?;
    let mut args = command.split(|&byte| byte == 0);
    let program = Path::new(OsStr::from_bytes(args.next()?)).file_name()?;
    if name != "kubelet" && program != "kubelet" {
        return None;
    }
    let dir = fs::read_link(process.join("cwd")).unwrap_or_default().join(root_argument(args));
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let view = open(process.join("root"), flags, Mode::empty());
    let view = view.or_else(|_| open("/", flags, Mode::empty())).ok()?;
    let root = match openat2(&view, &dir, flags, Mode::empty(), ResolveFlags::IN_ROOT) {
        Err(Errno::NOSYS) => {
            openat(view, dir.strip_prefix("/").unwrap_or(&dir), flags, Mode::empty())
        }
        opened => opened,
    };
    let stat = fstat(root.ok()?).ok()?;
    Some((stat.st_dev, stat.st_ino))
}

fn root_argument<'a>(mut args: impl Iterator<Item = &'a [u8]>) -> &'a Path {
    let mut root = DEFAULT_ROOT;
    while let Some(arg) = args.next() {
        match arg.strip_prefix(b"--root-dir").or_else(|| arg.strip_prefix(b"--root_dir")) {
            Some([]) => root = args.next().unwrap_or(root),
            Some([b'=', value @ ..]) => root = value,
            _ => {}
        }
    }
    Path::new(OsStr::from_bytes(root))
}
