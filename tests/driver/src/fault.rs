//! The ways in which the driver can be told to misbehave, and the file that tells it.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tonic::Code;

use crate::Method;

const VERSION: u32 = 1;

/// A misdeed for the calls of one method. It applies to every volume, until cleared, unless
/// narrowed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fault {
    method: Method,
    #[serde(rename = "do")]
    misdeed: Misdeed,
    volume: Option<String>,
    times: Option<u32>,
}

/// What a call does in place of the right thing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
#[expect(missing_docs, reason = "the constructors of `Fault` describe each")]
pub enum Misdeed {
    Error {
        #[serde(with = "crate::code_name")]
        code: Code,
        #[serde(default)]
        when: When,
    },
    Hang {
        #[serde(default)]
        when: When,
        #[serde(default)]
        unlocked: bool,
    },
    Delay {
        millis: u64,
    },
    Pretend,
    OwnNamespace,
    EchoSecrets,
    Oversize,
}

/// On which side of a call's work a misdeed falls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum When {
    /// Before any of it.
    #[default]
    Before,
    /// After all of it.
    After,
}

impl Fault {
    fn new(method: Method, misdeed: Misdeed) -> Self {
        Self { method, misdeed, volume: None, times: None }
    }

    /// Fails with `code`, having done nothing.
    pub fn error(method: Method, code: Code) -> Self {
        Self::new(method, Misdeed::Error { code, when: When::Before })
    }

    /// Does the work, then fails with `code`.
    pub fn error_after(method: Method, code: Code) -> Self {
        Self::new(method, Misdeed::Error { code, when: When::After })
    }

    /// Answers OK, having done nothing.
    pub fn pretend(method: Method) -> Self {
        Self::new(method, Misdeed::Pretend)
    }

    /// Hangs until released, then does the work. Other calls on the volume get `Aborted` meanwhile.
    pub fn hang(method: Method) -> Self {
        Self::new(method, Misdeed::Hang { when: When::Before, unlocked: false })
    }

    /// Does the work, then hangs until released.
    pub fn hang_after(method: Method) -> Self {
        Self::new(method, Misdeed::Hang { when: When::After, unlocked: false })
    }

    /// As [`Self::hang`], but lets other calls pass, so that the work can land after its undo.
    pub fn hang_unlocked(method: Method) -> Self {
        Self::new(method, Misdeed::Hang { when: When::Before, unlocked: true })
    }

    /// Waits this long, then does the work.
    pub fn delay(method: Method, delay: Duration) -> Self {
        let millis = delay.as_millis().try_into().unwrap_or(u64::MAX);
        Self::new(method, Misdeed::Delay { millis })
    }

    /// Does the work in a mount namespace from which nothing reaches the host, and answers OK.
    pub fn own_namespace(method: Method) -> Self {
        Self::new(method, Misdeed::OwnNamespace)
    }

    /// Fails with `Internal`, quoting the secrets, tokens and mount options of the call, or of the
    /// volume's last call that had any.
    pub fn echo_secrets(method: Method) -> Self {
        Self::new(method, Misdeed::EchoSecrets)
    }

    /// Does the work, and answers with 8 MiB.
    pub fn oversize(method: Method) -> Self {
        Self::new(method, Misdeed::Oversize)
    }

    /// Only for the volume with this handle.
    #[must_use]
    pub fn volume(self, handle: impl Into<String>) -> Self {
        Self { volume: Some(handle.into()), ..self }
    }

    /// Only for the next `times` calls.
    #[must_use]
    pub fn times(self, times: u32) -> Self {
        Self { times: Some(times), ..self }
    }

    /// Only for the next call.
    #[must_use]
    pub fn once(self) -> Self {
        self.times(1)
    }

    fn applies(&self, method: Method, volume: &str) -> bool {
        self.method == method
            && self.times != Some(0)
            && self.volume.as_ref().is_none_or(|only| only == volume)
    }
}

/// Names one injected fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FaultId(u64);

/// The faults in force, kept in `faults.json`. The driver reads it at each call.
#[derive(Clone, Debug)]
pub struct FaultStore(PathBuf);

/// A spent fault stays listed, because a call that it holds hangs for as long as it is.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct List {
    version: u32,
    injected: u64,
    faults: Vec<(FaultId, Fault)>,
}

impl FaultStore {
    /// The store of the driver with this data directory.
    pub fn new(data_dir: &Path) -> Self {
        Self(data_dir.join("faults.json"))
    }

    /// Adds a fault. Of those that apply to a call, the oldest is used.
    pub fn inject(&self, fault: Fault) -> io::Result<FaultId> {
        self.update(|list| {
            list.injected += 1;
            list.faults.push((FaultId(list.injected), fault));
            FaultId(list.injected)
        })
    }

    /// Removes some faults, which releases the calls that they hold.
    pub fn remove(&self, chosen: impl Fn(FaultId, Misdeed) -> bool) -> io::Result<()> {
        self.update(|list| list.faults.retain(|(id, fault)| !chosen(*id, fault.misdeed)))
    }

    /// Uses up one turn of the fault that applies to a call, if any does.
    pub fn draw(&self, method: Method, volume: &str) -> io::Result<Option<(FaultId, Misdeed)>> {
        if !self.read()?.faults.iter().any(|(_, fault)| fault.applies(method, volume)) {
            return Ok(None);
        }
        self.update(|list| {
            let mut faults = list.faults.iter_mut();
            let (id, fault) = faults.find(|(_, fault)| fault.applies(method, volume))?;
            fault.times = fault.times.map(|times| times - 1);
            Some((*id, fault.misdeed))
        })
    }

    /// Whether a fault has not been removed.
    pub fn has(&self, wanted: FaultId) -> io::Result<bool> {
        Ok(self.read()?.faults.iter().any(|(id, _)| *id == wanted))
    }

    fn read(&self) -> io::Result<List> {
        let bad = |why: String| io::Error::other(format!("{}: {why}", self.0.display()));
        let list: List = match fs::read(&self.0) {
            Ok(json) => serde_json::from_slice(&json).map_err(|why| bad(why.to_string()))?,
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            Err(_) => List { version: VERSION, injected: 0, faults: Vec::new() },
        };
        match list.version {
            VERSION => Ok(list),
            other => Err(bad(format!("its format is {other}, not {VERSION}"))),
        }
    }

    fn update<T>(&self, change: impl FnOnce(&mut List) -> T) -> io::Result<T> {
        let lock = File::create(self.0.with_extension("lock"))?;
        lock.lock()?;
        let before = self.read()?;
        let mut list = before.clone();
        let result = change(&mut list);
        if list != before {
            let draft = self.0.with_extension("new");
            fs::write(&draft, serde_json::to_vec(&list)?)?;
            fs::rename(draft, &self.0)?;
        }
        Ok(result)
    }
}
