//! The commands other than `run`, and what they share.

pub(crate) mod bundle;
pub(crate) mod check;
pub(crate) mod doctor;
pub(crate) mod explain;
pub(crate) mod manual;
pub(crate) mod mounts;
pub(crate) mod repair;
pub(crate) mod replay;
pub(crate) mod status;
pub(crate) mod trace;
pub(crate) mod wait;

use std::{
    io::{self, ErrorKind, Write},
    path::Path,
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use comfy_table::{Table, presets::NOTHING};
use hyper_util::rt::TokioIo;
use mountwarden_proto::control::control_client::ControlClient;
use serde::Serialize;
use tokio::net::UnixStream;
use tonic::{
    Code,
    transport::{Channel, Endpoint},
};

use crate::text::{Text, inert_json};

/// How long the agent may take to answer what it need not wait for.
const PATIENCE: Duration = Duration::from_secs(30);

async fn connect(socket: &Path) -> Result<ControlClient<Channel>> {
    Ok(ControlClient::new(channel(socket).await?).max_decoding_message_size(usize::MAX))
}

/// A connection to the control socket, for any of its services.
async fn channel(socket: &Path) -> Result<Channel> {
    let stream = UnixStream::connect(socket).await.map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => anyhow!("{socket:?} is for root only: run this with sudo"),
        _ => anyhow!(
            "no agent answers at {socket:?} ({error}): start `mountwarden run`, or name its --socket"
        ),
    })?;
    let mut stream = Some(TokioIo::new(stream));
    let connector = tower::service_fn(move |_| {
        std::future::ready(stream.take().ok_or(io::Error::from(ErrorKind::NotConnected)))
    });
    let channel = Endpoint::from_static("http://localhost").connect_with_connector(connector).await;
    channel.with_context(|| format!("can't talk to the agent at {socket:?}"))
}

async fn answer<T>(
    call: impl Future<Output = tonic::Result<tonic::Response<T>>>,
    patience: Duration,
) -> Result<T> {
    match tokio::time::timeout(patience, call).await {
        Ok(Ok(response)) => Ok(response.into_inner()),
        Ok(Err(status)) if matches!(status.code(), Code::NotFound | Code::InvalidArgument) => {
            Err(anyhow!("{}", status.message()))
        }
        Ok(Err(status)) => Err(anyhow!("the agent did not answer: {}", status.message())),
        Err(_) => Err(anyhow!("the agent did not answer in {}s", patience.as_secs())),
    }
}

pub(crate) fn json(value: &impl Serialize) -> Result<String> {
    Ok(inert_json(&serde_json::to_string_pretty(value)?) + "\n")
}

/// Aligned columns, each cell escaped.
pub(crate) fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_preset(NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(Text)));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt() + "\n"
}

/// A reader that has seen enough, as `head` has, is no error.
pub(crate) fn print(text: &str) -> Result<ExitCode> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(error).context("can't write to standard output")
        }
        _ => Ok(ExitCode::SUCCESS),
    }
}
