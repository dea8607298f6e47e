//! The trace's format, its flight recorder and its exporters.
//!
//! A trace is a stream of [`Event`]s, stored as JSON Lines. A [`Recorder`] keeps them, and its
//! [`History`] or a [`Reader`] gives them back one at a time. `docs/trace.md` is the manual.

#![forbid(unsafe_code)]

mod event;
mod filter;
mod json;
mod kind;
mod perfetto;
mod reader;
#[cfg(unix)]
mod recorder;
mod text;
mod time;
mod timeline;

pub use event::{Change, Effect, Event, Finding, Pod, Process, State, VERSION, Volume, name};
pub use filter::Filter;
pub use json::{JsonSize, inert_json};
pub use kind::Kind;
pub use perfetto::Perfetto;
pub use reader::{ReadError, Reader};
#[cfg(unix)]
pub use recorder::{Cursor, History, Recorder, recorded_files};
pub use text::Escaped;
pub use time::Timestamp;
pub use timeline::Timeline;
