//! Calls the agent on its control socket.

use std::{
    io::{self, ErrorKind},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use hyper_util::rt::TokioIo;
use mountwarden_proto::control::control_client::ControlClient;
use tokio::net::UnixStream;
use tonic::{
    Code,
    transport::{Channel, Endpoint},
};

/// How long the agent may take to answer what it need not wait for.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) async fn connect(socket: &Path) -> Result<ControlClient<Channel>> {
    Ok(ControlClient::new(channel(socket).await?).max_decoding_message_size(usize::MAX))
}

/// A connection to the control socket, for any of its services.
pub(crate) async fn channel(socket: &Path) -> Result<Channel> {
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

pub(crate) async fn answer<T>(
    call: impl Future<Output = tonic::Result<tonic::Response<T>>>,
    patience: Duration,
) -> Result<T> {
    match tokio::time::timeout(patience, call).await {
        Ok(Ok(response)) => Ok(response.into_inner()),
        Ok(Err(status))
            if matches!(
                status.code(),
                Code::NotFound | Code::InvalidArgument | Code::FailedPrecondition
            ) =>
        {
            Err(anyhow!("{}", status.message()))
        }
        Ok(Err(status)) => Err(anyhow!("the agent did not answer: {}", status.message())),
        Err(_) => Err(anyhow!("the agent did not answer in {}s", patience.as_secs())),
    }
}
