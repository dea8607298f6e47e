//! A CSI driver for development: real volumes and mounts, and faults on request.

mod config;
mod controller;
mod dispatch;
mod fuse;
mod loopdev;
mod mounts;
mod namespace;
mod node;
mod server;
mod services;
mod volume;

use std::{
    fs::{self, File, TryLockError},
    process::ExitCode,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use mountwarden_test_driver::FaultStore;

use crate::config::Config;

fn main() -> ExitCode {
    match run(Config::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("mountwarden-dev-driver: {error:#}");
            ExitCode::from(2)
        }
    }
}

fn run(mut config: Config) -> Result<()> {
    if config.clear || config.inject.is_some() {
        return steer(config);
    }
    for dir in [&mut config.root_dir, &mut config.data_dir] {
        let made = fs::create_dir_all(&dir).and_then(|()| dir.canonicalize());
        *dir = made.with_context(|| format!("can't make {}", dir.display()))?;
    }
    ensure!(!config.data_dir.starts_with(&config.root_dir), "--data-dir must lie outside the root");
    // The working directory would keep the mounts that the new namespace covers.
    config.endpoint = config.endpoint.map(std::path::absolute).transpose()?;
    std::env::set_current_dir("/")?;

    let _lock = lock(&config)?;
    namespace::enter(&config.root_dir, &config.workbench())?;
    volume::sweep(&config.data_dir).context("can't clear away half-made volumes")?;
    server::run(config)
}

/// Changes the faults of the driver that has this data directory.
fn steer(config: Config) -> Result<()> {
    let faults = FaultStore::new(&config.data_dir);
    let failed = || format!("can't change the faults in {}", config.data_dir.display());
    if config.clear {
        faults.remove(|_, _| true).with_context(failed)?;
    }
    if let Some(fault) = config.inject.clone() {
        faults.inject(fault).with_context(failed)?;
    }
    Ok(())
}

/// A killed driver's lock can live on for a moment, in a child that it was about to start.
fn lock(config: &Config) -> Result<File> {
    let lock = File::create(config.data_dir.join("driver.lock"))?;
    for _ in 0..200 {
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(10)),
            locked => return Ok(locked.map(|()| lock)?),
        }
    }
    bail!("another driver is using {}", config.data_dir.display())
}
