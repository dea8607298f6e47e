//! Runs the programs that read mounts and dentries, and keeps the hooks' list of known mounts.

use std::ffi::OsStr;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use aya::Ebpf;
use aya::maps::{Array, HashMap, MapData, MapError};
use aya::programs::{ProgramError, ProgramFd, RawTracePoint};
use mountwarden_ebpf_events::rows::{Names, Row};

use super::{attach, take_map, unreadable};
use crate::error::refused;
use crate::sys::{self, Pod};
use crate::{EbpfError, Error};

/// How many runs one path may take. Only a walk through freed dentries can go on for longer.
const MOST_RUNS: usize = 4096;

pub(crate) struct MountReader {
    describe_mount: ProgramFd,
    name_dentries: ProgramFd,
    row: Array<MapData, Pod<Row>>,
    names: Array<MapData, Pod<Names>>,
    /// Each known mount's number, by its address. A hook takes a mount out when it is unmounted.
    numbers: HashMap<MapData, u64, u64>,
}

impl MountReader {
    pub(super) fn load(ebpf: &mut Ebpf) -> Result<Self, EbpfError> {
        let mut load = |name: &str| {
            let program: &mut RawTracePoint = attach::program(ebpf, name)?.try_into()?;
            program.load()?;
            Ok::<_, ProgramError>(program.fd()?.try_clone()?)
        };
        Ok(Self {
            describe_mount: load("describe_mount").map_err(refused("load describe_mount"))?,
            name_dentries: load("name_dentries").map_err(refused("load name_dentries"))?,
            row: take_map(ebpf, "ROW")?,
            names: take_map(ebpf, "NAMES")?,
            numbers: take_map(ebpf, "NUMBERS")?,
        })
    }

    /// The mount at this address, if one of the watched namespace is there. The address 0 stands
    /// for the mount of the calling thread's root directory.
    pub(crate) fn row(&self, address: u64) -> Result<Option<Row>, Error> {
        run(&self.describe_mount, [address, 0])?;
        Ok(Some(self.row.get(&0, 0).map_err(unreadable)?.0).filter(|row| row.is_watched != 0))
    }

    /// The relative path of a dentry below `top`, or with none below the top of its filesystem. It
    /// is `None` if the dentry is not below it.
    pub(crate) fn path(&self, mut dentry: u64, top: Option<u64>) -> Result<Option<PathBuf>, Error> {
        let mut upward = Vec::new();
        for _ in 0..MOST_RUNS {
            if top != Some(dentry) {
                run(&self.name_dentries, [dentry, top.unwrap_or(0)])?;
                let names = self.names.get(&0, 0).map_err(unreadable)?.0;
                upward.extend(names.bytes.iter().take(names.length as usize));
                dentry = names.reached;
                if top != Some(dentry) && names.is_top == 0 {
                    continue;
                }
            }
            let names = upward.rsplit(|&byte| byte == 0).filter(|name| !name.is_empty());
            let path = names.map(|name| Path::new(OsStr::from_bytes(name))).collect();
            return Ok(top.is_none_or(|top| top == dentry).then_some(path));
        }
        Ok(None)
    }

    /// The number of the mount that is at this address now, if it has one.
    pub(crate) fn number(&self, address: u64) -> Result<Option<u64>, Error> {
        match self.numbers.get(&address, 0) {
            Err(MapError::KeyNotFound) => Ok(None),
            number => Ok(Some(number.map_err(unreadable)?).filter(|&number| number != 0)),
        }
    }

    pub(crate) fn set_number(&mut self, address: u64, number: u64) -> Result<(), Error> {
        let set = self.numbers.insert(address, number, 0);
        set.map_err(|error| Error::io("keep track of one more mount")(io::Error::other(error)))
    }

    pub(crate) fn clear_number(&mut self, address: u64) {
        // It fails only if a hook has cleared it first.
        let _ = self.numbers.remove(&address);
    }
}

fn run(program: &ProgramFd, arguments: [u64; 2]) -> Result<(), Error> {
    sys::run_program(program.as_fd(), &arguments).map_err(Error::io("run a BPF program"))
}
