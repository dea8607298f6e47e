//! Reads a trace from a file, or from a flight recorder's folder.

use std::{
    fs::File,
    io::{BufRead, BufReader, stdin},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use mountwarden_trace::{Reader, recorded_files};

use super::printer::Printer;

pub(super) fn read(path: &Path, printer: &mut Printer) -> Result<()> {
    let unreadable = |path: &Path| format!("can't read the trace {path:?}");
    if path == Path::new("-") {
        return print(stdin().lock(), path, printer);
    }
    let files = match path.is_dir() {
        true => recorded_files(path).with_context(|| unreadable(path))?,
        false => vec![path.into()],
    };
    ensure!(!files.is_empty(), "{path:?} holds no trace; a flight recorder's is <state-dir>/trace");
    files.iter().try_for_each(|path| {
        print(BufReader::new(File::open(path).with_context(|| unreadable(path))?), path, printer)
    })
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
