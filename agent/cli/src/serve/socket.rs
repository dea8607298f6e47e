//! The control socket, which only root, or the agent's own user, may use.

use std::{
    fs::{self, DirBuilder, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use tokio::net::{UnixListener, UnixStream};
use tonic::service::Routes;

use super::{Asker, bundle, control, explain, repair, trace};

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

pub(crate) fn listen(path: &Path, asker: Asker) -> Result<Socket> {
    let listener = bind(path).with_context(|| format!("can't listen on --socket {path:?}"))?;
    let incoming = futures::stream::unfold(listener, async |listener| {
        Some((io::Result::Ok(accept(&listener).await), listener))
    });
    let services = [bundle::add, control::add, explain::add, repair::add, trace::add];
    let routes = services.iter().fold(Routes::default(), |routes, add| add(routes, asker.clone()));
    let server = tonic::transport::Server::builder().add_routes(routes);
    tokio::spawn(server.serve_with_incoming(incoming));
    Ok(Socket(path.into()))
}

fn bind(path: &Path) -> Result<UnixListener> {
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
