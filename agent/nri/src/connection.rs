//! One connection to the runtime, from the registration to its end.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    io::{self, BufReader, Write},
    mem,
    os::unix::net::UnixStream,
    time::Duration,
};

use prost::{DecodeError, Message};

use crate::{
    api::*,
    frame::{Frame, FrameError, FrameReader, Service},
};

const NAME: &str = "mountwarden";
/// The runtime asks its plugins in the order of their indexes. A late one sees the mounts that the
/// others have added.
const INDEX: &str = "90";
/// How long the runtime may be silent before it has listed its containers, or leave a reply unread.
const PATIENCE: Duration = Duration::from_secs(30);
/// The most bytes of that list that are kept, once the unused fields are dropped.
const LIST_LIMIT: usize = 32 << 20;

const FAILED_PRECONDITION: i32 = 9;
const UNIMPLEMENTED: i32 = 12;

/// What a plugin decides. The runtime waits for each call, by default for 2 s at most.
pub trait Plugin {
    /// The runtime will ask about each new container from now on. These are the ones that it has.
    fn synchronized(&mut self, runtime: String, containers: &[(&PodSandbox, &Container)]);

    /// An error fails the container's creation, and kubelet shows its text.
    fn create_container(&mut self, pod: &PodSandbox, container: &Container) -> Result<(), String>;

    /// A request to create a container could not be decoded, and was allowed.
    fn undecodable(&mut self, error: &DecodeError);
}

/// Why a connection has ended.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// No more can be read.
    #[error(transparent)]
    Frame(#[from] FrameError),
    /// No more can be written.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The peer does not speak NRI.
    #[error("the runtime's message can't be read: {0}")]
    Decode(#[from] DecodeError),
    /// The runtime has refused the registration.
    #[error("the runtime refuses the plugin: {0}")]
    Refused(String),
}

/// Registers on a connected socket, and answers the runtime until the connection ends.
pub fn serve(mut socket: &UnixStream, plugin: &mut impl Plugin) -> Result<Infallible, Error> {
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.set_write_timeout(Some(PATIENCE))?;
    let register = RegisterPluginRequest { plugin_name: NAME.into(), plugin_idx: INDEX.into() };
    let (service, method) = (RUNTIME_SERVICE.into(), "RegisterPlugin".into());
    let body = Request { service, method, payload: register.encode_to_vec() }.encode_to_vec();
    let first = Frame { service: Service::Runtime, stream: 1, kind: Frame::REQUEST, body };
    socket.write_all(&first.encode())?;

    let mut frames = FrameReader::new(BufReader::new(socket));
    let mut session = Session { socket, plugin, runtime: String::new(), listed: Vec::new() };
    loop {
        let frame = frames.read()?;
        match (frame.service, frame.kind) {
            (Service::Plugin, Frame::REQUEST) => {
                let body = session.answer(&Request::decode(&frame.body[..])?)?.encode_to_vec();
                socket.write_all(&Frame { kind: Frame::RESPONSE, body, ..frame }.encode())?;
            }
            (Service::Runtime, Frame::RESPONSE) => {
                let status = Response::decode(&frame.body[..])?.status;
                if let Some(status) = status.filter(|status| status.code != 0) {
                    return Err(Error::Refused(status.message));
                }
            }
            _ => {}
        }
    }
}

struct Session<'a, P> {
    socket: &'a UnixStream,
    plugin: &'a mut P,
    /// The runtime's name and version.
    runtime: String,
    /// The parts of the list of containers that have come so far, each with the size of all up to it.
    listed: Vec<(SynchronizeRequest, usize)>,
}

impl<P: Plugin> Session<'_, P> {
    fn answer(&mut self, Request { method, payload, .. }: &Request) -> Result<Response, Error> {
        Ok(match method.as_str() {
            "Configure" => {
                let runtime = ConfigureRequest::decode(&payload[..])?;
                self.runtime = format!("{} {}", runtime.runtime_name, runtime.runtime_version);
                success(&ConfigureResponse { events: CREATE_CONTAINER })
            }
            "Synchronize" => {
                let part = SynchronizeRequest::decode(&payload[..])?;
                let more = part.more;
                self.synchronize(part)?;
                success(&SynchronizeResponse { more })
            }
            "CreateContainer" => self.create_container(payload),
            "StateChange" | "Shutdown" => success(&()),
            _ => failure(UNIMPLEMENTED, format!("{NAME} handles only CreateContainer")),
        })
    }

    fn synchronize(&mut self, part: SynchronizeRequest) -> io::Result<()> {
        let (more, size) = (part.more, part.encoded_len() + size_of::<SynchronizeRequest>());
        let so_far = self.listed.last().map_or(0, |(_, total)| *total) + size;
        if so_far <= LIST_LIMIT {
            self.listed.push((part, so_far));
        }
        if more {
            return Ok(());
        }
        let parts = mem::take(&mut self.listed);
        let pods = parts.iter().flat_map(|(part, _)| &part.pods);
        let pods = BTreeMap::from_iter(pods.map(|pod| (&pod.id, pod)));
        let containers = parts.iter().flat_map(|(part, _)| &part.containers);
        let with_pods = containers.filter_map(|it| Some((*pods.get(&it.pod_sandbox_id)?, it)));
        self.plugin.synchronized(self.runtime.trim().into(), &Vec::from_iter(with_pods));
        self.socket.set_read_timeout(None)
    }

    fn create_container(&mut self, payload: &[u8]) -> Response {
        let decided = match CreateContainerRequest::decode(payload) {
            Ok(CreateContainerRequest { pod, container }) => self
                .plugin
                .create_container(&pod.unwrap_or_default(), &container.unwrap_or_default()),
            Err(error) => {
                self.plugin.undecodable(&error);
                Ok(())
            }
        };
        decided.map_or_else(|why| failure(FAILED_PRECONDITION, why), |()| success(&()))
    }
}

fn success(message: &impl Message) -> Response {
    Response { status: Some(Status::default()), payload: message.encode_to_vec() }
}

fn failure(code: i32, message: String) -> Response {
    Response { status: Some(Status { code, message }), payload: Vec::new() }
}
