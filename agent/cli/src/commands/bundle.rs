//! `mountwarden bundle`.

use std::{io::Write, path::PathBuf, process::ExitCode};

use anyhow::{Context, Result};
use clap::Args;
use mountwarden_output::{bundle::save, json};
use mountwarden_proto::control::{
    GetSnapshotRequest, ReadTraceRequest, bundler_client::BundlerClient,
    tracing_client::TracingClient,
};
use mountwarden_replay::{
    ReplayLog,
    bundle::{Bundle, History, Manifest},
};

use crate::{
    args::ControlArgs,
    client::{PATIENCE, answer, channel},
};

#[derive(Args)]
pub(crate) struct BundleArgs {
    /// The file to write. `-` is standard output. Only an earlier bundle is replaced.
    file: PathBuf,
    #[command(flatten)]
    control: ControlArgs,
}

pub(crate) async fn bundle(args: BundleArgs) -> Result<ExitCode> {
    let channel = channel(&args.control.socket).await?;
    let mut agent = BundlerClient::new(channel.clone()).max_decoding_message_size(usize::MAX);
    let snapshot = answer(agent.get_snapshot(GetSnapshotRequest {}), PATIENCE).await?;
    let mut agent = TracingClient::new(channel).max_decoding_message_size(usize::MAX);
    let mut chunks = answer(agent.read(ReadTraceRequest::default()), PATIENCE).await?;
    let mut history = History::default();
    while let Some(chunk) = chunks.message().await.ok().context("the agent has stopped")? {
        history.write_all(&chunk.lines)?;
    }
    let bundle = Bundle {
        status: json(&snapshot.status)?.into(),
        mounts: json(&snapshot.mounts.unwrap_or_default().mounts)?.into(),
        tape: snapshot
            .no_tape
            .is_none()
            .then_some(ReplayLog { checkpoint: snapshot.checkpoint, entries: snapshot.entries }),
        manifest: Manifest {
            node: snapshot.node,
            release: snapshot.release,
            kernel: snapshot.kernel,
            started: snapshot.started,
            taken: snapshot.taken,
            omissions: Vec::from_iter(snapshot.no_tape),
        },
    };
    save(&args.file, |out| Ok(bundle.write(history, out)?))?;
    Ok(ExitCode::SUCCESS)
}
