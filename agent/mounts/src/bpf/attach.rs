//! Attaches the programs to their tracepoints and hooks.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};

use aya::programs::{KProbe, Program, ProgramError, TracePoint};
use aya::{Btf, Ebpf};
use aya_obj::btf::BtfKind;
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;

use super::Naming;
use super::lost_returns::LostReturns;
use crate::error::refused;
use crate::{CallProbes, EbpfError, Options, ReportedCalls, Syscall, sys};

/// The calls that can change a table.
const CHANGING: [Syscall; 6] = [
    Syscall::Mount,
    Syscall::Umount,
    Syscall::MoveMount,
    Syscall::MountSetattr,
    Syscall::Fsconfig,
    Syscall::PivotRoot,
];
/// The calls that give a descriptor for those.
const OPENING: [Syscall; 4] =
    [Syscall::Fsopen, Syscall::Fspick, Syscall::Fsmount, Syscall::OpenTree];

/// What starts the name of a system call's function.
const CALL_PREFIX: &str = if cfg!(target_arch = "aarch64") { "__arm64_sys_" } else { "__x64_sys_" };

/// What starts a hook's name, before that of its kernel function.
const HOOK_PREFIX: &str = "on_";

/// How the programs are attached to the calls.
pub(super) enum Probes {
    Fentry,
    Kprobes(LostReturns),
    /// `Ebpf` holds the links of the others, but not these.
    Tracepoints {
        _links: Vec<OwnedFd>,
    },
}

/// Attaches to the calls in the first way that the options allow, and with which the programs are
/// seen to run. A kprobe can attach and stay silent, as where ftrace is switched off.
pub(super) fn calls<'a>(
    ebpf: &mut Ebpf,
    options: &Options,
    types: &impl Fn() -> Result<&'a Btf, EbpfError>,
    see_them_run: &impl Fn() -> Result<(), EbpfError>,
) -> Result<Probes, EbpfError> {
    let mut calls = CHANGING.to_vec();
    if options.reported != ReportedCalls::Changes {
        calls.extend(OPENING);
    }
    let ways: [(&str, AtFunction, Probes); 2] = [
        ("fentry", fentry, Probes::Fentry),
        ("kprobes", kprobes, Probes::Kprobes(LostReturns::default())),
    ];
    let allowed = match options.calls {
        CallProbes::Tracepoints => 0,
        CallProbes::Fentry => 1,
        CallProbes::Auto => ways.len(),
    };
    let mut refusals = Vec::new();
    for (name, attach, probes) in ways.into_iter().take(allowed) {
        let attached = types().and_then(|btf| call_functions(ebpf, btf, &calls, attach));
        let Err(why) = attached.and_then(|()| see_them_run()) else {
            log::info!("tracing the mount calls with {name}");
            return Ok(probes);
        };
        refusals.push(format!("no {name}: {why}"));
        let of_calls = ebpf.programs_mut().filter(|(name, _)| !name.starts_with(HOOK_PREFIX));
        of_calls.for_each(|(_, program)| unload(program));
    }
    let _links = tracepoints(ebpf, &calls)?;
    see_them_run()?;
    if !refusals.is_empty() {
        log::info!("tracing the mount calls with tracepoints ({})", refusals.join("; "));
    }
    Ok(Probes::Tracepoints { _links })
}

/// Attaches to each call's return and then its entry, so that no call is left in flight forever.
///
/// aya's own attaching needs tracefs mounted where the caller can see it, so this does without.
fn tracepoints(ebpf: &mut Ebpf, calls: &[Syscall]) -> Result<Vec<OwnedFd>, EbpfError> {
    let tracefs = open_tracefs()?;
    let mut links = Vec::new();
    for &call in calls {
        for (edge, program) in [("exit", "exit_call".into()), ("enter", format!("enter_{call}"))] {
            let name = format!("syscalls/sys_{edge}_{call}");
            let id = match tracepoint_id(&tracefs, &name) {
                // Linux 5.12 added it.
                Err(error)
                    if error.kind() == ErrorKind::NotFound && call == Syscall::MountSetattr =>
                {
                    continue;
                }
                id => id.map_err(refused(format!("find the tracepoint {name}")))?,
            };
            let program = loaded(ebpf, &program).map_err(refused(format!("load {program}")))?;
            let link = sys::attach_to_tracepoint(id, program.as_fd()).map_err(io::Error::from);
            links.push(link.map_err(refused(format!("attach to the tracepoint {name}")))?);
        }
    }
    Ok(links)
}

fn loaded<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a impl AsFd, ProgramError> {
    let program: &mut TracePoint = program(ebpf, name)?.try_into()?;
    if program.fd().is_err() {
        program.load()?;
    }
    program.fd()
}

/// Uses a mounted tracefs, or else a detached one, which no namespace sees and which pins nothing.
fn open_tracefs() -> Result<OwnedFd, EbpfError> {
    let events = |tracefs: OwnedFd| {
        openat(tracefs, "events", OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty())
    };
    File::open("/sys/kernel/tracing/events").map(OwnedFd::from).or_else(|_| {
        let detached = sys::mount_detached(c"tracefs").and_then(events);
        detached.map_err(|errno| EbpfError::Tracefs(errno.desc().into()))
    })
}

