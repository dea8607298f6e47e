//! The work behind the Node service. Every step asks the kernel or the disk where it stands, so a
//! call can be repeated at any time, also by a later run of the driver.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt, chown},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use mountwarden_proto::csi::{self, volume_usage::Unit};
use mountwarden_test_driver::{Request, volume_dir};
use tonic::Status;

use crate::{
    config::{Capability, Config, Staging},
    mounts::{self, Draft, Options, is_mounted},
    volume::{Kind, Volume},
};

/// What `--staging below` keeps beside its mount.
const STASH: &str = "image-meta.json";

pub(crate) fn stage(config: &Config, request: &Request) -> Result<()> {
    require_staging(config)?;
    require_volume(request)?;
    require_path(&request.staging, "staging path")?;
    require_capability(request)?;
    let volume = Volume::obtain(&config.data_dir, request, false)?;
    let Some(place) = staged_at(config, request).filter(|_| !request.block) else { return Ok(()) };
    if !is_mounted(&place) {
        fs::create_dir_all(&place).with_context(|| format!("can't make {place:?}"))?;
        if config.staging == Staging::Below {
            let stash = serde_json::json!({ "volume": request.volume });
            fs::write(request.staging.join(STASH), stash.to_string())?;
        }
        volume.mount(&place, &Options::parse(&request.mount_flags), &config.workbench())?;
    }
    Ok(())
}

pub(crate) fn unstage(config: &Config, request: &Request) -> Result<()> {
    require_staging(config)?;
    require_volume(request)?;
    require_path(&request.staging, "staging path")?;
    let Some(place) = staged_at(config, request) else { return Ok(()) };
    mounts::unmount_once(&place)?;
    if config.staging == Staging::Below {
        gone(fs::remove_dir(&place), &place)?;
        gone(fs::remove_file(request.staging.join(STASH)), &request.staging)?;
    }
    Ok(())
}

pub(crate) fn publish(config: &Config, request: &Request) -> Result<()> {
    require_volume(request)?;
    require_path(&request.target, "target path")?;
    require_capability(request)?;
    let inline = is_inline(request);
    if !inline && config.staging != Staging::Off && request.staging.as_os_str().is_empty() {
        bail!(Status::failed_precondition("the staging path is missing"));
    }
    let volume = Volume::obtain(&config.data_dir, request, inline)?;
    if is_mounted(&request.target) {
        return Ok(());
    }
    if config.no_host_mount {
        return make_target(request);
    }

    let (workbench, options) = (config.workbench(), Options::parse(&request.mount_flags));
    let draft;
    let source = match staged_at(config, request).filter(|_| !inline && !request.block) {
        Some(place) if config.trust_stage || is_mounted(&place) => place,
        Some(place) => bail!(Status::failed_precondition(format!("it is not staged at {place:?}"))),
        None => {
            draft = Draft::new(&workbench, !request.block)?;
            volume.mount(draft.path(), &options, &workbench)?;
            draft.path().into()
        }
    };
    if request.access_mode == "SINGLE_NODE_SINGLE_WRITER" && mounts::other_mounts_of(&source)? > 0 {
        bail!(Status::failed_precondition("it is for one pod, and is published already"));
    }
    give_to_group(&source, &request.mount_group)?;
    make_target(request)?;
    mounts::bind(&source, &request.target, &options.read_only_if(request.read_only), &workbench)
}

pub(crate) fn unpublish(config: &Config, request: &Request) -> Result<()> {
    require_volume(request)?;
    require_path(&request.target, "target path")?;
    mounts::unmount_once(&request.target)?;
    gone(remove_target(config, &request.target), &request.target)?;
    match Volume::find(&config.data_dir, &request.volume)? {
        Some(volume) if volume.inline => volume.erase(&config.data_dir),
        _ => Ok(()),
    }
}

/// Outside the root nothing is deleted recursively, so that a mistyped path costs nobody a file.
#[expect(
    clippy::disallowed_methods,
    reason = "real drivers do this, and the tests must show that the agent never lets it cost data"
)]
fn remove_target(config: &Config, target: &Path) -> io::Result<()> {
    let (kind, real) = (fs::symlink_metadata(target)?, target.canonicalize().unwrap_or_default());
    match (kind.is_dir(), real.parent().is_some_and(|dir| dir.starts_with(&config.root_dir))) {
        (true, true) => fs::remove_dir_all(target),
        (true, false) => fs::remove_dir(target),
        (false, inside) if inside || kind.len() == 0 => fs::remove_file(target),
        (false, _) => Err(io::Error::other("it is a file with content, outside the root")),
    }
}

pub(crate) fn expand(config: &Config, request: &Request) -> Result<csi::NodeExpandVolumeResponse> {
    let mut volume = published(config, request, Capability::Expand)?;
    volume.grow(request.required_bytes, &config.workbench())?;
    Ok(csi::NodeExpandVolumeResponse { capacity_bytes: volume.size.cast_signed() })
}

