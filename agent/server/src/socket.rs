//! The control socket, which only root, or the agent's own user, may use.

use std::{
    fs::{self, DirBuilder, Permissions},
    future::pending,
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
    pin::pin,
    time::Duration,
};

use mountwarden_proto::control::{
    bundler_server::BundlerServer, containers_server::ContainersServer,
    control_server::ControlServer, explainer_server::ExplainerServer,
    provisioning_server::ProvisioningServer, repairs_server::RepairsServer,
    tracing_server::TracingServer,
};
use mountwarden_runtime::Handle;
use tokio::{
    net::{UnixListener, UnixStream},
    select,
};

use crate::{service::Service, thread::serve_on_thread};

/// The pause after a failed accept, which is most likely for lack of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// How long a listener that says nothing is taken for an agent on its way out.
const EXIT_PATIENCE: Duration = Duration::from_secs(15);

/// Removes the socket's file when it is dropped.
pub struct Socket(PathBuf);

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Waits for an agent that has been told to stop to be gone.
///
/// The kernel takes about a second to detach its programs, and until then it keeps its socket and
/// the root's lock. A live agent writes to a new connection at once, and an exiting one resets it.
pub async fn await_predecessor(path: &Path) {
    if let Ok(stream) = UnixStream::connect(path).await {
        let _ = tokio::time::timeout(EXIT_PATIENCE, stream.readable()).await;
    }
}

/// Serves the control API in the background.
///
/// Once `stopping` has resolved, the server writes nothing to a new connection, so a successor
/// waits until that is reset. The same holds while the main loop's thread is busy with anything but
/// a catch-up.
pub fn listen(
    path: &Path,
    handle: Handle,
    stopping: impl Future<Output = ()> + Send + 'static,
) -> io::Result<Socket> {
    let (listener, socket) = (bind(path)?.into_std()?, Socket(path.into()));
    serve_on_thread("control", async {
        // The server keeps the socket open for as long as it is not dropped.
        let mut server = pin!(serve(UnixListener::from_std(listener)?, handle));
        select! {
            ended = &mut server => ended,
            () = stopping => pending().await,
        }
    })?;
    Ok(socket)
}

async fn serve(listener: UnixListener, handle: Handle) -> io::Result<()> {
    let service = Service(handle.clone());
    let incoming = futures::stream::unfold((listener, handle), async |(listener, handle)| {
        let stream = accept(&listener).await;
        select! {
            Ok(()) = handle.ping() => {}
            _ = handle.long_catch_up() => {}
        }
        Some((io::Result::Ok(stream), (listener, handle)))
    });
    let server = tonic::transport::Server::builder()
        .add_service(BundlerServer::new(service.clone()))
        .add_service(ContainersServer::new(service.clone()))
        .add_service(ControlServer::new(service.clone()))
        .add_service(ExplainerServer::new(service.clone()))
        .add_service(ProvisioningServer::new(service.clone()))
        .add_service(RepairsServer::new(service.clone()))
        .add_service(TracingServer::new(service));
    server.serve_with_incoming(incoming).await.map_err(io::Error::other)
}

fn bind(path: &Path) -> io::Result<UnixListener> {
    if let Some(parent) = path.parent() {
        DirBuilder::new().recursive(true).mode(0o750).create(parent)?;
    }
    match fs::symlink_metadata(path) {
        Ok(found) if !found.file_type().is_socket() => {
            return Err(io::Error::other("a file is in the way"));
        }
        Ok(_) => match std::os::unix::net::UnixStream::connect(path) {
            Ok(_) => {
                return Err(io::Error::other(
                    "another agent listens there: stop it, or choose another socket",
                ));
            }
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => fs::remove_file(path)?,
            Err(error) => return Err(error),
        },
        Err(_) => {}
    }
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    Ok(listener)
}

/// Accepts the next trusted peer. The file's mode alone would leave a moment after the bind.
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
