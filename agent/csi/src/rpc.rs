//! One gRPC call on a Unix socket, and what its failure means.

use std::{
    error::Error,
    fs::File,
    future, io, iter,
    os::fd::AsRawFd,
    panic::AssertUnwindSafe,
    path::{Path, PathBuf},
    time::Duration,
};

use futures::FutureExt;
use hyper_util::rt::TokioIo;
use mountwarden_core::{Effect, Failure};
use tokio::{
    net::UnixStream,
    time::{Instant, timeout},
};
use tonic::{
    Code, Request, Response, Status,
    transport::{Channel, Endpoint},
};

use crate::{request::RequestError, secrecy::Scrubber};

/// The most bytes that a reply may have. A longer one is refused on its length, unread.
pub const REPLY_LIMIT: usize = 256 * 1024;

/// The longest path that a socket address holds.
const ADDRESS_MAX: usize = 107;
/// gRPC can't express a deadline of any length.
const DEADLINE_MAX: Duration = Duration::from_secs(365 * 24 * 3600);

/// How tonic's own complaints about a reply begin. Nothing else tells them from a peer's status.
const TOO_LARGE: &str = "Error, decoded message length too large";
const UNREADABLE: [&str; 6] = [
    "Error deserializing status message",
    "Missing response message",
    "Unexpected EOF decoding stream",
    "failed to decode Protobuf message",
    "grpc-status header missing",
    "protocol error: ",
];

/// Why a call failed. It can hold a secret, so the only way to show it is [`Self::failure`].
pub(crate) enum RpcError {
    /// The request could not be built.
    Invalid(RequestError),
    /// The connection failed, so nothing was sent.
    Unreachable(PathBuf, io::Error),
    /// The deadline passed.
    Late(Duration),
    /// The connection broke, or the reply made no sense.
    Broken(String),
    /// The peer answered with an error.
    Answered(Code, String),
}

impl RpcError {
    fn lost(error: &(dyn Error + 'static)) -> Self {
        let cause = iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error);
        Self::Broken(format!("the connection was lost: {cause}"))
    }

    pub(crate) fn failure(self, method: &str, scrubber: &Scrubber) -> Failure {
        let code = matches!(self, Self::Late(_)).then_some(Code::DeadlineExceeded.into());
        let (effect, cause) = match self {
            Self::Invalid(why) => (Effect::None, why.to_string()),
            Self::Unreachable(socket, error) => {
                (Effect::None, format!("can't connect to {}: {error}", socket.display()))
            }
            Self::Late(deadline) => (Effect::Unknown, format!("no answer within {deadline:?}")),
            Self::Broken(cause) => (Effect::Unknown, cause),
            Self::Answered(code, message) => {
                return Failure {
                    effect: effect_of(code),
                    message: format!("{method}: {code:?}: {}", scrubber.quote(&message)),
                    code: Some(code.into()),
                };
            }
        };
        Failure { effect, message: format!("{method}: {}", scrubber.clean(&cause)), code }
    }
}

/// With these codes a driver says that the work, or an earlier call's, may still be going on.
fn effect_of(code: Code) -> Effect {
    match code {
        Code::Cancelled
        | Code::DeadlineExceeded
        | Code::Unavailable
        | Code::ResourceExhausted
        | Code::Aborted => Effect::Unknown,
        _ => Effect::Ended,
    }
}

impl From<Status> for RpcError {
    fn from(status: Status) -> Self {
        let message = status.message();
        if let Some(cause) = status.source() {
            Self::lost(cause)
        } else if message.starts_with(TOO_LARGE) {
            Self::Broken(format!("the reply is longer than the limit of {REPLY_LIMIT} bytes"))
        } else if UNREADABLE.iter().any(|start| message.starts_with(start)) {
            Self::Broken(format!("the reply can't be read: {message}"))
        } else {
            Self::Answered(status.code(), message.to_owned())
        }
    }
}

impl From<RequestError> for RpcError {
    fn from(error: RequestError) -> Self {
        Self::Invalid(error)
    }
}

/// Calls one method of a generated client, on a connection of its own.
macro_rules! call {
    ($client:ident . $method:ident ($message:expr), $socket:expr, $deadline:expr) => {
        $crate::rpc::unary($socket, $message, $deadline, |channel, request| async move {
            let mut client = $client::new(channel).max_decoding_message_size($crate::REPLY_LIMIT);
            client.$method(request).await
        })
    };
}
pub(crate) use call;

pub(crate) async fn unary<M, R, F: Future<Output = Result<Response<R>, Status>>>(
    socket: &Path,
    message: M,
    deadline: Duration,
    send: impl FnOnce(Channel, Request<M>) -> F,
) -> Result<R, RpcError> {
    let (start, deadline) = (Instant::now(), deadline.min(DEADLINE_MAX));
    let stream = connect(socket).await.map_err(|why| RpcError::Unreachable(socket.into(), why))?;
    let exchange = async {
        let channel = handshake(stream).await.map_err(|error| RpcError::lost(&error))?;
        let mut request = Request::new(message);
        request.set_timeout(deadline);
        Ok(send(channel, request).await?.into_inner())
    };
    // tonic panics on a status whose details are not base64.
    match timeout(deadline, AssertUnwindSafe(exchange).catch_unwind()).await {
        Ok(Ok(Ok(reply))) => Ok(reply),
        Ok(Ok(Err(error))) if start.elapsed() < deadline => Err(error),
        Ok(Err(_panic)) => Err(RpcError::Broken("the reply can't be read".into())),
        // Both ends of the connection know the deadline, and either may be the first to act on it.
        Ok(Ok(Err(_))) | Err(_) => Err(RpcError::Late(deadline)),
    }
}

/// Never waits: a Unix socket accepts or refuses at once.
pub(crate) async fn connect(socket: &Path) -> io::Result<UnixStream> {
    match (socket.parent(), socket.file_name()) {
        // A driver binds a short path in its container. The host's path to it can be of any length.
        (Some(dir), Some(name)) if socket.as_os_str().len() > ADDRESS_MAX => {
            let dir = File::open(dir)?;
            UnixStream::connect(Path::new(&format!("/proc/self/fd/{}", dir.as_raw_fd())).join(name))
                .await
        }
        _ => UnixStream::connect(socket).await,
    }
}

/// The channel has this one stream, so it can never reconnect and send a request twice.
async fn handshake(stream: UnixStream) -> Result<Channel, tonic::transport::Error> {
    let mut stream = Some(TokioIo::new(stream));
    let connector = tower::service_fn(move |_| {
        future::ready(stream.take().ok_or(io::Error::from(io::ErrorKind::ConnectionReset)))
    });
    Endpoint::from_static("http://localhost")
        .http2_max_header_list_size(REPLY_LIMIT as u32)
        .connect_with_connector(connector)
        .await
}
