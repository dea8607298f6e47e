//! `mountwarden-test-fuse MOUNT_POINT MOOD_FILE [ro]`: an empty FUSE filesystem that answers as its
//! mood file says: with the error number in it, not at all while that is `hang`, and else well.
//! While the mood is `unstarted`, it mounts and leaves the kernel's handshake unanswered.

use std::{
    env, fs,
    mem::ManuallyDrop,
    path::PathBuf,
    thread::sleep,
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Context, Result};
use fuser::{
    FileAttr, FileType, Filesystem, KernelConfig, MountOption, ReplyAttr, Request, Session,
};

struct Moody(PathBuf);

impl Moody {
    /// Waits while the mood is this one, and returns the next.
    fn mood_after(&self, passing: &str) -> String {
        loop {
            match fs::read_to_string(&self.0).unwrap_or_default().trim() {
                mood if mood == passing => sleep(Duration::from_millis(20)),
                mood => return mood.into(),
            }
        }
    }
}

impl Filesystem for Moody {
    fn init(&mut self, _: &Request<'_>, _: &mut KernelConfig) -> Result<(), i32> {
        self.mood_after("unstarted");
        Ok(())
    }

    fn getattr(&mut self, _: &Request<'_>, ino: u64, _: Option<u64>, reply: ReplyAttr) {
        if let Ok(errno) = self.mood_after("hang").parse() {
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
    let mut options = vec![MountOption::AllowOther, MountOption::FSName("moody".into())];
    options.extend(args.any(|arg| arg == "ro").then_some(MountOption::RO));
    // Dropping the session would unmount the path, even if another mount is there by then.
    let mut session = ManuallyDrop::new(Session::new(Moody(mood.into()), at, &options)?);
    Ok(session.run()?)
}
