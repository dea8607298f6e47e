//! The threads that the agent runs on.

use std::{io, time::Duration};

use tokio::runtime::{Builder, Runtime};

/// Room for the executor's disk workers, and for one run of each scan and writer beside them. Work
/// that a volume can hold up has a thread of its own.
const BLOCKING_THREADS: usize = 24;
/// Each thread keeps a cache of freed memory. The pool wakes its idle threads in turn, so with a
/// longer life a trickle of work would keep all that the busiest moment started.
const IDLE_LIFE: Duration = Duration::from_millis(500);

/// One thread for the main loop and its tasks, and a bounded pool for what blocks.
pub fn tokio_runtime() -> io::Result<Runtime> {
    Builder::new_current_thread()
        .max_blocking_threads(BLOCKING_THREADS)
        .thread_keep_alive(IDLE_LIFE)
        .enable_all()
        .build()
}
