//! Runs the node's own programs: `mount`, with its helpers, and FlexVolume drivers.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{Read, Seek},
    path::Path,
    process::{Command, Stdio},
};

use mountwarden_mounts::{Mount, mountinfo};
use nix::sched::{CloneFlags, setns};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::error::{Doing, Result, refuse};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// How much of a program's output is read.
const OUTPUT_LIMIT: u64 = 64 << 10;

/// Leaves the agent's pod for the node. A network mount belongs to the network namespace that it was
/// made in, and would hang once the pod had gone.
pub(super) fn enter_node() -> Result<()> {
    let open = |name| File::open(format!("/proc/1/ns/{name}")).doing("open the node's namespaces");
    let (network, mounts) = (open("net")?, open("mnt")?);
    setns(network, CloneFlags::CLONE_NEWNET).doing("enter the node's network namespace")?;
    // The agent's image has no `mount`. With --mount-namespace, it is in kubelet's namespace already.
    if PATH.split(':').any(|dir| Path::new(dir).join("mount").exists()) {
        return Ok(());
    }
    setns(mounts, CloneFlags::CLONE_NEWNS).doing("enter the node's mount namespace")
}

/// Returns whether the program succeeded, and all that it printed.
pub(super) fn run(program: impl AsRef<OsStr>, args: &[&OsStr]) -> Result<(bool, String)> {
    let work = || {
        // A daemon that the program leaves behind would keep a pipe open.
        let mut output = File::from(memfd_create("output", MemfdFlags::CLOEXEC)?);
        let mut command = Command::new(&program);
        command.args(args).env("PATH", PATH).stdin(Stdio::null());
        let status = command.stdout(output.try_clone()?).stderr(output.try_clone()?).status()?;
        let mut bytes = Vec::new();
        output.rewind()?;
        output.take(OUTPUT_LIMIT).read_to_end(&mut bytes)?;
        std::io::Result::Ok((status.success(), String::from_utf8_lossy(&bytes).trim().to_owned()))
    };
    work().doing(format_args!("run {:?}", program.as_ref()))
}

/// An empty `fs_type` leaves the type to `mount`.
pub(super) fn mount(source: &OsStr, at: &Path, fs_type: &str, options: &[String]) -> Result<()> {
    let options = options.join(",");
    let given =
        [("-t", fs_type), ("-o", &options)].into_iter().filter(|(_, value)| !value.is_empty());
    let mut args = Vec::from_iter(given.flat_map(|(flag, value)| [flag, value]).map(OsStr::new));
    args.extend(["--".as_ref(), source, at.as_os_str()]);
    match run("mount", &args)? {
        (true, _) => Ok(()),
        (false, output) => refuse(format!("mount failed: {output}")),
    }
}

pub(super) fn mount_table() -> Result<Vec<Mount>> {
    let table = fs::read("/proc/self/mountinfo").doing("read mountinfo")?;
    mountinfo::parse(&table).doing("read mountinfo")
}
