//! `/metrics`, `/healthz` and `/readyz`.

use std::{
    collections::VecDeque,
    convert::Infallible,
    io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{
    Router,
    extract::{Request, State},
    http::{StatusCode, header::CONTENT_TYPE},
    middleware::{Next, from_fn_with_state},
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
    select,
    sync::{mpsc, oneshot},
    task::{JoinHandle, yield_now},
    time::{sleep, timeout},
};

use crate::thread::serve_on_thread;

/// How long a request waits for boot, or for the main loop to end its turn.
const PATIENCE: Duration = Duration::from_secs(5);
const METRICS: &str = "/metrics";
const CONNECTIONS: usize = 32;
const LARGEST_HEAD: usize = 16 << 10;
/// How long a request's head may take to arrive, and so how long a connection may be idle.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause after `accept` has failed, as it does at once for as long as no descriptor is free.
const AFTER_ERROR: Duration = Duration::from_millis(100);

type Render = fn(&Snapshot) -> Response;

/// Sends jobs to a task on the main loop's thread, which makes their answers one after another.
#[derive(Clone)]
struct Jobs {
    queue: mpsc::Sender<(Render, oneshot::Sender<Response>)>,
    handle: Handle,
}

/// Serves the three routes in the background.
///
/// The connections have a thread of their own, and each answer is made on the caller's, which runs
/// the main loop. So if the loop stops, every route says so, unless it is only reading the mount
/// table: a new agent would have to read the same.
pub async fn serve_http(address: SocketAddr, handle: Handle) -> io::Result<()> {
    let listener = TcpListener::bind(address).await?.into_std()?;
    tracing::info!("serving metrics at http://{}/metrics", listener.local_addr()?);
    // kubelet's probes have a queue of their own, so that they wait for one scrape at most.
    let (probes, scrapes) = (answer_with(handle.clone()), answer_with(handle));
    let routes = Router::new()
        .route("/healthz", get(|jobs| reply(jobs, |_| "ok\n".into_response())))
        .route("/readyz", get(|jobs| reply(jobs, ready)))
        .with_state(probes)
        .route(METRICS, get(|jobs| reply(jobs, metrics)))
        .with_state(scrapes);
    serve_on_thread("http", async { accept(TcpListener::from_std(listener)?, routes).await })
}

fn answer_with(handle: Handle) -> Jobs {
    let (queue, mut inbox) = mpsc::channel(CONNECTIONS);
    let jobs = Jobs { queue, handle: handle.clone() };
    tokio::spawn(async move {
        while let Some((render, reply)) = inbox.recv().await
            && let Ok(snapshot) = handle.snapshot().await
        {
            if !reply.is_closed() {
                _ = reply.send(render(&snapshot));
            }
            drop(snapshot);
            // A flood of requests leaves the main loop a turn after each.
            yield_now().await;
        }
    });
    jobs
}

/// Anybody on the node's network can connect, so what a client can hold is bounded. A new
/// connection displaces one of the older half, if possible one that is not waiting for a probe's
/// answer, so that idle clients can't lock kubelet's probes out.
async fn accept(listener: TcpListener, routes: Router) -> io::Result<Infallible> {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(LARGEST_HEAD);
    let mut open = VecDeque::<(JoinHandle<_>, Arc<AtomicBool>)>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(AFTER_ERROR).await;
            continue;
        };
        open.retain(|(connection, _)| !connection.is_finished());
        // A probe's new connection has sent nothing yet, so the younger half is always spared.
        let mut older = open.iter().take(CONNECTIONS / 2);
        let spare = older.position(|(_, is_probing)| !is_probing.load(Relaxed));
        if open.len() >= CONNECTIONS
            && let Some((oldest, _)) = open.remove(spare.unwrap_or(0))
        {
            oldest.abort();
        }
        let is_probing = Arc::<AtomicBool>::default();
        let routes = routes.clone().layer(from_fn_with_state(is_probing.clone(), mark_probe));
        let served = http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes));
        open.push_back((tokio::spawn(served), is_probing));
        // The new connection gets its turn before the next can displace it.
        yield_now().await;
    }
}

async fn mark_probe(
    State(is_probing): State<Arc<AtomicBool>>,
    request: Request,
    next: Next,
) -> Response {
    is_probing.store(request.uri().path() != METRICS, Relaxed);
    let response = next.run(request).await;
    is_probing.store(false, Relaxed);
    response
}

async fn reply(State(jobs): State<Jobs>, render: Render) -> Response {
    let (reply, response) = oneshot::channel();
    let answered = timeout(PATIENCE, async {
        jobs.queue.send((render, reply)).await.ok()?;
        response.await.ok()
    });
    select! {
        answer = answered => {
            answer.ok().flatten().unwrap_or_else(|| unavailable("the main loop does not answer\n"))
        }
        behind = jobs.handle.long_catch_up() => render(&behind),
    }
}

fn ready(snapshot: &Snapshot) -> Response {
    match snapshot.behind_problem().or_else(|| snapshot.root_problem.clone()) {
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
