//! `/metrics`, `/healthz` and `/readyz`.

use std::{io, net::SocketAddr, time::Duration};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::get,
};
use mountwarden_report::Snapshot;
use mountwarden_runtime::Handle;
use tokio::{net::TcpListener, time::timeout};

/// How long a request waits for boot to publish the first snapshot.
const PATIENCE: Duration = Duration::from_secs(5);

/// Serves the three routes in the background.
pub async fn serve_http(address: SocketAddr, handle: Handle) -> io::Result<()> {
    let listener = TcpListener::bind(address).await?;
    tracing::info!("serving metrics at http://{}/metrics", listener.local_addr()?);
    let routes = Router::new()
        .route("/healthz", get(|handle| reply(handle, |_| "ok\n".into_response())))
        .route("/readyz", get(|handle| reply(handle, ready)))
        .route("/metrics", get(|handle| reply(handle, metrics)));
    tokio::spawn(axum::serve(listener, routes.with_state(handle)).into_future());
    Ok(())
}

async fn reply(State(handle): State<Handle>, render: fn(&Snapshot) -> Response) -> Response {
    match timeout(PATIENCE, handle.snapshot()).await {
        Ok(Ok(snapshot)) => render(&snapshot),
        _ => unavailable("the main loop does not answer\n"),
    }
}

fn ready(snapshot: &Snapshot) -> Response {
    if snapshot.state.reconciler.is_ready() {
        "ok\n".into_response()
    } else {
        unavailable("the list of pods is not complete yet\n")
    }
}

fn metrics(snapshot: &Snapshot) -> Response {
    match snapshot.metrics() {
        Ok(text) => ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

fn unavailable(why: &'static str) -> Response {
    (StatusCode::SERVICE_UNAVAILABLE, why).into_response()
}