fn tracepoint_id(events: &OwnedFd, name: &str) -> io::Result<u64> {
    let file = openat(events, format!("{name}/id").as_str(), OFlag::O_CLOEXEC, Mode::empty())?;
    io::read_to_string(File::from(file))?.trim().parse().map_err(io::Error::other)
}

/// The kernel's types, as aya needs them to find a function.
pub(super) fn types(btf: &[u8]) -> Result<Btf, EbpfError> {
    Btf::parse(btf, aya::Endianness::default()).map_err(|error| EbpfError::Btf(error.to_string()))
}

/// Attaches to the return and then the entry of a call's function, whose name it is given.
type AtFunction = fn(&mut Ebpf, &Btf, Syscall, &str) -> Result<(), ProgramError>;

/// As [`tracepoints`], at each call's own function.
fn call_functions(
    ebpf: &mut Ebpf,
    btf: &Btf,
    calls: &[Syscall],
    attach: AtFunction,
) -> Result<(), EbpfError> {
    for &call in calls {
        let function = format!("{CALL_PREFIX}{call}");
        let exists = btf.id_by_type_name_kind(&function, BtfKind::Func).is_ok();
        if exists || call != Syscall::MountSetattr {
            attach(ebpf, btf, call, &function).map_err(not_hooked(&function))?;
        }
    }
    Ok(())
}

fn fentry(ebpf: &mut Ebpf, btf: &Btf, call: Syscall, function: &str) -> Result<(), ProgramError> {
    for edge in ["after", "before"] {
        hook(program(ebpf, &format!("{edge}_{call}"))?, function, btf)?;
    }
    Ok(())
}

fn kprobes(ebpf: &mut Ebpf, _: &Btf, call: Syscall, function: &str) -> Result<(), ProgramError> {
    for name in ["probe_return", &format!("probe_{call}")] {
        let probe: &mut KProbe = program(ebpf, name)?.try_into()?;
        if probe.fd().is_err() {
            probe.load()?;
        }
        probe.attach(function, 0)?;
    }
    Ok(())
}

pub(super) fn program<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut Program, ProgramError> {
    ebpf.program_mut(name).ok_or(ProgramError::UnexpectedProgramType)
}

/// The maps have been made by now, so a denial is not for lack of privilege.
fn not_hooked(function: &str) -> impl FnOnce(ProgramError) -> EbpfError {
    move |error| match refused(format!("hook {function}"))(error) {
        EbpfError::Denied(action) => {
            EbpfError::Refused { action, cause: "the kernel does not permit it".into() }
        }
        other => other,
    }
}

/// Attaches every hook that this way of naming mounts needs, or none.
pub(super) fn hooks(ebpf: &mut Ebpf, btf: &Btf, naming: Naming) -> Result<(), EbpfError> {
    let is_needed = |function: &str| match function {
        "commit_tree" => naming == Naming::ByAddress,
        "mnt_add_to_ns" | "umount_tree" | "propagate_umount" => naming == Naming::ById,
        _ => true,
    };
    let attached = all_hooks(ebpf).filter(|(function, _)| is_needed(function)).try_for_each(
        |(function, program)| {
            let hooked = hook(program, function, btf).or_else(|error| match stand_in(function) {
                Some(other) => hook(program, other, btf).map_err(|_| error),
                None => Err(error),
            });
            hooked.map_err(not_hooked(function))
        },
    );
    if attached.is_err() {
        unhook(ebpf, |_| true);
    }
    attached
}

/// A function that takes the same mount at the same moment. gcc tends to leave only one of the two
/// whole, and clang the other.
fn stand_in(function: &str) -> Option<&'static str> {
    (function == "attach_recursive_mnt").then_some("make_visible")
}

/// Detaches from the functions that are `chosen`.
pub(super) fn unhook(ebpf: &mut Ebpf, chosen: impl Fn(&str) -> bool) {
    for (_, program) in all_hooks(ebpf).filter(|(function, _)| chosen(function)) {
        unload(program);
    }
}

fn unload(program: &mut Program) {
    // This fails only for one that is not loaded.
    let _ = match program {
        Program::FEntry(program) => program.unload(),
        Program::FExit(program) => program.unload(),
        Program::KProbe(program) => program.unload(),
        _ => Ok(()),
    };
}

/// In the order of their names, so that a kernel's refusal reads the same at each start.
fn all_hooks(ebpf: &mut Ebpf) -> impl Iterator<Item = (&str, &mut Program)> {
    let programs = ebpf.programs_mut();
    let hooks = programs.filter_map(|(name, hook)| Some((name.strip_prefix(HOOK_PREFIX)?, hook)));
    BTreeMap::from_iter(hooks).into_iter()
}

fn hook(program: &mut Program, function: &str, btf: &Btf) -> Result<(), ProgramError> {
    match program {
        Program::FEntry(entry) => entry.load(function, btf).and_then(|()| entry.attach().map(drop)),
        Program::FExit(exit) => exit.load(function, btf).and_then(|()| exit.attach().map(drop)),
        _ => Err(ProgramError::UnexpectedProgramType),
    }
}
