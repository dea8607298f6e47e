//! Visits a tree of any depth, with a bounded number of descriptors and no recursion.

use std::ffi::{OsStr, OsString};

use crate::{
    Error, Result,
    dir::{Dir, Identity, Inode, Kind},
};

/// How many levels keep their directory open. Deeper ones are found again through `..`.
const OPEN_LEVELS: usize = 32;

/// An entry of the tree.
pub(crate) struct Entry<'a> {
    pub(crate) parent: &'a Dir,
    pub(crate) name: &'a OsStr,
    /// `None` for a mount point, which the walk does not enter.
    pub(crate) inode: Option<Inode>,
}

/// A directory that the walk has yet to come back to.
struct Level {
    way_back: WayBack,
    /// The entry that the walk went into.
    entered: OsString,
    unvisited: Vec<OsString>,
}

enum WayBack {
    Open(Dir),
    Closed(Identity),
}

/// Calls `visit` for everything below `top`, and for each directory after its content.
pub(crate) fn walk(top: &Dir, mut visit: impl FnMut(Entry) -> Result<()>) -> Result<()> {
    let Some(mut dir) = top.child(".")? else { return Ok(()) };
    let mut unvisited = dir.names()?;
    let mut above: Vec<Level> = Vec::new();
    loop {
        let (name, may_enter) = match unvisited.pop() {
            Some(name) => (name, true),
            None => {
                let Some(level) = above.pop() else { return Ok(()) };
                dir = climb(&dir, level.way_back)?;
                unvisited = level.unvisited;
                (level.entered, false)
            }
        };
        let inode = match dir.inode(&name) {
            Ok(None) => continue,
            Err(Error::Mounted(_)) => None,
            inode => inode?,
        };
        let is_dir = inode.as_ref().is_some_and(|inode| inode.kind() == Kind::Directory);
        match if is_dir && may_enter { subdirectory(&dir, &name)? } else { None } {
            Some(child) => {
                let unvisited = std::mem::replace(&mut unvisited, child.names()?);
                let way_back = leave(std::mem::replace(&mut dir, child), above.len())?;
                above.push(Level { way_back, entered: name, unvisited });
            }
            None => visit(Entry { parent: &dir, name: &name, inode })?,
        }
    }
}

/// Opens what was a directory a moment ago, if it still is one.
fn subdirectory(dir: &Dir, name: &OsStr) -> Result<Option<Dir>> {
    match dir.child(name) {
        Err(Error::Mounted(_) | Error::NotADirectory(_)) => Ok(None),
        child => child,
    }
}

fn leave(dir: Dir, depth: usize) -> Result<WayBack> {
    Ok(if depth < OPEN_LEVELS { WayBack::Open(dir) } else { WayBack::Closed(dir.identity()?) })
}

fn climb(from: &Dir, way_back: WayBack) -> Result<Dir> {
    match way_back {
        WayBack::Open(dir) => Ok(dir),
        WayBack::Closed(identity) => match from.parent()? {
            Some(parent) if parent.identity()? == identity => Ok(parent),
            _ => Err(Error::refused("go on from", from.path(), "it was moved during the walk")),
        },
    }
}
