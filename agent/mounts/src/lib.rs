//! A live copy of a mount namespace's table, kept by eBPF events.
//!
//! A [`Watcher`] reads mountinfo once, and then follows the kernel. Wait until its descriptor is
//! readable, and call [`Watcher::catch_up`]:
//!
//! ```
//! use mountwarden_mounts::{Options, Watcher};
//!
//! let mut watcher = Watcher::open(Options::default())?;
//! println!("{} mounts, followed through {}", watcher.table().len(), watcher.source());
//! for update in watcher.catch_up()? {
//!     println!("{:?}, by {:?}", update.change, update.cause);
//! }
//! # Ok::<(), mountwarden_mounts::Error>(())
//! ```
//!
//! `docs/mount-table.md` says how the table is kept, and what no event shows.

mod bpf;
mod cache;
mod call;
mod counters;
mod describe;
mod error;
mod fanotify;
mod follow;
#[doc(hidden)]
pub mod fuzzing;
mod mount;
pub mod mountinfo;
mod options;
mod poller;
mod procfs;
mod rows;
mod statmount;
mod sys;
mod table;
mod watcher;

pub use call::{Arguments, Call, Cause, PendingCall, Syscall};
pub use counters::{Counters, Resyncs};
pub use error::{EbpfError, Error};
pub use mount::{Mount, Propagation};
pub use options::{ActiveSource, CallProbes, Options, ReportedCalls, Source};
pub use table::{Change, Table, Update};
pub use watcher::Watcher;
