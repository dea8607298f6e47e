//! Events for people: one aligned line each, with nothing in it that a terminal would act on.

use std::{
    fmt::{self, Display, Formatter, Write},
    time::Duration,
};

use mountwarden_core::steers_terminal;

use crate::{Event, Kind, Pod, Process, State, Volume};

/// As much of a container's id as runtimes show.
const SHORT_ID: usize = 12;

/// Displays its content with control and direction characters escaped.
#[derive(Clone, Copy, Debug)]
pub struct Escaped<T>(pub T);

impl<T: Display> Display for Escaped<T> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut shown = String::new();
        for c in self.0.to_string().chars() {
            if steers_terminal(c) { shown.extend(c.escape_default()) } else { shown.push(c) }
        }
        f.pad(&shown)
    }
}

impl Event {
    /// The heading of the columns that `Display` writes.
    pub const HEADING: &str =
        "TIME                      KIND       RESULT            POD                       WHAT";

    /// The result in one word: `ok`, an error's name, or the state.
    pub fn result(&self) -> &str {
        match (&self.error, self.state) {
            (Some(error), _) => error,
            _ if self.failed() => "failed",
            (_, Some(State::Added)) => "added",
            (_, Some(State::Changed)) => "changed",
            (_, Some(State::Removed)) => "removed",
            (_, Some(State::Started)) => "started",
            (_, Some(State::Waiting)) => "waiting",
            (_, Some(State::Raised)) => "raised",
            (_, Some(State::Cleared)) => "cleared",
            (_, Some(State::Stopped)) => "stopped",
            _ if self.kind == Kind::InFlight => "in flight",
            _ if self.kind == Kind::Gap => "lost",
            _ => "ok",
        }
    }

    /// The event's lane in a timeline: a key that all of a volume's events share, and a name.
    pub(crate) fn lane(&self) -> (String, String) {
        let volume = self.volume.as_ref().filter(|_| self.kind != Kind::Driver);
        match (volume, &self.pod) {
            (Some(volume), _) => {
                let key = volume.handle.clone().unwrap_or_else(|| volume.to_string());
                let name = self
                    .claim
                    .as_ref()
                    .map_or(format!("volume {volume}"), |it| format!("claim {it}"));
                (format!("{:?} {key}", volume.driver), name)
            }
            (None, Some(_)) => ("pods".into(), "pods".into()),
            (None, None) => ("node".into(), "node".into()),
        }
    }

    /// A short title for the event.
    pub(crate) fn title(&self) -> String {
        let own = self.call.as_deref().filter(|_| self.kind == Kind::Csi);
        let what = own.or(self
            .finding
            .as_ref()
            .map(|it| it.kind.as_str())
            .filter(|_| self.kind == Kind::Finding));
        format!("{} {}", what.unwrap_or(self.kind.name()), self.result())
    }

    /// The details besides time, kind, result and pod, on one line. They are not escaped.
    pub fn summary(&self) -> String {
        let of_kernel = self.kind.is_mount_call() || self.process.is_some();
        let mut parts = Vec::new();
        // These do not do all that their kind says.
        let is_a_step =
            self.call.as_deref().is_some_and(|call| call.starts_with("fs") || call == "open_tree");
        parts.extend(self.call.clone().filter(|_| !self.kind.is_mount_call() || is_a_step));
        parts.extend(self.finding.as_ref().map(|finding| finding.kind.clone()));
        if of_kernel {
            parts.extend(self.target.clone().filter(|target| !target.is_empty()));
            parts.extend(self.shown_source().map(|source| format!("from {source}")));
            parts.extend(self.fstype.as_ref().map(|fstype| format!("type {fstype}")));
            parts.extend(self.options.as_ref().map(|options| format!("with {options}")));
        }
        parts.extend((!self.flags.is_empty()).then(|| self.flags.join("|")));
        match (&self.claim, &self.volume) {
            (Some(claim), _) => parts.push(format!("(claim {claim})")),
            (None, Some(volume)) if self.kind == Kind::Driver => parts.push(volume.to_string()),
            (None, Some(volume)) => parts.push(format!("(volume {volume})")),
            (None, None) => {}
        }
        parts.extend(self.process.as_ref().map(|process| format!("by {process}")));
        match self.duration() {
            Some(span) if self.kind == Kind::InFlight => {
                parts.push(format!("for {}", short_duration(span)))
            }
            Some(span) => parts.push(format!("in {}", short_duration(span))),
            None => {}
        }
        parts.extend((self.changes.len() > 1).then(|| format!("[{} mounts]", self.changes.len())));
        parts.extend(self.lost.map(|lost| format!("{lost} lost")));
        let mut summary = parts.join(" ");
        if let Some(message) = &self.message {
            let _ = write!(summary, "{}{message}", if parts.is_empty() { "" } else { ": " });
        }
        summary
    }

