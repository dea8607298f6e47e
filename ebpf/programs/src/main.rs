//! The kernel's side of the live mount table.
//!
//! [`calls`] traces the mount system calls, which say who asked for what. [`hooks`] sits in the
//! functions that change mounts, and names each one. Both write to the ring buffer in [`report`].
//! Before Linux 6.13, [`rows`] describes the mounts that the hooks name.
//! The programs only read the kernel's memory, and hold no reference to anything in it.

#![no_std]
#![no_main]

mod calls;
mod hooks;
mod kernel;
mod report;
mod rows;

/// The kernel lets only programs under a GPL-compatible licence read its memory.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier refuses a program that can reach this loop.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
