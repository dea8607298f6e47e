//! Locking that ignores poison.

/// Locks data that is valid at every step, so that a panic elsewhere can't have spoiled it.
pub(crate) fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
