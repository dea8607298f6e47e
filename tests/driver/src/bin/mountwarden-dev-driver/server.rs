//! The two sockets, served until SIGTERM or SIGINT.

use std::{
    fs::{self, File, Permissions},
    future,
    io::{self, Write},
    os::{
        fd::AsRawFd,
        unix::fs::{FileTypeExt, PermissionsExt},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use http_body_util::{BodyExt, Full};
use mountwarden_proto::{
    csi::{
        controller_server::ControllerServer, identity_server::IdentityServer,
        node_server::NodeServer,
    },
    registration::registration_server::RegistrationServer,
};
use prost::bytes::{BufMut, Bytes};
use tokio::{
    net::UnixListener,
    signal::unix::{SignalKind, signal},
};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{body::Body, transport::Server};
use tower::util::MapResponseLayer;

use crate::{config::Config, dispatch::Driver};

/// Each call has a thread, and a test may make one hang for every volume of a large node.
const CALLS_MAX: usize = 4096;
const OVERSIZE_BYTES: usize = 8 << 20;

/// Marks a response whose body is to be replaced with a huge one.
#[derive(Clone)]
pub(crate) struct Oversize;

pub(crate) fn run(config: Config) -> Result<()> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().max_blocking_threads(CALLS_MAX).build()?;
    let driver = Driver::new(config).context("can't open the journal")?;
    let served = runtime.block_on(serve(driver));
    // A hanging call must not hold up the exit.
    runtime.shutdown_background();
    served
}

async fn serve(driver: Driver) -> Result<()> {
    let config = driver.config();
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let server = || Server::builder().layer(MapResponseLayer::new(inflate));

    let (_endpoint, calls) = Socket::bind(config.endpoint())?;
    let csi = server()
        .add_service(IdentityServer::new(driver.clone()))
        .add_service(NodeServer::new(driver.clone()))
        .add_service(ControllerServer::new(driver.clone()))
        .serve_with_incoming(calls);
    let registrar = async {
        if config.no_registration {
            return future::pending().await;
        }
        let (_socket, calls) = Socket::bind(config.registration_socket())?;
        let service = RegistrationServer::new(driver.clone());
        anyhow::Ok(server().add_service(service).serve_with_incoming(calls).await?)
    };
    let _ = writeln!(io::stdout(), "{} serves at {}", config.name, config.endpoint().display());
    tokio::select! {
        served = csi => Ok(served?),
        served = registrar => served,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}

/// A socket's file, which is removed on drop.
struct Socket(PathBuf);

impl Socket {
    fn bind(path: PathBuf) -> Result<(Self, UnixListenerStream)> {
        let listener = listen(&path).with_context(|| format!("can't listen at {path:?}"))?;
        Ok((Self(path), UnixListenerStream::new(listener)))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

fn listen(path: &Path) -> io::Result<UnixListener> {
    let (dir, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidFilename)?;
    fs::create_dir_all(dir)?;
    if fs::symlink_metadata(path).is_ok_and(|old| old.file_type().is_socket()) {
        fs::remove_file(path)?;
    }
    // An address holds only 107 bytes, and the root may lie deeper than that.
    let dir = File::open(dir)?;
    let listener =
        UnixListener::bind(Path::new(&format!("/proc/self/fd/{}", dir.as_raw_fd())).join(name))?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    Ok(listener)
}

/// The huge reply is a valid one: its only field is one that no message knows.
fn inflate(response: http::Response<Body>) -> http::Response<Body> {
    if response.extensions().get::<Oversize>().is_none() {
        return response;
    }
    let mut message = Vec::new();
    prost::encoding::bytes::encode(9999, &vec![0u8; OVERSIZE_BYTES], &mut message);
    let mut frame = vec![0];
    frame.put_u32(message.len() as u32);
    frame.extend(message);
    let ok = [(http::HeaderName::from_static("grpc-status"), http::HeaderValue::from(0))];
    let trailers = future::ready(Some(Ok(http::HeaderMap::from_iter(ok))));
    response.map(|_| Body::new(Full::new(Bytes::from(frame)).with_trailers(trailers)))
}