    /// The source, followed as in `findmnt` by the directory that was bound, unless it names that.
    fn shown_source(&self) -> Option<String> {
        let source = self.source.as_ref()?;
        let own = self.changes.iter().find(|change| Some(&change.target) == self.target.as_ref());
        let root =
            own.and_then(|change| change.root.as_ref()).filter(|root| !source.ends_with(*root));
        Some(root.map_or(source.clone(), |root| format!("{source}[{root}]")))
    }
}

/// One line, escaped, under [`Event::HEADING`].
impl Display for Event {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let pod = self.pod.as_ref().map_or("-".into(), Pod::to_string);
        let (result, pod, what) = (Escaped(self.result()), Escaped(pod), Escaped(self.summary()));
        write!(f, "{:.3}  {:9}  {result:16}  {pod:24}  {what}", self.time, self.kind.name())
    }
}

/// `namespace/name`, or else the UID. It is not escaped.
impl Display for Pod {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match (&self.namespace, &self.name) {
            (Some(namespace), Some(name)) => write!(f, "{namespace}/{name}"),
            _ => f.write_str(&self.uid),
        }
    }
}

/// The volume's most specific name. It is not escaped.
impl Display for Volume {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let names = [&self.name, &self.handle, &self.spec_name, &self.driver];
        f.write_str(names.into_iter().flatten().next().map_or("?", String::as_str))
    }
}

/// As in `umount (pid 7, user root, container tools of pod ops/debug)`. It is not escaped.
impl Display for Process {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut details = Vec::from_iter(self.pid.map(|pid| format!("pid {pid}")));
        let user = self.user.clone().or(self.uid.map(|uid| uid.to_string()));
        details.extend(user.map(|user| format!("user {user}")));
        details.extend(self.parent_comm.as_ref().map(|parent| format!("child of {parent}")));
        let id = self.container.as_ref().map(|id| id.get(..SHORT_ID).unwrap_or(id));
        let container = match (&self.container_name, id) {
            (Some(name), Some(id)) => Some(format!("container {name} [{id}]")),
            (name, id) => name.as_deref().or(id).map(|known| format!("container {known}")),
        };
        details.extend(match (container, &self.pod) {
            (Some(container), Some(pod)) => Some(format!("{container} of pod {pod}")),
            (None, Some(pod)) => Some(format!("pod {pod}")),
            (Some(container), None) => Some(container),
            (None, None) => (self.cgroup.as_ref().and_then(|path| path.rsplit('/').next()))
                .filter(|unit| !unit.is_empty())
                .map(|unit| format!("in {unit}")),
        });
        details.extend(self.other_namespace.then(|| "in its own mount namespace".into()));
        f.write_str(&self.comm)?;
        if details.is_empty() { Ok(()) } else { write!(f, " ({})", details.join(", ")) }
    }
}

fn short_duration(span: Duration) -> String {
    match span.as_secs() {
        0 => format!("{:.1}ms", span.as_secs_f64() * 1e3),
        1..60 => format!("{:.1}s", span.as_secs_f64()),
        secs => humantime::format_duration(Duration::from_secs(secs)).to_string(),
    }
}
