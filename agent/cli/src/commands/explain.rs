//! `mountwarden explain`.

use std::{ffi::OsString, os::unix::ffi::OsStringExt, path::Path, process::ExitCode};

use anyhow::{Result, ensure};
use clap::Args;
use mountwarden_output::{status, table};
use mountwarden_proto::control::{
    ExplainRequest, ExplainedPlace, ExplainedVolume, Explanation, explainer_client::ExplainerClient,
};
use mountwarden_report::who;
use mountwarden_trace::Escaped;

use crate::{
    args::ShowArgs,
    client::{PATIENCE, answer, channel},
};

#[derive(Args)]
pub(crate) struct ExplainArgs {
    /// A path, a pod or claim as NS/NAME, or a volume's name or handle.
    #[arg(value_name = "PATH|NS/POD|VOLUME")]
    subject: OsString,
    /// How many of the latest events to list.
    #[arg(long, value_name = "COUNT", default_value_t = 15)]
    history: u32,
    #[command(flatten)]
    show: ShowArgs,
}

pub(crate) async fn explain(args: ExplainArgs) -> Result<ExitCode> {
    ensure!(!args.subject.is_empty(), "name a path, a pod, a claim or a volume");
    let path = Path::new(&args.subject);
    let is_path = path.is_absolute() || path.starts_with(".") || path.starts_with("..");
    // Looking the path up could hang on the very mount that is asked about.
    let subject = if is_path { lexical(&std::path::absolute(path)?) } else { args.subject };
    let mut agent = ExplainerClient::new(channel(&args.show.control.socket).await?)
        .max_decoding_message_size(usize::MAX);
    let request = ExplainRequest { subject: subject.into_vec(), history: args.history };
    let explanation = answer(agent.explain(request), 4 * PATIENCE).await?;
    args.show.output.print(&explanation, text)
}

fn lexical(path: &Path) -> OsString {
    let mut plain = std::path::PathBuf::new();
    path.components().for_each(|part| match part {
        std::path::Component::ParentDir => _ = plain.pop(),
        part => plain.push(part),
    });
    plain.into()
}

fn text(explanation: &Explanation) -> String {
    let Explanation {
        node, subject, summary, volumes, holders, findings, history, caveats, ..
    } = explanation;
    let head = [("Subject", format!("{subject}, on node {node}")), ("Summary", summary.clone())];
    let caveats = caveats.iter().map(|caveat| ("Caveat", caveat.clone()));
    let mut sections = vec![status::labelled(head.into_iter().chain(caveats))];
    sections.extend(volumes.iter().map(volume));
    if !holders.is_empty() {
        let row = |it: &mountwarden_proto::control::MountHolder| {
            [it.process.as_ref().map(who).unwrap_or_default(), it.hold.clone()]
        };
        sections.push(table(["HOLDER", "HOW"], holders.iter().map(row)));
    }
    if !findings.is_empty() {
        sections.push(status::findings(findings));
    }
    if !history.is_empty() {
        let rows = history.iter().map(|it| [it.time.clone(), it.kind.clone(), it.text.clone()]);
        sections.push(table(["TIME", "KIND", "WHAT"], rows));
    }
    sections.join("\n")
}

fn volume(volume: &ExplainedVolume) -> String {
    let names = [
        ("claim", &volume.claim),
        ("driver", &volume.driver),
        ("handle", &volume.handle),
        ("plugin", &volume.plugin),
    ];
    let names: String = names
        .iter()
        .filter_map(|(label, name)| Some(format!(", {label} {}", name.as_ref()?)))
        .collect();
    let location = |location: &ExplainedPlace| {
        let pod = location
            .pod
            .as_ref()
            .map(|pod| format!(" of {}", pod.name.as_ref().unwrap_or(&pod.uid)));
        let role = format!("{}{}", location.role, pod.unwrap_or_default());
        let waits = location.obstacle.clone().unwrap_or_default();
        [role, location.desired.clone(), location.recorded.clone(), location.mounted.clone(), waits]
    };
    let places = table(
        ["PLACE", "DESIRED", "RECORDED", "MOUNTED", "WAITS FOR"],
        volume.places.iter().map(location),
    );
    let links = volume.chain.iter().map(|link| {
        let state =
            if link.broken { format!("BROKEN: {}", link.state) } else { link.state.clone() };
        [link.role.clone(), state, link.name.clone()]
    });
    let chain = if volume.chain.is_empty() {
        String::new()
    } else {
        table(["CHAIN", "STATE", "NAME"], links)
    };
    let indented: String = (places + &chain).lines().map(|line| format!("  {line}\n")).collect();
    format!("Volume {}\n{indented}", Escaped(format!("{}{names}", volume.name)))
}
