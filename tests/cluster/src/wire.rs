//! TLS to the API server, and just enough HTTP: one request on each connection.

use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, TcpStream},
    path::Path,
    sync::Arc,
};

use mountwarden_test_rig::PATIENCE;
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned,
    pki_types::{CertificateDer, pem::PemObject},
};
use serde_json::Value;

/// Where the API server listens, and how to trust it.
#[derive(Clone)]
pub(crate) struct Endpoint {
    pub(crate) port: u16,
    tls: Arc<ClientConfig>,
}

impl Endpoint {
    #[allow(deprecated, reason = "ring is the provider that the agent itself builds with")]
    pub(crate) fn new(port: u16, certificate: &Path) -> Self {
        let certificate =
            CertificateDer::from_pem_file(certificate).expect("the certificate is PEM");
        let mut roots = RootCertStore::empty();
        roots.add(certificate).expect("the certificate is sound");
        let tls = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
        Self { port, tls: Arc::new(tls) }
    }

    pub(crate) fn connect(&self) -> io::Result<StreamOwned<ClientConnection, TcpStream>> {
        let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port))?;
        socket.set_nodelay(true)?;
        let session = ClientConnection::new(self.tls.clone(), Ipv4Addr::LOCALHOST.into());
        Ok(StreamOwned::new(session.map_err(io::Error::other)?, socket))
    }

    /// An answer that is not JSON comes back as a string.
    pub(crate) fn call(
        &self,
        token: &str,
        method: &str,
        path: &str,
        body: Option<&Value>,
    ) -> io::Result<(u16, Value)> {
        let mut stream = self.connect()?;
        stream.sock.set_read_timeout(Some(PATIENCE))?;
        let body = body.map(Value::to_string).unwrap_or_default();
        let kind = if method == "PATCH" { "merge-patch+json" } else { "json" };
        // An answer to HTTP/1.0 is never chunked.
        let request = format!(
            "{method} {path} HTTP/1.0\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n\
             Content-Type: application/{kind}\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        stream.write_all(request.as_bytes())?;
        let mut answer = String::new();
        stream.read_to_string(&mut answer)?;
        let (_, body) = answer.split_once("\r\n\r\n").ok_or(io::ErrorKind::UnexpectedEof)?;
        let status = status(answer.as_bytes()).ok_or(io::ErrorKind::InvalidData)?;
        Ok((status, serde_json::from_str(body).unwrap_or_else(|_| body.into())))
    }
}

/// The status in the first bytes of an answer.
pub(crate) fn status(answer: &[u8]) -> Option<u16> {
    str::from_utf8(answer.get(9..12)?).ok()?.parse().ok()
}