pub(crate) fn stats(config: &Config, request: &Request) -> Result<csi::NodeGetVolumeStatsResponse> {
    let volume = published(config, request, Capability::Stats)?;
    let usage = |unit: Unit, [available, total, used]: [u64; 3]| csi::VolumeUsage {
        available: available.cast_signed(),
        total: total.cast_signed(),
        used: used.cast_signed(),
        unit: unit.into(),
    };
    let fs = rustix::fs::statvfs(&request.target)?;
    let inodes = usage(Unit::Inodes, [fs.f_favail, fs.f_files, fs.f_files - fs.f_ffree]);
    let usage = match volume.kind {
        Kind::Block => vec![usage(Unit::Bytes, [0, volume.size, 0])],
        Kind::Dir | Kind::Fuse => {
            let used = bytes_under(&volume.content());
            vec![usage(Unit::Bytes, [volume.size.saturating_sub(used), volume.size, used]), inodes]
        }
        Kind::Ext4 => {
            let blocks = [fs.f_bavail, fs.f_blocks, fs.f_blocks - fs.f_bfree];
            vec![usage(Unit::Bytes, blocks.map(|count| count * fs.f_frsize)), inodes]
        }
    };
    let abnormal = !volume.content().exists();
    let message = if abnormal { "its backing is gone" } else { "it is sound" }.into();
    let condition = csi::VolumeCondition { abnormal, message };
    let volume_condition = config.offers(Capability::Condition).then_some(condition);
    Ok(csi::NodeGetVolumeStatsResponse { usage, volume_condition })
}

fn bytes_under(dir: &Path) -> u64 {
    let size = |entry: fs::DirEntry| match entry.metadata() {
        Ok(file) if file.is_dir() => bytes_under(&entry.path()),
        file => file.map_or(0, |file| file.blocks() * 512),
    };
    fs::read_dir(dir).into_iter().flatten().flatten().map(size).sum()
}

fn published(config: &Config, request: &Request, needed: Capability) -> Result<Volume> {
    if !config.offers(needed) {
        bail!(Status::unimplemented("this driver does not offer that"));
    }
    require_volume(request)?;
    require(!request.target.as_os_str().is_empty(), "volume path")?;
    let there = is_mounted(&request.target) || config.no_host_mount && request.target.exists();
    let volume = Volume::find(&config.data_dir, &request.volume)?.filter(|_| there);
    Ok(volume.ok_or_else(|| Status::not_found(format!("it is not at {:?}", request.target)))?)
}

/// Where staging mounts a filesystem volume, if it does.
fn staged_at(config: &Config, request: &Request) -> Option<PathBuf> {
    match config.staging {
        Staging::At => Some(request.staging.clone()),
        Staging::Below => {
            Some(request.staging.join(volume_dir(&config.data_dir, &request.volume).file_name()?))
        }
        Staging::Nothing | Staging::Off => None,
    }
}

/// Without pod information, only the form of the handle tells.
fn is_inline(request: &Request) -> bool {
    match request.volume_context.get("csi.storage.k8s.io/ephemeral") {
        Some(flag) => flag == "true",
        None => {
            let digest = request.volume.strip_prefix("csi-").and_then(|hex| hex::decode(hex).ok());
            digest.is_some_and(|digest| digest.len() == 32)
                && request.staging.as_os_str().is_empty()
        }
    }
}

fn make_target(Request { target, block, .. }: &Request) -> Result<()> {
    let made = match target.parent().filter(|_| *block) {
        Some(dir) => fs::create_dir_all(dir)
            .and_then(|()| File::options().create(true).append(true).open(target).map(drop)),
        None => fs::create_dir_all(target),
    };
    made.with_context(|| format!("can't make {target:?}"))
}

/// Changes only the top directory, which is what a `gid=` option costs a real driver.
fn give_to_group(dir: &Path, group: &str) -> Result<()> {
    if group.is_empty() {
        return Ok(());
    }
    let bad = |_| Status::invalid_argument(format!("the mount group {group:?} is not a number"));
    let mode = Permissions::from_mode(fs::metadata(dir)?.mode() | 0o2070);
    match chown(dir, None, Some(group.parse().map_err(bad)?)) {
        Err(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem => Ok(()),
        owned => Ok(owned.and_then(|()| fs::set_permissions(dir, mode))?),
    }
}

fn gone(removed: io::Result<()>, path: &Path) -> Result<()> {
    match removed {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        _ => removed.with_context(|| format!("can't clear {path:?}")),
    }
}

fn require(present: bool, what: &str) -> Result<(), Status> {
    present.then_some(()).ok_or_else(|| Status::invalid_argument(format!("the {what} is missing")))
}

pub(crate) fn require_volume(request: &Request) -> Result<(), Status> {
    require(!request.volume.is_empty(), "volume id")
}

pub(crate) fn require_capability(request: &Request) -> Result<(), Status> {
    require(!request.access_mode.is_empty(), "volume capability")
}

fn require_path(path: &Path, what: &str) -> Result<(), Status> {
    require(!path.as_os_str().is_empty(), what)?;
    let relative = || Status::invalid_argument(format!("the {what} is not absolute"));
    path.is_absolute().then_some(()).ok_or_else(relative)
}

fn require_staging(config: &Config) -> Result<(), Status> {
    let refusal = || Status::unimplemented("this driver does not stage");
    (config.staging != Staging::Off).then_some(()).ok_or_else(refusal)
}
