//! Writes the events that pass a filter, one at a time.

use std::{
    io::{self, BufWriter, ErrorKind, Stdout, Write, stdout},
    process::ExitCode,
};

use anyhow::Result;
use clap::ValueEnum;
use mountwarden_trace::{Escaped, Event, Filter, Kind, Perfetto, State};

use crate::Screen;

/// The forms of a trace's output.
#[derive(Clone, Copy, ValueEnum)]
pub enum Form {
    /// Lines that fit the terminal.
    Text,
    /// One aligned line for each event, with whole paths, and a CSI call's request and reply.
    Wide,
    /// JSON Lines.
    Json,
    /// A file for ui.perfetto.dev, with a track for each volume.
    Perfetto,
}

/// Writes events to standard output.
pub struct Printer {
    form: Form,
    filter: Filter,
    out: BufWriter<Stdout>,
    screen: Screen,
    /// The last heading: that of the columns, or on a terminal the date.
    heading: String,
    perfetto: Perfetto,
}

impl Printer {
    /// A printer of the events that pass `filter`.
    pub fn new(form: Form, filter: Filter) -> Self {
        Self {
            form,
            filter,
            out: BufWriter::new(stdout()),
            screen: Screen::of_stdout(matches!(form, Form::Wide)),
            heading: String::new(),
            perfetto: Perfetto::default(),
        }
    }

    /// Writes one event, if it passes the filter.
    pub fn print(&mut self, event: &Event) -> Result<()> {
        match self.form {
            _ if !self.filter.matches(event) => {}
            Form::Text if self.screen.is_narrow() => self.print_narrow(event)?,
            Form::Text | Form::Wide => {
                self.head(Event::HEADING)?;
                writeln!(self.out, "{event}")?;
                let exchange = [("request", &event.request), ("reply", &event.reply)];
                for (label, message) in exchange.into_iter().filter(|_| self.screen.is_wide) {
                    if let Some(message) = message {
                        writeln!(self.out, "    {label}: {}", Escaped(message))?;
                    }
                }
            }
            Form::Json => event.write_json(&mut self.out)?,
            Form::Perfetto => self.perfetto.write(event, &mut self.out)?,
        }
        Ok(())
    }

    fn head(&mut self, heading: &str) -> Result<()> {
        if self.heading != heading {
            self.heading = heading.into();
            writeln!(self.out, "{heading}")?;
        }
        Ok(())
    }

    fn print_narrow(&mut self, event: &Event) -> Result<()> {
        let (time, screen) = (format!("{:.3}", event.time), self.screen);
        let (date, time) = time.trim_end_matches('Z').split_once('T').unwrap_or_default();
        self.head(&format!("{date}, in UTC"))?;
        let tone = match (event.kind, event.state) {
            _ if event.failed() => "failed",
            (Kind::Gap | Kind::InFlight, _) | (_, Some(State::Raised)) => "warning",
            _ => "",
        };
        let title = Escaped(format_args!("{} {}", event.kind.name(), event.result())).to_string();
        let pod = event.pod.as_ref().map(|pod| format!("{pod}: ")).unwrap_or_default();
        let (head, what) =
            (format!("{time} {} ", screen.paint(tone, &title)), pod + &event.summary());
        Ok(write!(self.out, "{}", screen.hanging(&head, 4, &screen.shortened(&what)))?)
    }

    /// Shows what has been written so far.
    pub fn flush(&mut self) -> Result<()> {
        Ok(self.out.flush()?)
    }

    /// Ends the output.
    pub fn finish(mut self) -> Result<()> {
        if let Form::Perfetto = self.form {
            self.perfetto.finish(&mut self.out)?;
        }
        Ok(self.out.flush()?)
    }
}

/// Gives the exit code of a printed trace. A reader that has seen enough, as `head` has, is no error.
pub fn exit_code(printed: Result<()>) -> Result<ExitCode> {
    let is_broken_pipe = |error: &io::Error| error.kind() == ErrorKind::BrokenPipe;
    match printed {
        Err(error) if !error.downcast_ref().is_some_and(is_broken_pipe) => Err(error),
        _ => Ok(ExitCode::SUCCESS),
    }
}
