//! `/metrics`, `/healthz` and `/readyz`.

use std::{collections::VecDeque, io, net::SocketAddr, time::Duration};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::get,
};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use mountwarden_report::Snapshot;
use mountwarden_runtime::Handle;
use tokio::{
    net::TcpListener,
    task::{JoinHandle, yield_now},
    time::{sleep, timeout},
};

/// How long a request waits for boot to publish the first snapshot.
const PATIENCE: Duration = Duration::from_secs(5);
const CONNECTIONS: usize = 32;
const LARGEST_HEAD: usize = 16 << 10;
/// How long a request's head may take to arrive, and so how long a connection may be idle.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause after `accept` has failed, as it does at once for as long as no descriptor is free.
const AFTER_ERROR: Duration = Duration::from_millis(100);

/// Serves the three routes in the background.
pub async fn serve_http(address: SocketAddr, handle: Handle) -> io::Result<()> {
    let listener = TcpListener::bind(address).await?;
    tracing::info!("serving metrics at http://{}/metrics", listener.local_addr()?);
    let routes = Router::new()
        .route("/healthz", get(|handle| reply(handle, |_| "ok\n".into_response())))
        .route("/readyz", get(|handle| reply(handle, ready)))
        .route("/metrics", get(|handle| reply(handle, metrics)));
    tokio::spawn(accept(listener, routes.with_state(handle)));
    Ok(())
}

/// Anybody on the node's network can connect, so what a client can hold is bounded. A new
/// connection displaces the oldest, so that idle ones can't lock kubelet's probes out.
async fn accept(listener: TcpListener, routes: Router) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(LARGEST_HEAD);
    let mut open = VecDeque::<JoinHandle<_>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(AFTER_ERROR).await;
            continue;
        };
        open.retain(|connection| !connection.is_finished());
        if open.len() >= CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
        let service = TowerToHyperService::new(routes.clone());
        open.push_back(tokio::spawn(http.serve_connection(TokioIo::new(stream), service)));
        // The new connection gets its turn before the next can displace it.
        yield_now().await;
    }
}

async fn reply(State(handle): State<Handle>, render: fn(&Snapshot) -> Response) -> Response {
    match timeout(PATIENCE, handle.snapshot()).await {
        Ok(Ok(snapshot)) => render(&snapshot),
        _ => unavailable("the main loop does not answer\n"),
    }
}

fn ready(snapshot: &Snapshot) -> Response {
    match &snapshot.root_problem {
        Some(problem) => unavailable(format!("{problem}\n")),
        None if snapshot.is_ready() => "ok\n".into_response(),
        None => unavailable("the list of pods is not complete yet\n"),
    }
}

fn metrics(snapshot: &Snapshot) -> Response {
    match snapshot.metrics() {
        Ok(text) => ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

fn unavailable(why: impl IntoResponse) -> Response {
    (StatusCode::SERVICE_UNAVAILABLE, why).into_response()
}
