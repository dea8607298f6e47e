//! `mountwarden-test-fuse MOUNT_POINT MOOD_FILE`: an empty FUSE filesystem that answers as its mood
//! file says: with the error number in it, not at all while that is `hang`, and else well.

use std::{
    env, fs,
    path::PathBuf,
    thread::sleep,
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Context, Result};
use fuser::{FileAttr, FileType, Filesystem, MountOption, ReplyAttr, Request};

struct Moody(PathBuf);

impl Filesystem for Moody {
    fn getattr(&mut self, _: &Request<'_>, ino: u64, _: Option<u64>, reply: ReplyAttr) {
        let mood = || fs::read_to_string(&self.0).unwrap_or_default();
        while mood().trim() == "hang" {
            sleep(Duration::from_millis(20));
        }
        if let Ok(errno) = mood().trim().parse() {
            return reply.error(errno);
        }
        let directory = FileAttr {
            ino,
            size: 0,
            blocks: 0,
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind: FileType::Directory,
            perm: 0o755,
            nlink: 2,
            uid: 0,
            gid: 0,
            rdev: 0,
            blksize: 4096,
            flags: 0,
        };
        // A long life in the cache, which a probe must see past.
        reply.attr(&Duration::from_secs(3600), &directory);
    }
}

fn main() -> Result<()> {
    let mut args = env::args_os().skip(1);
    let (at, mood) = args.next().zip(args.next()).context("give a mount point and a mood file")?;
    let options = [MountOption::AllowOther, MountOption::FSName("moody".into())];
    Ok(fuser::mount2(Moody(mood.into()), at, &options)?)
}
