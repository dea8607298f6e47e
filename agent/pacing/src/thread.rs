//! Threads for work that a filesystem can hold for ever.

use std::{
    io,
    panic::{self, AssertUnwindSafe},
    thread,
};

use tokio::sync::oneshot;

/// Runs `work` on a new thread, and passes on its panic. tokio's pool is small, so work that hung
/// there would starve all the rest.
pub async fn on_own_thread<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let (reply, result) = oneshot::channel();
    let run = move || _ = reply.send(panic::catch_unwind(AssertUnwindSafe(work)));
    thread::Builder::new().name(name.into()).spawn(run)?;
    Ok(result.await.map_err(io::Error::other)?.unwrap_or_else(|panic| panic::resume_unwind(panic)))
}
