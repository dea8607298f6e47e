//! The control API, on a Unix socket that only root, or the agent's own user, may use.

use std::{
    fs::{self, DirBuilder, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use mountwarden_core::ObjectRef;
use mountwarden_proto::control::{
    GetStatusRequest, ListMountsRequest, MountList, Status, WaitRequest, WaitResponse,
    control_server::{Control, ControlServer},
    wait_request::Condition,
};
use tokio::net::{UnixListener, UnixStream};
use tonic::{Request, Response};

use super::{Asker, views};
use crate::agent::Agent;

/// The pause after a failed accept, which is most likely for lack of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// How long a listener that says nothing is taken for an agent on its way out.
const EXIT_PATIENCE: Duration = Duration::from_secs(15);

/// The socket's file, which goes when this does.
pub(crate) struct Socket(PathBuf);

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Waits for an agent that has been told to stop to be gone.
///
/// The kernel takes about a second to detach its programs, and until then it keeps its socket and
/// the root's lock. One that lives greets a connection at once; one that is exiting resets it.
pub(crate) async fn await_predecessor(path: &Path) {
    if let Ok(stream) = UnixStream::connect(path).await {
        let _ = tokio::time::timeout(EXIT_PATIENCE, stream.readable()).await;
    }
}

pub(crate) fn serve(path: &Path, asker: Asker) -> Result<Socket> {
    let listener = listen(path).with_context(|| format!("can't listen on --socket {path:?}"))?;
    let incoming = futures::stream::unfold(listener, async |listener| {
        Some((io::Result::Ok(accept(&listener).await), listener))
    });
    let server = tonic::transport::Server::builder().add_service(ControlServer::new(asker));
    tokio::spawn(server.serve_with_incoming(incoming));
    Ok(Socket(path.into()))
}

fn listen(path: &Path) -> Result<UnixListener> {
    if let Some(parent) = path.parent() {
        DirBuilder::new().recursive(true).mode(0o750).create(parent)?;
    }
    match fs::symlink_metadata(path) {
        Ok(found) if !found.file_type().is_socket() => bail!("a file is in the way"),
        Ok(_) => match std::os::unix::net::UnixStream::connect(path) {
            Ok(_) => bail!("another agent listens there: stop it, or choose another socket"),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => fs::remove_file(path)?,
            Err(error) => bail!(error),
        },
        Err(_) => {}
    }
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    Ok(listener)
}

/// The next trusted peer. The file's mode alone would leave a moment after the bind.
async fn accept(listener: &UnixListener) -> UnixStream {
    let trusted = [0, nix::unistd::geteuid().as_raw()];
    loop {
        match listener.accept().await {
            Ok((stream, _)) if stream.peer_cred().is_ok_and(|p| trusted.contains(&p.uid())) => {
                return stream;
            }
            Ok(_) => {}
            Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
    }
}

fn respond<T>(answer: Option<T>) -> tonic::Result<Response<T>> {
    answer.map(Response::new).ok_or_else(|| tonic::Status::unavailable("it is stopping"))
}

#[tonic::async_trait]
impl Control for Asker {
    async fn get_status(&self, _: Request<GetStatusRequest>) -> tonic::Result<Response<Status>> {
        respond(self.ask(views::status).await)
    }

    async fn list_mounts(
        &self,
        _: Request<ListMountsRequest>,
    ) -> tonic::Result<Response<MountList>> {
        respond(self.ask(views::mounts).await)
    }

    async fn wait(&self, request: Request<WaitRequest>) -> tonic::Result<Response<WaitResponse>> {
        let request = request.into_inner();
        let check = match request.condition() {
            Condition::Ready => mountwarden_core::Reconciler::pod_ready,
            Condition::Released => mountwarden_core::Reconciler::pod_released,
            Condition::Unspecified => return Err(tonic::Status::invalid_argument("no condition")),
        };
        let pod = ObjectRef { namespace: request.namespace, name: request.name };
        let check = move |agent: &Agent| check(&agent.reconciler, &pod);
        let holds = check.clone();
        // Just after boot a pod can be ready a moment before the first list has a verdict. Waiting
        // for that too means that a status taken next agrees.
        let met = self.ask_until(move |agent| {
            let listed = agent.reconciler.is_ready() || !agent.problems().is_empty();
            holds(agent).ok().filter(|()| listed)
        });
        let unmet =
            match tokio::time::timeout(Duration::from_millis(request.timeout_millis), met).await {
                Ok(met) => met.map(|()| None),
                Err(_) => {
                    self.ask(move |agent| check(agent).err().map(|why| explain(agent, why))).await
                }
            };
        respond(unmet.map(|unmet| WaitResponse { unmet }))
    }
}

/// A pod that the agent has not seen may be in a manifest that it can't read.
fn explain(agent: &Agent, why: String) -> String {
    match agent.source.problems().first() {
        Some(problem) if !why.contains(problem) => format!("{why}; also, {problem}"),
        _ => why,
    }
}
