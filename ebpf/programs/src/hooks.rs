//! The hooks that name the mounts that change. Each has the name of its kernel function, after
//! `on_`.
//!
//! They filter on the mount's namespace, never the caller's, and so see what propagates. Most run
//! under the kernel's namespace lock, which statmount takes too: a watcher that hears of a change
//! early still sees it whole.

use core::ffi::c_void;

use aya_ebpf::bindings::{BPF_F_NO_PREALLOC, BPF_NOEXIST};
use aya_ebpf::helpers::generated::bpf_loop;
use aya_ebpf::macros::{fentry, fexit, map};
use aya_ebpf::maps::HashMap;
use aya_ebpf::programs::{FEntryContext, FExitContext};
use mountwarden_ebpf_events::{Mark, is_remount, kind, syscall};

use crate::kernel::{self, Mount, Namespace, Task};
use crate::{calls, report};

/// The most rounds that `bpf_loop` makes.
const LONGEST_WALK: u32 = 1 << 23;

/// Where mounts are named by address: the number that the watcher has given each watched mount, or
/// 0 for one that it has yet to see. The loader sets the size.
#[map]
static NUMBERS: HashMap<u64, u64> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);

/// Runs for the top of each tree that is attached, copies included. It takes the place of the next
/// hook where mounts are named by address.
#[fexit]
fn on_commit_tree(ctx: FExitContext) {
    let mount = Mount(ctx.arg(0));
    if mount.namespace().is_watched() {
        // It fails if the watcher has been quicker, which is as well.
        let _ = NUMBERS.insert(mount.0, 0, BPF_NOEXIST.into());
        name(kind::ADDED, mount);
    }
}

/// Runs for each mount of each tree that is attached, copies included.
#[fentry]
fn on_mnt_add_to_ns(ctx: FEntryContext) {
    if Namespace(ctx.arg(0)).is_watched() {
        name(kind::ADDED, Mount(ctx.arg(1)));
    }
}

/// Runs for the top of each tree that is unmounted, by a call or by its mount point's removal.
#[fentry]
fn on_umount_tree(ctx: FEntryContext) {
    name_if_watched(kind::REMOVED, Mount(ctx.arg(0)));
}

/// Leaves a list of all that an unmount takes with it, in every namespace.
#[fexit]
fn on_propagate_umount(ctx: FExitContext) {
    let head: u64 = ctx.arg(0);
    let mut walk = Walk { head, link: kernel::next_link(head) };
    // SAFETY: `step` takes a `Walk`, and this one outlives the loop.
    unsafe { bpf_loop(LONGEST_WALK, step as *mut c_void, (&raw mut walk).cast(), 0) };
    if walk.link != head {
        report::count_dropped();
    }
}

struct Walk {
    head: u64,
    link: u64,
}

/// Returns 1 to end the walk.
extern "C" fn step(_round: u64, walk: &mut Walk) -> u64 {
    if walk.link == walk.head || walk.link == 0 {
        return 1;
    }
    let mount = Mount::of_link(walk.link);
    if mount.namespace().is_watched() {
        name(kind::REMOVED, mount);
    }
    walk.link = kernel::next_link(walk.link);
    0
}

/// Runs for each new mount and each move. Only a moved mount is in a namespace already.
#[fentry]
fn on_attach_recursive_mnt(ctx: FEntryContext) {
    name_if_watched(kind::ATTACHED, Mount(ctx.arg(0)));
}

/// Before Linux 6.17 it also runs for each mount that is unmounted, once that has left its
/// namespace. That names removals without a walk, for which the older kernels have no loop.
#[fentry]
fn on_change_mnt_propagation(ctx: FEntryContext) {
    let mount = Mount(ctx.arg(0));
    if !kernel::by_address() || mount.namespace().0 != 0 {
        name_if_watched(kind::PROPAGATION, mount);
        return;
    }
    note(kind::REMOVED);
    // SAFETY: the pointer is to the map's value, which outlives this program's run.
    if let Some(number) = NUMBERS.get_ptr(mount.0).map(|number| unsafe { *number }) {
        let _ = NUMBERS.remove(mount.0);
        name_by(kind::REMOVED, number);
    }
}

/// Runs when a peer group's last member leaves, which gives its slaves another master.
#[fentry]
fn on_mnt_release_group_id(ctx: FEntryContext) {
    send(kind::GROUP, Mount(ctx.arg(0)).peer_group().into());
}

/// Runs when `mount` has resolved its target. Unlike the functions that remount, it is in another
/// file than its caller, and so is not inlined.
#[fentry]
fn on_security_sb_mount(ctx: FEntryContext) {
    if is_remount(ctx.arg(3)) {
        announce(Mount::of_path(ctx.arg(1)));
    }
}

#[fexit]
fn on_reconfigure_super(ctx: FExitContext) {
    note(kind::FILESYSTEM);
    send(kind::FILESYSTEM, kernel::device_of_context(ctx.arg(0)).into());
}

/// Ends each change to any namespace. The count lets the watcher check that it has missed none.
#[fentry]
fn on_namespace_unlock(_ctx: FEntryContext) {
    if let Some(watched) = Namespace::watched() {
        watched.take_census();
    }
}

/// Options change outside the namespace lock, so the call's return names the mount again.
#[inline(always)]
fn announce(mount: Mount) {
    if name_if_watched(kind::CHANGING, mount)
        && let Some(flight) = calls::current()
    {
        flight.subject = mount.id();
    }
}

#[inline(always)]
fn name_if_watched(kind: u32, mount: Mount) -> bool {
    note(kind);
    let watched = mount.namespace().is_watched();
    if watched {
        name(kind, mount);
    }
    watched
}

/// Records that a hook ran in this thread's call.
#[inline(always)]
fn note(kind: u32) {
    if let Some(flight) = calls::current() {
        flight.hooks |= kind;
    }
}

#[inline(always)]
fn name(kind: u32, mount: Mount) {
    name_by(kind, mount.id());
}

#[inline(always)]
fn name_by(kind: u32, subject: u64) {
    if let Some(flight) = calls::current() {
        flight.named = 1;
    }
    send(kind, subject);
}

#[inline(always)]
fn send(kind: u32, subject: u64) {
    let actor = match calls::current() {
        Some(flight) => flight.actor,
        None => Task::current().actor(syscall::NONE),
    };
    // These two are sent for every namespace, but a confined caller's are never the watched one's.
    if actor.confined == 0 || kind & (kind::FILESYSTEM | kind::GROUP) == 0 {
        report::send(&Mark { kind, reserved: 0, subject, actor });
    }
}
