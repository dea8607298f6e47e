//! Runs tests on other kernels, in QEMU guests.
