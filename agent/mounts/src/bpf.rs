//! The loaded kernel programs, and the reading of what they report.

mod attach;
mod btf;
mod lost_returns;
mod reader;
mod record;
mod settings;

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;
use std::{fs, io, thread};

use aya::maps::{Array, HashMap, Map, MapData, MapError, PerCpuArray, RingBuf};
use aya::{Ebpf, EbpfLoader};
use aya_log::EbpfLogger;
use mountwarden_ebpf_events::{Flight, GREETING, Losses, Watched, kind};
use nix::mount::{MntFlags, umount2};
use nix::poll::PollFlags;

use self::attach::Probes;
pub(crate) use self::btf::Btf;
pub(crate) use self::reader::MountReader;
pub(crate) use self::record::{CallId, Record, ReturnedCall, cause, device, id, string};
pub(crate) use self::settings::Naming;
use crate::error::refused;
use crate::sys::Pod;
use crate::{Call, EbpfError, Error, Options, procfs};

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../ebpf/mountwarden.bpf.o");

const HANDSHAKE_ATTEMPTS: usize = 20;
/// How many mounts can be named by address. That is more than the default of `fs.mount-max`.
const MOST_ADDRESSES: u32 = 1 << 17;

/// The programs, attached until this is dropped.
pub(crate) struct BpfPrograms {
    probes: Probes,
    ebpf: Ebpf,
    ring: RingBuf<MapData>,
    ring_bytes: usize,
    log: EbpfLogger<&'static dyn log::Log>,
    watched: Array<MapData, Pod<Watched>>,
    in_flight: HashMap<MapData, u32, Pod<Flight>>,
    losses: PerCpuArray<MapData, Pod<Losses>>,
    lost: Losses,
    events: u64,
    /// The calls that were drained, and that no follower needs.
    other_calls: Vec<Call>,
}

/// What the programs reported since they were last asked.
pub(crate) struct Batch {
    /// Whether records were dropped.
    pub(crate) gap: bool,
    pub(crate) records: Vec<Record>,
    /// Whether more keep coming, for which the ring buffer will not wake anyone.
    pub(crate) more: bool,
}

impl BpfPrograms {
    /// Attaches to the calls, for the calling thread's namespace, and to the hooks if they
    /// are wanted. The second result says how the latter went.
    pub(crate) fn attach(
        options: &Options,
        hooks: Result<Naming, EbpfError>,
    ) -> Result<(Self, Result<Naming, EbpfError>), EbpfError> {
        let btf = fs::read("/sys/kernel/btf/vmlinux");
        let btf = btf.map_err(|error| EbpfError::Btf(error.to_string()))?;
        // aya rounds up to whole pages.
        let ring_bytes = options.ring_bytes.clamp(1 << 12, 1 << 30).next_power_of_two();
        let load = |hooks| {
            let settings = settings::gather(&btf, options.reported, hooks)?;
            EbpfLoader::new()
                .btf(None)
                .override_global("SETTINGS", &Pod(settings), true)
                .map_max_entries("EVENTS", ring_bytes)
                .map_max_entries(
                    "NUMBERS",
                    if settings.by_address == 0 { 1 } else { MOST_ADDRESSES },
                )
                .load(OBJECT)
                .map_err(refused("create BPF maps"))
        };
        // The hooks need fields that a kernel may lack, and before Linux 5.11 more locked memory.
        let (mut ebpf, hooks) = match hooks.clone().and_then(|it| load(Some(it))) {
            Ok(ebpf) => (ebpf, hooks),
            Err(why) => (load(None)?, Err(why)),
        };
        let types = LazyCell::new(|| attach::types(&btf));
        let types = || types.as_ref().map_err(Clone::clone);
        let hooks = hooks.and_then(|it| attach::hooks(&mut ebpf, types()?, it).map(|()| it));
        let watched = take_map(&mut ebpf, "WATCHED")?;
        let programs = Self {
            probes: attach::calls(&mut ebpf, options, &types, &|| handshake(&watched))?,
            ring: take_map(&mut ebpf, "EVENTS")?,
            ring_bytes: (ring_bytes as usize).max(1 << 16),
            log: EbpfLogger::init(&mut ebpf).map_err(refused("open the programs' log"))?,
            watched,
            in_flight: take_map(&mut ebpf, "FLIGHTS")?,
            losses: take_map(&mut ebpf, "LOSSES")?,
            lost: Losses::default(),
            events: 0,
            other_calls: Vec::new(),
            ebpf,
        };
        Ok((programs, hooks))
    }

    /// Loads the programs that describe mounts. It can be called once.
    pub(crate) fn mount_reader(&mut self) -> Result<MountReader, EbpfError> {
        MountReader::load(&mut self.ebpf)
    }

    /// Detaches the hooks, and leaves the calls traced.
    pub(crate) fn unhook(&mut self) {
        attach::unhook(&mut self.ebpf, |_| true);
    }

