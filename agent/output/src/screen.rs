//! Fits text to the terminal. Where there is none, lines and paths stay whole, for `grep`.

use std::{env, io};

use anstream::{AutoStream, ColorChoice};
use anstyle::{AnsiColor, Style};
use comfy_table::{ColumnConstraint, ContentArrangement, Table, Width, presets::NOTHING};
use mountwarden_trace::Escaped;
use terminal_size::terminal_size_of;
use textwrap::{Options, WordSplitter, fill};

/// A narrower terminal is treated as this wide.
const NARROWEST: usize = 40;
/// A longer path is shortened.
const LONGEST_PATH: usize = 40;
/// How much is kept of a UID or a digest.
const SHORT_ID: usize = 8;
const LABEL: usize = 14;

/// Where text goes. The default is a pipe. Each method escapes the text that it is given.
#[derive(Clone, Copy, Default)]
pub struct Screen {
    width: Option<usize>,
    has_colour: bool,
    /// Nothing is shortened or left out.
    pub is_wide: bool,
}

impl Screen {
    /// Standard output. `COLUMNS` overrides the terminal's width, and `NO_COLOR` its colour.
    pub fn of_stdout(is_wide: bool) -> Self {
        let given = env::var("COLUMNS").ok().and_then(|columns| columns.parse().ok());
        let width = given.or_else(|| Some(terminal_size_of(io::stdout())?.0.0));
        Self {
            width: width.filter(|_| !is_wide).map(|width: u16| usize::from(width).max(NARROWEST)),
            has_colour: AutoStream::choice(&io::stdout()) != ColorChoice::Never,
            is_wide,
        }
    }

    /// Whether lines are wrapped.
    pub fn is_narrow(self) -> bool {
        self.width.is_some()
    }

    /// Colours a text by a word such as `critical` or `ok`. It does not escape the text.
    pub fn paint(self, tone: &str, text: &str) -> String {
        let style = match tone {
            _ if !self.has_colour => Style::new(),
            "critical" | "failed" => AnsiColor::Red.on_default().bold(),
            "warning" => AnsiColor::Yellow.on_default().bold(),
            "ok" => AnsiColor::Green.on_default(),
            _ => Style::new().bold(),
        };
        format!("{style}{text}{style:#}")
    }

    /// A paragraph after `head`, with its further lines indented by `indent`. It is as it was
    /// written, since it may hold a command.
    pub fn hanging(self, head: &str, indent: usize, text: &str) -> String {
        let (text, indent) = (Escaped(text).to_string(), " ".repeat(indent));
        let Some(width) = self.width else { return format!("{head}{text}\n") };
        let options = Options::new(width).initial_indent(head).subsequent_indent(&indent);
        fill(&text, options.word_splitter(WordSplitter::NoHyphenation)) + "\n"
    }

    /// A line for each label and its text.
    pub fn labelled(self, lines: impl Iterator<Item = (&'static str, String)>) -> String {
        let line = |(label, text): (&str, String)| {
            self.hanging(&format!("{:<LABEL$}", format!("{label}:")), LABEL, &self.shortened(&text))
        };
        lines.map(line).collect()
    }

    /// Aligned columns. Where they must wrap, those that are narrow stay whole.
    pub fn table<const N: usize>(
        self,
        header: [&str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> String {
        let mut table = Table::new();
        table.load_preset(NOTHING).set_header(header);
        table.add_rows(rows.into_iter().map(|row| row.map(|it| Escaped(self.shortened(&it)))));
        table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
        if let Some(width) = self.width.and_then(|width| u16::try_from(width).ok()) {
            let least =
                |width: u16| ColumnConstraint::LowerBoundary(Width::Fixed(width.min(8) + 2));
            let widths = table.column_max_content_widths();
            table.set_content_arrangement(ContentArrangement::Dynamic).set_width(width);
            table.set_constraints(widths.into_iter().map(least));
        }
        table.trim_fmt() + "\n"
    }

    /// The same screen, for text that will be indented by this much.
    pub fn indented(self, by: usize) -> Self {
        Self { width: self.width.map(|width| width - by), ..self }
    }

    /// Shortens each long path in a text.
    pub fn shortened(self, text: &str) -> String {
        let word = |word: &str| match word.starts_with('/') && word.len() > LONGEST_PATH {
            true if self.is_narrow() => short_path(word),
            _ => word.into(),
        };
        // A bind's source is two paths, as in `/dev/vda[/volumes/data]`.
        let parts = |it: &str| Vec::from_iter(it.split('[').map(word)).join("[");
        Vec::from_iter(text.split(' ').map(parts)).join(" ")
    }
}

/// Keeps a path's last two names, and the start of its pod's UID.
fn short_path(path: &str) -> String {
    let names = Vec::from_iter(path.split('/').skip(1));
    let (above, last) = names.split_at(names.len().saturating_sub(2));
    let uid = above.windows(2).find(|pair| pair[0] == "pods").map(|pair| pair[1]);
    let short = |name: &str| {
        let is_id = name.len() >= 32 && name.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
        if is_id { format!("{}…", &name[..SHORT_ID]) } else { name.into() }
    };
    let kept = Vec::from_iter(uid.into_iter().chain(last.iter().copied()).map(short));
    format!("{}/{}", if above.is_empty() { "" } else { "…" }, kept.join("/"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const TARGET: &str = "/var/lib/kubelet/pods/0a1b2c3d-0000-4000-8000-000000000001/volumes/kubernetes.io~csi/pv/mount";

    #[test]
    fn a_terminal_gets_short_paths_and_wrapped_lines_and_a_pipe_gets_them_whole() {
        let (terminal, text) =
            (Screen { width: Some(40), ..Screen::default() }, format!("at {TARGET}"));
        assert_eq!(terminal.shortened(&text), "at …/0a1b2c3d…/pv/mount");
        assert_eq!(
            terminal.shortened(&format!("/dev/vda[{TARGET}]")),
            "/dev/vda[…/0a1b2c3d…/pv/mount]"
        );
        assert_eq!(Screen::default().shortened(&text), text);
        let long = "word ".repeat(30) + "\x1b[2J";
        let shown =
            terminal.hanging("x: ", 3, &long) + &terminal.table(["A", "B"], [["a".into(), long]]);
        assert!(shown.lines().all(|line| line.chars().count() <= 40), "{shown}");
        assert!(!shown.contains('\x1b'));
    }
}
