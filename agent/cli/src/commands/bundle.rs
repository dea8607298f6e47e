//! `mountwarden bundle`.

use std::{
    fs::{self, File},
    io::{self, BufWriter, IsTerminal, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use mountwarden_proto::control::{
    GetSnapshotRequest, ReadTraceRequest, bundler_client::BundlerClient,
    tracing_client::TracingClient,
};
use mountwarden_replay::{
    ReplayLog,
    bundle::{Bundle, History, Manifest},
};

use super::{PATIENCE, answer, channel, json};
use crate::args::ControlArgs;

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

/// Has a bundle written whole or not at all, for its owner's eyes only.
pub(crate) fn save(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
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
        let mut file =
            BufWriter::new(File::options().write(true).create_new(true).mode(0o600).open(&draft)?);
        let written = write(&mut file)
            .and_then(|()| Ok(file.flush().and_then(|()| fs::rename(&draft, path))?));
        written.inspect_err(|_| _ = fs::remove_file(&draft))
    };
    save().with_context(|| format!("can't write the bundle {path:?}"))?;
    eprintln!("mountwarden: wrote {path:?}");
    Ok(())
}
