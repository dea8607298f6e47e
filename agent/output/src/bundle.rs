//! Saves a bundle.

use std::{
    fs::{self, File},
    io::{self, BufWriter, IsTerminal, Write},
    path::Path,
};

use anyhow::{Context, Result, ensure};

/// Writes a bundle whole or not at all, so that only its owner can read it.
pub fn save(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    if path == Path::new("-") {
        ensure!(!io::stdout().is_terminal(), "a bundle is no text: name a file, or redirect it");
        return write(&mut io::stdout());
    }
    let draft = path.with_added_extension(format!("{}.part", std::process::id()));
    let save = || {
        let replaceable = |old: fs::Metadata| {
            let is_bundle = |file| mountwarden_replay::bundle::read(file, |_| Ok(())).is_ok();
            old.is_file() && (old.len() == 0 || File::open(path).is_ok_and(is_bundle))
        };
        ensure!(fs::symlink_metadata(path).ok().is_none_or(replaceable), "something else is there");
        let mut options = File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let mut file = BufWriter::new(options.write(true).create_new(true).open(&draft)?);
        let written = write(&mut file)
            .and_then(|()| Ok(file.flush().and_then(|()| fs::rename(&draft, path))?));
        written.inspect_err(|_| _ = fs::remove_file(&draft))
    };
    save().with_context(|| format!("can't write the bundle {path:?}"))?;
    eprintln!("mountwarden: wrote {path:?}");
    Ok(())
}
