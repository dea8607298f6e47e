//! The record of every call that the driver got: `journal.jsonl` in its data directory.
//!
//! It holds whole requests, secrets included, so that tests can see what was sent.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::{SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};
use tonic::Code;

const FILE: &str = "journal.jsonl";
const VERSION: u32 = 1;

/// A gRPC method, without its `Node` and `Volume`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[expect(missing_docs, reason = "the names are CSI's")]
pub enum Method {
    Stage,
    Unstage,
    Publish,
    Unpublish,
    Expand,
    Stats,
    NodeInfo,
    Capabilities,
    PluginInfo,
    PluginCapabilities,
    Probe,
    Create,
    Delete,
    /// ControllerPublishVolume.
    Attach,
    /// ControllerUnpublishVolume.
    Detach,
    /// GetInfo, on the registration socket.
    RegistrationInfo,
    /// NotifyRegistrationStatus.
    RegistrationStatus,
}

impl Method {
    /// Whether it changes a volume, and so needs it to itself.
    pub fn changes(self) -> bool {
        use Method::*;
        matches!(
            self,
            Stage | Unstage | Publish | Unpublish | Expand | Create | Delete | Attach | Detach
        )
    }
}

/// The fields of any request. Those that a method lacks are empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Request {
    /// The volume's handle.
    pub volume: String,
    /// `target_path` or `volume_path`.
    pub target: PathBuf,
    /// `staging_target_path`.
    pub staging: PathBuf,
    /// `readonly`.
    pub read_only: bool,
    /// As CSI spells it, such as `SINGLE_NODE_WRITER`.
    pub access_mode: String,
    /// Whether the capability asks for a raw device.
    pub block: bool,
    /// `fs_type`.
    pub fs_type: String,
    /// `mount_flags`.
    pub mount_flags: Vec<String>,
    /// `volume_mount_group`.
    pub mount_group: String,
    /// `secrets`.
    pub secrets: BTreeMap<String, String>,
    /// `volume_context`.
    pub volume_context: BTreeMap<String, String>,
    /// `publish_context`.
    pub publish_context: BTreeMap<String, String>,
    /// `capacity_range.required_bytes`.
    pub required_bytes: u64,
    /// Why registration failed, if a `RegistrationStatus` says that it did.
    pub refusal: Option<String>,
}

/// One call, as far as it has got.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Call {
    /// What was called.
    pub method: Method,
    /// With what.
    pub request: Request,
    /// Whether it changes its volume, and came while another such call was running.
    pub overlapped: bool,
    /// Whether a fault has made it hang, now or earlier.
    pub held: bool,
    /// How it ended. `None` while it runs, and for good if the driver was killed meanwhile.
    pub code: Option<Code>,
    /// When it came.
    pub started: SystemTime,
    /// When it ended.
    pub ended: Option<SystemTime>,
}

/// What one line of the journal says of a call.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "kebab-case")]
#[expect(missing_docs, reason = "`Call` describes the fields")]
pub enum Entry {
    Start {
        method: Method,
        request: Box<Request>,
        overlapped: bool,
    },
    Held,
    End {
        #[serde(with = "crate::code_name")]
        code: Code,
    },
}

#[derive(Serialize, Deserialize)]
struct Line {
    version: u32,
    call: u64,
    micros: u64,
    #[serde(flatten)]
    entry: Entry,
}

/// The writing end.
#[derive(Debug)]
pub struct Journal {
    file: File,
    calls: u64,
}

impl Journal {
    /// Opens it to go on where an earlier run stopped, less any torn line.
    pub fn open(data_dir: &Path) -> io::Result<Self> {
        let path = data_dir.join(FILE);
        let file = File::options().create(true).append(true).mode(0o600).open(&path)?;
        let text = whole_lines(&path)?;
        file.set_len(text.len() as u64)?;
        // No line starts more than one call, so these numbers are new.
        Ok(Self { file, calls: text.iter().filter(|&&byte| byte == b'\n').count() as u64 })
    }

    /// A number for the next call.
    pub fn next_call(&mut self) -> u64 {
        self.calls += 1;
        self.calls
    }

    /// Adds a line.
    pub fn write(&mut self, call: u64, entry: Entry) -> io::Result<()> {
        let micros = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        let mut line = serde_json::to_vec(&Line { version: VERSION, call, micros, entry })?;
        line.push(b'\n');
        self.file.write_all(&line)
    }

    /// All calls, in the order in which they came.
    pub fn read(data_dir: &Path) -> io::Result<Vec<Call>> {
        let mut calls = BTreeMap::new();
        let text = whole_lines(&data_dir.join(FILE))?;
        for line in serde_json::Deserializer::from_slice(&text).into_iter() {
            let Line { call, micros, entry, .. } = line?;
            let time = UNIX_EPOCH + std::time::Duration::from_micros(micros);
            match (entry, calls.get_mut(&call)) {
                (Entry::Start { method, request, overlapped }, _) => {
                    let (request, held, code, ended) = (*request, false, None, None);
                    let new =
                        Call { method, request, overlapped, held, code, started: time, ended };
                    calls.insert(call, new);
                }
                (Entry::Held, Some(call)) => call.held = true,
                (Entry::End { code }, Some(call)) => {
                    (call.code, call.ended) = (Some(code), Some(time));
                }
                (_, None) => {}
            }
        }
        Ok(calls.into_values().collect())
    }
}

fn whole_lines(path: &Path) -> io::Result<Vec<u8>> {
    let mut text = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        read => read?,
    };
    text.truncate(text.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1));
    Ok(text)
}
