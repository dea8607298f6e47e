//! `<root>/controller`, which holds the provisioner's records.

use std::path::{Path, PathBuf};

use rustix::{fs::Mode, io::Errno};

use crate::{
    Error, Result,
    dir::{Dir, SmallFile},
};

const NAME: &str = "controller";
/// More than a manifest and a driver's reply can give together.
const LIMIT: usize = 64 << 20;

/// A record's path, and its content.
type RecordFile = (PathBuf, Vec<u8>);

/// The directory of the provisioner's records. It is made with the first of them.
#[derive(Clone, Debug)]
pub struct ControllerDir {
    root: PathBuf,
}

impl ControllerDir {
    /// The directory under this root.
    pub fn new(root: &Path) -> Self {
        Self { root: root.into() }
    }

    /// Reads each file whose name ends in `.json`.
    pub fn read_all(&self) -> Result<Vec<Result<RecordFile>>> {
        let Some(root) = Dir::top(&self.root)? else { return Ok(Vec::new()) };
        let Some(dir) = root.child(NAME)? else { return Ok(Vec::new()) };
        let names = dir.names()?;
        let names = names.iter().filter_map(|it| it.to_str()).filter(|it| it.ends_with(".json"));
        Ok(names.filter_map(|name| read(&dir, name).transpose()).collect())
    }

    /// Replaces a record, or with `None` removes it. Once it returns, that outlasts a power cut.
    pub fn put(&self, name: &str, content: Option<&[u8]>) -> Result<()> {
        let root = Dir::top(&self.root)?;
        let root = root.ok_or_else(|| Error::io("open", &self.root, Errno::NOENT))?;
        let dir = root.create(NAME, Mode::RWXU)?;
        match content {
            Some(content) => dir.replace_as(name, content, Mode::RUSR | Mode::WUSR),
            None => dir.unlink(name).and_then(|()| dir.sync()),
        }
    }
}

fn read(dir: &Dir, name: &str) -> Result<Option<RecordFile>> {
    let path = dir.path().join(name);
    let reason = match dir.read(name, LIMIT)? {
        SmallFile::Absent => return Ok(None),
        SmallFile::Content(content) => return Ok(Some((path, content))),
        SmallFile::NotAFile => "it is not a file",
        SmallFile::TooLarge => "it is larger than 64 MiB",
    };
    Err(Error::Refused { action: "read", path, reason })
}

#[cfg(test)]
mod tests {
    use std::{
        fs,
        os::unix::fs::{MetadataExt, symlink},
    };

    use super::*;

    #[test]
    fn a_record_is_written_read_and_removed() {
        let root = tempfile::tempdir().unwrap();
        let dir = ControllerDir::new(root.path());
        assert!(dir.read_all().unwrap().is_empty());
        dir.put("a.json", Some(b"one")).unwrap();
        let read = Vec::from_iter(dir.read_all().unwrap().into_iter().map(Result::unwrap));
        assert_eq!(read, [(root.path().join("controller/a.json"), b"one".to_vec())]);
        assert_eq!(fs::metadata(&read[0].0).unwrap().mode() & 0o777, 0o600);
        dir.put("a.json", None).unwrap();
        assert!(dir.read_all().unwrap().is_empty());
    }

    #[test]
    fn a_symlink_in_the_directorys_place_is_not_followed() {
        let (root, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        fs::write(outside.path().join("a.json"), "theirs").unwrap();
        symlink(outside.path(), root.path().join(NAME)).unwrap();
        let dir = ControllerDir::new(root.path());
        assert!(matches!(dir.read_all(), Err(Error::NotADirectory(_))));
        for content in [Some(&b"ours"[..]), None] {
            assert!(matches!(dir.put("a.json", content), Err(Error::NotADirectory(_))));
        }
        assert_eq!(fs::read(outside.path().join("a.json")).unwrap(), b"theirs");
    }
}
