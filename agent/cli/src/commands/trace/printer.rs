//! Writes the events that pass a filter, one at a time.

use std::io::{BufWriter, Stdout, Write, stdout};

use anyhow::Result;
use clap::ValueEnum;
use mountwarden_trace::{Event, Filter, Perfetto};

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Form {
    /// Aligned lines.
    Text,
    /// JSON Lines.
    Json,
    /// A file for ui.perfetto.dev, with a track for each volume.
    Perfetto,
}

pub(super) struct Printer {
    form: Form,
    filter: Filter,
    out: BufWriter<Stdout>,
    headed: bool,
    perfetto: Perfetto,
}

impl Printer {
    pub(super) fn new(form: Form, filter: Filter) -> Self {
        Self {
            form,
            filter,
            out: BufWriter::new(stdout()),
            headed: false,
            perfetto: Perfetto::default(),
        }
    }

    pub(super) fn print(&mut self, event: &Event) -> Result<()> {
        match self.form {
            _ if !self.filter.matches(event) => {}
            Form::Text => {
                if !std::mem::replace(&mut self.headed, true) {
                    writeln!(self.out, "{}", Event::HEADING)?;
                }
                writeln!(self.out, "{event}")?;
            }
            Form::Json => event.write_json(&mut self.out)?,
            Form::Perfetto => self.perfetto.write(event, &mut self.out)?,
        }
        Ok(())
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        Ok(self.out.flush()?)
    }

    pub(super) fn finish(mut self) -> Result<()> {
        if let Form::Perfetto = self.form {
            self.perfetto.finish(&mut self.out)?;
        }
        Ok(self.out.flush()?)
    }
}
