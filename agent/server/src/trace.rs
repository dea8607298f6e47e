//! The trace, on the control socket. Each reader has a thread, and holds up nothing but that.

use std::{thread, time::Duration};

use futures::stream::{self, BoxStream, StreamExt};
use mountwarden_proto::control::{ReadTraceRequest, TraceLines, tracing_server::Tracing};
use mountwarden_trace::{History, Timestamp};
use tokio::{sync::mpsc, time::timeout};
use tonic::{Request, Response, Status};

use crate::service::{Service, unavailable};

const CHUNK: usize = 64 << 10;
/// How often a follower is told of calls in flight, and its thread looks whether it has left.
const QUIET: Duration = Duration::from_secs(1);

#[tonic::async_trait]
impl Tracing for Service {
    type ReadStream = BoxStream<'static, tonic::Result<TraceLines>>;

    async fn read(
        &self,
        request: Request<ReadTraceRequest>,
    ) -> tonic::Result<Response<Self::ReadStream>> {
        let history = self.0.trace().await.map_err(unavailable)?;
        let (sender, receiver) = mpsc::channel(4);
        let reader = thread::Builder::new().name("trace reader".into());
        let request = request.into_inner();
        (reader.spawn(move || send(&history, request, &sender)))
            .map_err(|error| Status::resource_exhausted(error.to_string()))?;
        let chunks = stream::unfold((receiver, self.0.clone()), async |(mut receiver, handle)| {
            loop {
                match timeout(QUIET, receiver.recv()).await {
                    Ok(lines) => {
                        return Some((Ok(TraceLines { lines: lines? }), (receiver, handle)));
                    }
                    Err(_) if let Err(stopped) = handle.trace().await => {
                        return Some((Err(unavailable(stopped)), (receiver, handle)));
                    }
                    Err(_) => {}
                }
            }
        });
        Ok(Response::new(chunks.boxed()))
    }
}

fn send(
    history: &History,
    request: ReadTraceRequest,
    sender: &mpsc::Sender<Vec<u8>>,
) -> Option<()> {
    let (mut cursor, mut lines) =
        (history.read_since(Timestamp::from_micros(request.since_micros)), Vec::new());
    for event in &mut cursor {
        event.write_json(&mut lines).ok()?;
        if lines.len() >= CHUNK {
            sender.blocking_send(std::mem::take(&mut lines)).ok()?;
        }
    }
    sender.blocking_send(lines).ok()?;
    while request.follow && !sender.is_closed() {
        if let Some(event) = cursor.follow(QUIET) {
            let mut line = Vec::new();
            event.write_json(&mut line).ok()?;
            sender.blocking_send(line).ok()?;
        }
    }
    Some(())
}
