//! A directory handle from which no lookup follows a symlink or enters a mount.
//!
//! That is enforced in each [`lookup`], so no race can get around it, and a hung volume hangs
//! nothing here. But the kernel holds a mount for an instant before it refuses to enter it, and an
//! unmount at that instant fails. So code that only watches looks up no name that may be a mount
//! point.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io::{Read, Write},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, Stat},
    io::Errno,
    mount::{OpenTreeFlags, open_tree},
};

use crate::{
    Error, Result,
    error::Doing,
    layout::{PLUGINS, PODS},
    lookup,
};

/// The mode of kubelet's directories.
pub(crate) const DIR_MODE: Mode = Mode::from_raw_mode(0o750);
const FILE_MODE: Mode = Mode::from_raw_mode(0o644);
const LIST: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);
const NO_SYMLINKS: ResolveFlags = ResolveFlags::BENEATH.union(ResolveFlags::NO_SYMLINKS);
const CONFINED: ResolveFlags = NO_SYMLINKS.union(ResolveFlags::NO_XDEV);
/// How often a step starts over because another directory's removal took a parent that they share.
const ATTEMPTS: usize = 1000;

/// A file's device and inode numbers.
pub(crate) type Identity = (u64, u64);

/// The type of a directory entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Mount,
    Directory,
    EmptyFile,
    File,
    Symlink,
    Device,
    /// A FIFO or a socket.
    Other,
}

/// A handle that names a file without opening it.
#[derive(Debug)]
pub(crate) struct Inode {
    pub(crate) fd: OwnedFd,
    pub(crate) stat: Stat,
}

impl Inode {
    pub(crate) fn new(fd: OwnedFd) -> rustix::io::Result<Self> {
        Ok(Self { stat: fs::fstat(&fd)?, fd })
    }

    pub(crate) fn kind(&self) -> Kind {
        match FileType::from_raw_mode(self.stat.st_mode) {
            FileType::Directory => Kind::Directory,
            FileType::RegularFile if self.stat.st_size == 0 => Kind::EmptyFile,
            FileType::RegularFile => Kind::File,
            FileType::Symlink => Kind::Symlink,
            FileType::BlockDevice | FileType::CharacterDevice => Kind::Device,
            _ => Kind::Other,
        }
    }
}

/// The result of reading a file that should be small.
#[derive(Debug)]
pub(crate) enum SmallFile {
    Absent,
    NotAFile,
    TooLarge,
    Content(Vec<u8>),
}

/// An open directory.
#[derive(Debug)]
pub(crate) struct Dir {
    fd: OwnedFd,
    /// For messages only.
    path: PathBuf,
    /// How its subdirectories are looked up. Only those of the root may be mount points.
    resolve: ResolveFlags,
}

impl AsFd for Dir {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Dir {
    /// Opens a directory that the user named, wherever its path leads.
    pub(crate) fn top(path: &Path) -> Result<Option<Self>> {
        Self::opened(fs::open(path, LIST, Mode::empty()), path.into(), NO_SYMLINKS)
    }

    /// Lets the root's `pods` and `plugins` be symlinks. No lookup below them follows one.
    pub(crate) fn following_links(self) -> Self {
        Self { resolve: ResolveFlags::empty(), ..self }
    }

    fn opened(
        fd: rustix::io::Result<OwnedFd>,
        path: PathBuf,
        resolve: ResolveFlags,
    ) -> Result<Option<Self>> {
        match fd {
            Ok(fd) => Ok(Some(Self { fd, path, resolve })),
            Err(Errno::NOENT) => Ok(None),
            Err(Errno::XDEV) => Err(Error::Mounted(path)),
            Err(Errno::LOOP | Errno::NOTDIR) => Err(Error::NotADirectory(path)),
            Err(errno) => Err(Error::io("open", &path, errno)),
        }
    }

