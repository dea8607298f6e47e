//! `mountwarden explain`.

use std::{ffi::OsString, os::unix::ffi::OsStringExt, path::Path, process::ExitCode};

use anyhow::{Result, ensure};
use clap::Args;
use mountwarden_output::{explanation, name};
use mountwarden_proto::control::{ExplainRequest, explainer_client::ExplainerClient};

use crate::{
    args::{NamespaceArg, ShowArgs},
    client::{PATIENCE, answer, channel},
};

#[derive(Args)]
pub(crate) struct ExplainArgs {
    /// A path, a pod or claim as NS/NAME or pod/NAME, or a volume's name or handle.
    #[arg(value_name = "PATH|NS/POD|VOLUME")]
    subject: OsString,
    /// How many of the latest events to list.
    #[arg(long, value_name = "COUNT", default_value_t = 15)]
    history: u32,
    #[command(flatten)]
    namespace: NamespaceArg,
    #[command(flatten)]
    show: ShowArgs,
}

pub(crate) async fn explain(args: ExplainArgs) -> Result<ExitCode> {
    ensure!(!args.subject.is_empty(), "name a path, a pod, a claim or a volume");
    let path = Path::new(&args.subject);
    let is_path = path.is_absolute() || path.starts_with(".") || path.starts_with("..");
    // Looking the path up could hang on the very mount that is asked about.
    let subjects = match args.subject.to_str() {
        _ if is_path => vec![lexical(&std::path::absolute(path)?)],
        Some(word) => {
            name::meanings(word, args.namespace.get()).into_iter().map(Into::into).collect()
        }
        None => vec![args.subject],
    };
    let mut agent = ExplainerClient::new(channel(&args.show.control.socket).await?)
        .max_decoding_message_size(usize::MAX);
    let mut first_error = None;
    for subject in subjects {
        let request = ExplainRequest { subject: subject.into_vec(), history: args.history };
        match answer(agent.explain(request), 4 * PATIENCE).await {
            Ok(found) => return args.show.output.print(&found, explanation::text),
            Err(error) => _ = first_error.get_or_insert(error),
        }
    }
    first_error.map_or(Ok(ExitCode::FAILURE), Err)
}

fn lexical(path: &Path) -> OsString {
    let mut plain = std::path::PathBuf::new();
    path.components().for_each(|part| match part {
        std::path::Component::ParentDir => _ = plain.pop(),
        part => plain.push(part),
    });
    plain.into()
}
