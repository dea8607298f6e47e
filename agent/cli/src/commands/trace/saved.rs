//! Reads a trace from a file, from a bundle, or from a flight recorder's folder.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, stdin},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use mountwarden_output::trace::Printer;
use mountwarden_replay::bundle;
use mountwarden_trace::{Reader, recorded_files};

pub(super) fn read(path: &Path, printer: &mut Printer) -> Result<()> {
    let unreadable = |path: &Path| format!("can't read the trace {path:?}");
    if path == Path::new("-") {
        return unpack(stdin().lock(), path, printer);
    }
    let files = match path.is_dir() {
        true => recorded_files(path).with_context(|| unreadable(path))?,
        false => vec![path.into()],
    };
    ensure!(!files.is_empty(), "{path:?} holds no trace; a flight recorder's is <state-dir>/trace");
    files.iter().try_for_each(|path| {
        unpack(BufReader::new(File::open(path).with_context(|| unreadable(path))?), path, printer)
    })
}

fn unpack(mut input: impl BufRead, path: &Path, printer: &mut Printer) -> Result<()> {
    let unreadable = || format!("can't read the trace {path:?}");
    if !bundle::is_gzip(&mut input).with_context(unreadable)? {
        return print(input, path, printer);
    }
    let mut printed = Ok(());
    let read = bundle::read(input, |lines| {
        printed = print(lines, path, printer);
        printed.as_ref().map_or(Err(io::ErrorKind::Interrupted.into()), |()| Ok(()))
    });
    printed.and(read.map(drop).with_context(unreadable))
}

fn print(input: impl BufRead, path: &Path, printer: &mut Printer) -> Result<()> {
    let mut reader = Reader::new(input);
    for event in &mut reader {
        printer.print(&event.with_context(|| format!("can't read the trace {path:?}"))?)?;
    }
    if reader.was_cut() {
        printer.flush()?;
        eprintln!("mountwarden: {path:?} is cut off in its last line, and whole up to there");
    }
    Ok(())
}