    fn lookup(&self, name: &Path, flags: OFlags, how: ResolveFlags) -> rustix::io::Result<OwnedFd> {
        lookup::open(self.as_fd(), name, flags, how)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn identity(&self) -> Result<Identity> {
        let stat = fs::fstat(self).doing("examine", &self.path)?;
        Ok((stat.st_dev, stat.st_ino))
    }

    /// Whether it is the top directory of a mount.
    pub(crate) fn is_mount_root(&self) -> Result<bool> {
        lookup::is_mount_root(self.as_fd()).doing("examine", &self.path)
    }

    pub(crate) fn is_read_only(&self) -> Result<bool> {
        let flags = fs::fstatvfs(self).doing("examine", &self.path)?.f_flag;
        Ok(flags.contains(fs::StatVfsMountFlags::RDONLY))
    }

    /// Opens a subdirectory, if there is one.
    pub(crate) fn child(&self, name: impl AsRef<Path>) -> Result<Option<Self>> {
        let name = name.as_ref();
        let fd = if self.may_be_link(name) {
            fs::openat(self, name, LIST, Mode::empty())
        } else {
            self.lookup(name, LIST, self.resolve | NO_SYMLINKS)
        };
        Self::opened(fd, self.path.join(name), CONFINED)
    }

    fn may_be_link(&self, name: &Path) -> bool {
        self.resolve.is_empty() && [PODS, PLUGINS].iter().any(|it| name == Path::new(it))
    }

    /// Opens a directory some levels down, if there is one.
    pub(crate) fn descend(&self, path: impl AsRef<Path>) -> Result<Option<Self>> {
        let mut names = path.as_ref().iter();
        let first = self.child(names.next().unwrap_or(OsStr::new(".")))?;
        let (Some(top), false) = (&first, names.as_path().as_os_str().is_empty()) else {
            return Ok(first);
        };
        // One lookup is enough unless it fails. Then single steps find the name to blame.
        top.child(names.as_path()).or_else(|_| {
            let second = top.child(names.next().unwrap_or_default())?;
            names.try_fold(second, |dir, name| dir.map_or(Ok(None), |dir| dir.child(name)))
        })
    }

    /// Opens a subdirectory through any mounts on the way. This touches those volumes.
    pub(crate) fn enter(&self, path: impl AsRef<Path>) -> Result<Option<Self>> {
        let path = path.as_ref();
        let mut names = path.iter();
        if let Some(first) = names.next().filter(|first| self.may_be_link(first.as_ref())) {
            let rest = Path::new(".").join(names.as_path());
            return self.child(first)?.map_or(Ok(None), |top| top.enter(rest));
        }
        Self::opened(self.lookup(path, LIST, NO_SYMLINKS), self.path.join(path), CONFINED)
    }

    /// Opens the directory that this one now lies in.
    pub(crate) fn parent(&self) -> Result<Option<Self>> {
        let fd = self.lookup(Path::new(".."), LIST, ResolveFlags::NO_XDEV);
        Self::opened(fd, self.path.parent().unwrap_or(&self.path).into(), CONFINED)
    }

    /// The same directory with nothing mounted in it, now or later.
    pub(crate) fn beneath_mounts(&self) -> Result<Self> {
        let action = "look beneath the mounts in";
        let flags = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_EMPTY_PATH;
        // Once `tree` is closed the clone is in no namespace and no peer group, so no mount can
        // propagate to it. It lasts while a directory in it is open.
        let tree = open_tree(self, "", flags).doing(action, &self.path)?;
        let fd = fs::openat(tree, ".", LIST, Mode::empty()).doing(action, &self.path)?;
        Ok(Self { fd, path: self.path.clone(), resolve: CONFINED })
    }

    /// The names of its entries, sorted.
    pub(crate) fn names(&self) -> Result<Vec<OsString>> {
        Ok(self.entries()?.into_iter().map(|(name, _)| name).collect())
    }

    /// Its entries by name, each with the type that lies beneath any mount. Not every filesystem
    /// tells that.
    pub(crate) fn entries(&self) -> Result<Vec<(OsString, FileType)>> {
        let mut entries = Vec::new();
        for entry in fs::Dir::read_from(self).doing("list", &self.path)? {
            let entry = entry.doing("list", &self.path)?;
            match entry.file_name().to_bytes() {
                b"." | b".." => {}
                name => entries.push((OsStr::from_bytes(name).to_owned(), entry.file_type())),
            }
        }
        entries.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(entries)
    }

    /// Whether the directory lists a name. The name is not looked up, so a mount on it is
    /// untouched.
    pub(crate) fn has(&self, name: &str) -> Result<bool> {
        for entry in fs::Dir::read_from(self).doing("list", &self.path)? {
            if entry.doing("list", &self.path)?.file_name().to_bytes() == name.as_bytes() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// A handle on an entry. A mount point gives [`Error::Mounted`].
    pub(crate) fn inode(&self, name: impl AsRef<Path>) -> Result<Option<Inode>> {
        let name = name.as_ref();
        match self.lookup(name, OFlags::PATH | OFlags::NOFOLLOW, CONFINED).and_then(Inode::new) {
            Ok(inode) => Ok(Some(inode)),
            Err(Errno::NOENT) => Ok(None),
            Err(Errno::XDEV) => Err(Error::Mounted(self.path.join(name))),
            Err(errno) => Err(Error::io("examine", &self.path.join(name), errno)),
        }
    }

    pub(crate) fn kind(&self, name: impl AsRef<Path>) -> Result<Option<Kind>> {
        match self.inode(name) {
            Err(Error::Mounted(_)) => Ok(Some(Kind::Mount)),
            inode => Ok(inode?.map(|inode| inode.kind())),
        }
    }

    /// Reads a regular file of at most `limit` bytes. It opens nothing else.
    pub(crate) fn read(&self, name: &str, limit: usize) -> Result<SmallFile> {
        match self.kind(name)? {
            None => return Ok(SmallFile::Absent),
            Some(Kind::EmptyFile | Kind::File) => {}
            Some(Kind::Mount) => return Err(Error::Mounted(self.path.join(name))),
            Some(_) => return Ok(SmallFile::NotAFile),
        }
        let mut bytes = Vec::with_capacity(512);
        let mut content = self.open_file(name)?.take(limit as u64 + 1);
        content.read_to_end(&mut bytes).doing("read", &self.path.join(name))?;
        Ok(if bytes.len() > limit { SmallFile::TooLarge } else { SmallFile::Content(bytes) })
    }

    fn open_file(&self, name: &str) -> Result<File> {
        // Should a FIFO take the file's place just now, opening it must not wait.
        let fd = self.lookup(name.as_ref(), OFlags::RDONLY | OFlags::NONBLOCK, CONFINED);
        fd.map(File::from).doing("open", &self.path.join(name))
    }

    /// Makes a subdirectory, and says whether it is new.
    pub(crate) fn make_dir(&self, name: impl AsRef<Path>, mode: Mode) -> Result<bool> {
        match fs::mkdirat(self, name.as_ref(), mode) {
            Err(Errno::EXIST) => Ok(false),
            made => made.map(|()| true).doing("create the directory", &self.path.join(name)),
        }
    }

    /// Opens a directory some levels down, and creates any missing ones. Every directory on the
    /// path is then durable, even one that an earlier run created and did not sync.
    pub(crate) fn create(&self, path: impl AsRef<Path>, mode: Mode) -> Result<Self> {
        self.create_and(path, mode, |_| Ok(()))
    }

    /// As [`Self::create`], but calls `populate` on the directory before the path is synced, so
    /// that the filesystem's journal commits everything at once.
    pub(crate) fn create_and(
        &self,
        path: impl AsRef<Path>,
        mode: Mode,
        populate: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<Self> {
        let mut names = path.as_ref().iter();
        let (mut last, mut way) =
            (self.create_child(names.next().unwrap_or(OsStr::new(".")), mode)?, Vec::new());
        for name in names {
            let child = last.create_child(name, mode)?;
            way.push(std::mem::replace(&mut last, child));
        }
        populate(&last)?;
        way.iter().rev().chain([self]).try_for_each(Self::sync)?;
        Ok(last)
    }

    fn create_child(&self, name: &OsStr, mode: Mode) -> Result<Self> {
        if let Some(child) = self.child(name)? {
            return Ok(child);
        }
        let new = self.make_dir(name, mode)?;
        let child = self.child(name)?.ok_or_else(|| self.missing(name))?;
        if new {
            // The umask has no say.
            fs::fchmod(&child, mode).doing("set the mode of", &child.path)?;
        }
        Ok(child)
    }

    /// The error for an entry that should be there.
    pub(crate) fn missing(&self, name: impl AsRef<Path>) -> Error {
        Error::io("open", &self.path.join(name), Errno::NOENT)
    }

    /// Makes a file that does not exist yet.
    pub(crate) fn create_file(&self, name: &str) -> Result<File> {
        self.create_file_as(name, FILE_MODE)
    }

    fn create_file_as(&self, name: &str, mode: Mode) -> Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let path = self.path.join(name);
        // With `EXCL`, a symlink or a mount at the name is an error.
        let fd = fs::openat(self, name, flags, mode).doing("create", &path)?;
        fs::fchmod(&fd, mode).doing("set the mode of", &path)?;
        Ok(fd.into())
    }

    /// Replaces a file atomically and durably, by way of its [`draft`].
    pub(crate) fn replace(&self, name: &str, content: &[u8]) -> Result<()> {
        self.replace_as(name, content, FILE_MODE)
    }

    /// As [`Self::replace`], with this mode.
    pub(crate) fn replace_as(&self, name: &str, content: &[u8], mode: Mode) -> Result<()> {
        let draft = draft(name);
        self.unlink(&draft)?;
        let mut file = self.create_file_as(&draft, mode)?;
        let written = file
            .write_all(content)
            .and_then(|()| file.sync_all())
            .and_then(|()| Ok(fs::renameat(self, &draft, self, name)?));
        if written.is_err() {
            let _ = self.unlink(&draft);
        }
        written.doing("write", &self.path.join(name))?;
        self.sync()
    }

    /// Makes the directory's entries durable.
    pub(crate) fn sync(&self) -> Result<()> {
        match fs::fsync(self) {
            // Some filesystems have no such call for directories.
            Err(Errno::INVAL) => Ok(()),
            synced => synced.doing("sync", &self.path),
        }
    }

    /// Makes a file that is already there durable, with its name.
    pub(crate) fn sync_file(&self, name: &str) -> Result<()> {
        self.open_file(name)?.sync_all().doing("sync", &self.path.join(name))?;
        self.sync()
    }

    /// Unlinks anything but a directory, if it is there.
    pub(crate) fn unlink(&self, name: impl AsRef<Path>) -> Result<()> {
        let name = name.as_ref();
        match fs::unlinkat(self, name, AtFlags::empty()) {
            Err(Errno::NOENT) => Ok(()),
            // A read-only filesystem refuses before it looks.
            Err(Errno::ROFS) if self.kind(name)?.is_none() => Ok(()),
            unlinked => unlinked.doing("remove", &self.path.join(name)),
        }
    }

    /// Removes an entry if it is an empty directory, and says whether the name is now free.
    pub(crate) fn remove_dir(&self, name: impl AsRef<Path>) -> Result<bool> {
        let name = name.as_ref();
        match fs::unlinkat(self, name, AtFlags::REMOVEDIR) {
            Ok(()) | Err(Errno::NOENT) => Ok(true),
            Err(Errno::NOTEMPTY | Errno::EXIST | Errno::NOTDIR | Errno::BUSY) => Ok(false),
            // A read-only filesystem refuses before it looks.
            Err(errno) => match self.child(name) {
                Ok(None) => Ok(true),
                Ok(Some(dir)) if !dir.names()?.is_empty() => Ok(false),
                _ => Err(Error::io("remove", &self.path.join(name), errno)),
            },
        }
    }

    /// Removes the directory at `path` and then its parents, while they are empty and lie below
    /// `keep`. Both paths are relative to this directory.
    pub(crate) fn prune(&self, path: &Path, keep: impl AsRef<Path>) -> Result<()> {
        for dir in path.ancestors().take_while(|&dir| dir != keep.as_ref()) {
            let (Some(parent), Some(name)) = (dir.parent(), dir.file_name()) else { break };
            match self.descend(parent) {
                Ok(Some(parent)) if !parent.remove_dir(name)? => break,
                Ok(_) => {}
                Err(Error::Mounted(_) | Error::NotADirectory(_)) => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

/// The name under which a file is written before it takes its own.
pub(crate) fn draft(name: &str) -> String {
    format!("{name}.new")
}

/// Repeats `build` for as long as a concurrent removal takes a directory that it needs.
pub(crate) fn retry_on_removal<T>(mut build: impl FnMut() -> Result<T>) -> Result<T> {
    for _ in 1..ATTEMPTS {
        match build() {
            Err(error) if error.errno() == Some(Errno::NOENT) => {}
            built => return built,
        }
    }
    build()
}
