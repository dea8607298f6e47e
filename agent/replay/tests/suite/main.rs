//! What a replay log holds, and the names under which it holds it.

#![allow(clippy::unwrap_used, reason = "a helper's panic is its test's failure")]

mod name_tracer;
mod recording;
mod stored_names;