    /// The descriptors that wake when there is something to drain.
    pub(crate) fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.ring.as_fd(), self.log.as_fd()]
    }

    /// How many mounts the namespace has, by the hooks' count.
    pub(crate) fn mount_count(&self) -> Result<u64, Error> {
        Ok(self.watched.get(&0, 0).map_err(unreadable)?.0.mounts)
    }

    /// Takes at least every record that was sent before this call.
    pub(crate) fn drain(&mut self) -> Result<Batch, Error> {
        self.log.flush();
        let mut gap = self.count_losses()?;
        if let Probes::Kprobes(lost_returns) = &mut self.probes {
            gap |= lost_returns.clear(&mut self.in_flight);
        }
        let mut batch = Batch { gap, records: Vec::new(), more: true };
        // Once a whole ring's worth is taken, the rest is newer than this call.
        let mut taken = 0;
        while batch.more && taken <= self.ring_bytes {
            let Some((size, record)) =
                self.ring.next().map(|item| (item.len(), Record::decode(&item)))
            else {
                batch.more = self.wait_for_writer()?;
                continue;
            };
            taken += size;
            self.events += 1;
            match record {
                Some(Record::Call(call)) if call.wire.kind == kind::OTHER_CALL => {
                    self.other_calls.push((*call).into());
                }
                Some(record) => batch.records.push(record),
                None => batch.gap = true,
            }
        }
        Ok(batch)
    }

    /// Takes the calls that [`Self::drain`] has met, and that only [`Options::reported`] asks for.
    pub(crate) fn take_other_calls(&mut self) -> Vec<Call> {
        std::mem::take(&mut self.other_calls)
    }

    /// A record that another CPU is still writing hides the finished ones behind it.
    fn wait_for_writer(&self) -> Result<bool, Error> {
        let unread = procfs::is_ready(self.ring.as_fd(), PollFlags::POLLIN);
        let unread = unread.map_err(Error::io("poll the ring buffer"))?;
        if unread {
            thread::yield_now();
        }
        Ok(unread)
    }

    /// Returns whether records were dropped since the last count.
    fn count_losses(&mut self) -> Result<bool, Error> {
        let cpus = self.losses.get(&0, 0).map_err(unreadable)?;
        let dropped = cpus.iter().map(|cpu| cpu.0.dropped).sum();
        let skipped = cpus.iter().map(|cpu| cpu.0.skipped).sum();
        Ok(std::mem::replace(&mut self.lost, Losses { dropped, skipped }).dropped != dropped)
    }

    /// The calls, in any namespace, that have not returned. One that does so meanwhile may be
    /// missed or repeated.
    pub(crate) fn in_flight(&self) -> Vec<Flight> {
        let flights = self.in_flight.iter().take(256).flatten().map(|(_, flight)| flight.0);
        let has_returned = |it: &Flight| {
            matches!(self.probes, Probes::Kprobes(_)) && lost_returns::has_returned(it)
        };
        flights.filter(|flight| !flight.opens() && !has_returned(flight)).collect()
    }

    /// The calls in flight of these threads, as the watcher's PID namespace numbers them.
    pub(crate) fn in_flight_of(&self, threads: impl Iterator<Item = u32>) -> Vec<Flight> {
        // The map goes by the first PID namespace's numbers, which mostly are the watcher's too.
        let find = |tid| self.in_flight.get(&tid, 0).ok().filter(|it| it.0.actor.tid == tid);
        let found = BTreeSet::from_iter(threads).into_iter().map(|tid| Some(find(tid)?.0));
        found.collect::<Option<_>>().unwrap_or_else(|| self.in_flight())
    }

    pub(crate) fn lost(&self) -> Losses {
        self.lost
    }

    pub(crate) fn events(&self) -> u64 {
        self.events
    }

    /// Makes a hook as silent as if the compiler had inlined its function.
    #[cfg(test)]
    pub(crate) fn silence(&mut self, function: &str) {
        attach::unhook(&mut self.ebpf, |hooked| hooked == function);
    }
}

/// Identifies our namespace to the programs with a call that can only fail, and checks that
/// they ran.
///
/// The kernel skips a program while the same CPU has another run of it, or a map operation,
/// preempted. So one miss shows nothing.
fn handshake(watched: &Array<MapData, Pod<Watched>>) -> Result<(), EbpfError> {
    for _ in 0..HANDSHAKE_ATTEMPTS {
        let _ = umount2("", MntFlags::from_bits_retain(GREETING.cast_signed()));
        if watched.get(&0, 0).map_err(refused("read a BPF map"))?.0.address != 0 {
            return Ok(());
        }
        thread::sleep(Duration::from_millis(10));
    }
    Err(EbpfError::Refused {
        action: "trace the mount calls".into(),
        cause: "the programs did not see a test call of umount2, which seccomp may block".into(),
    })
}

fn take_map<T: TryFrom<Map, Error = MapError>>(
    ebpf: &mut Ebpf,
    name: &str,
) -> Result<T, EbpfError> {
    let map = ebpf.take_map(name).ok_or_else(|| MapError::InvalidName { name: name.into() });
    map.and_then(T::try_from).map_err(refused(format!("open the map {name}")))
}

fn unreadable(error: MapError) -> Error {
    Error::io("read a BPF map")(io::Error::other(error))
}
