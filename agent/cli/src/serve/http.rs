//! `/metrics`, `/healthz` and `/readyz`.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::get,
};
use tokio::net::TcpListener;

use super::{Asker, metrics};
use crate::agent::Agent;

/// A main loop that takes longer than this to answer is not healthy.
const PATIENCE: Duration = Duration::from_secs(5);

pub(crate) async fn serve(address: SocketAddr, asker: Asker) -> Result<()> {
    let listener = TcpListener::bind(address).await;
    let listener = listener.with_context(|| format!("can't listen on --http-addr {address}"))?;
    tracing::info!("serving metrics at http://{}/metrics", listener.local_addr()?);
    let routes = Router::new()
        .route("/healthz", get(|asker| reply(asker, |_| "ok\n".into_response())))
        .route("/readyz", get(|asker| reply(asker, ready)))
        .route("/metrics", get(|asker| reply(asker, metrics)));
    tokio::spawn(axum::serve(listener, routes.with_state(asker)).into_future());
    Ok(())
}

async fn reply(State(asker): State<Asker>, look: fn(&Agent) -> Response) -> Response {
    let answer = tokio::time::timeout(PATIENCE, asker.ask(look)).await.ok().flatten();
    answer.unwrap_or_else(|| unavailable("the main loop does not answer\n"))
}

fn ready(agent: &Agent) -> Response {
    if agent.scene.reconciler.is_ready() {
        "ok\n".into_response()
    } else {
        unavailable("the list of pods is not complete yet\n")
    }
}

fn metrics(agent: &Agent) -> Response {
    match metrics::render(agent) {
        Ok(text) => ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

fn unavailable(why: &'static str) -> Response {
    (StatusCode::SERVICE_UNAVAILABLE, why).into_response()
}
