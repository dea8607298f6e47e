//! Gives each server a thread for its connections, so that it answers while the main loop can't.

use std::{io, sync::mpsc, thread};

use tokio::runtime::Builder;

/// Runs a server on a new thread with a runtime of its own, and logs the error that ends it.
pub(crate) fn serve_on_thread<T>(
    name: &'static str,
    server: impl Future<Output = io::Result<T>> + Send + 'static,
) -> io::Result<()> {
    // The runtime is built on its thread, since the caller's task would not be allowed to drop it.
    let (fail, failure) = mpsc::channel();
    let run = move || match Builder::new_current_thread().enable_all().build() {
        Err(error) => _ = fail.send(error),
        Ok(runtime) => {
            drop(fail);
            if let Err(error) = runtime.block_on(server) {
                tracing::error!("the {name} server has stopped: {error}");
            }
        }
    };
    thread::Builder::new().name(name.into()).spawn(run)?;
    failure.recv().map_or(Ok(()), Err)
}
