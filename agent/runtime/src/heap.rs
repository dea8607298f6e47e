//! Gives freed memory back to the node. glibc would keep all that boot, or the busiest minute,
//! took.

#![cfg_attr(target_env = "gnu", expect(unsafe_code, reason = "no crate wraps these two calls"))]

/// Limits glibc to one arena, since each arena keeps what is freed in it. Call it before there is a
/// second thread.
pub fn configure_allocator() {
    #[cfg(target_env = "gnu")]
    // SAFETY: each call takes two integers, and no other thread allocates yet.
    unsafe {
        nix::libc::mallopt(nix::libc::M_ARENA_MAX, 1);
        // Left to itself the threshold rises, and large buffers then leave holes in the heap.
        nix::libc::mallopt(nix::libc::M_MMAP_THRESHOLD, 128 << 10);
    }
}

pub(crate) fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes an integer, and touches only memory that is free.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
