//! A container runtime's side of NRI. `cargo xtask e2e` has the real one.

use std::{
    io::{BufReader, Write},
    os::unix::{
        ffi::OsStrExt,
        net::{UnixListener, UnixStream},
    },
    path::Path,
};

use mountwarden_nri::{
    api::*,
    frame::{Frame, FrameReader, Service},
};
use mountwarden_test_rig::{PATIENCE, eventually};
use prost::Message;

use crate::{Pod, sha256};

/// A runtime that a plugin has registered with.
pub struct Runtime {
    socket: UnixStream,
    frames: FrameReader<BufReader<UnixStream>>,
    stream: u32,
}

/// The request to create a pod's container `main`, with a bind of each path under `/mnt`.
pub fn container_request(pod: &Pod, sources: &[&Path]) -> CreateContainerRequest {
    let mount = |(index, source): (usize, &&Path)| Mount {
        destination: format!("/mnt/{index}").into(),
        source: source.as_os_str().as_bytes().into(),
    };
    let Pod { namespace, name, uid } = pod.clone();
    let container = Container {
        id: sha256(&uid),
        pod_sandbox_id: uid.clone(),
        name: "main".into(),
        mounts: sources.iter().enumerate().map(mount).collect(),
        ..Container::default()
    };
    let pod = PodSandbox { id: uid.clone(), name, uid, namespace, ..PodSandbox::default() };
    CreateContainerRequest { pod: Some(pod), container: Some(container) }
}

impl Runtime {
    /// Listens at a path, waits for the plugin, and tells it of these containers, one in each message.
    #[track_caller]
    pub fn start(path: &Path, existing: &[CreateContainerRequest]) -> Self {
        let _ = std::fs::remove_file(path);
        let listener = UnixListener::bind(path).expect("the runtime listens");
        listener.set_nonblocking(true).expect("a socket can be polled");
        let (socket, _) = eventually("the plugin connects", || listener.accept().ok());
        socket.set_read_timeout(Some(PATIENCE)).expect("a socket has time-outs");
        let frames = FrameReader::new(BufReader::new(socket.try_clone().expect("a descriptor")));
        let mut runtime = Self { socket, frames, stream: 1 };

        let frame = runtime.frames.read().expect("the plugin registers");
        let request = Request::decode(&frame.body[..]).expect("a request");
        assert_eq!((&*request.service, &*request.method), (RUNTIME_SERVICE, "RegisterPlugin"));
        runtime.send(&Frame { kind: Frame::RESPONSE, body: Vec::new(), ..frame });
        let own = ConfigureRequest { runtime_name: "test".into(), runtime_version: "1".into() };
        let configured = runtime.call("Configure", own.encode_to_vec()).expect("it is configured");
        assert_eq!(ConfigureResponse::decode(&configured[..]).map(|it| it.events), Ok(8));
        let parts = existing.iter().cloned().map(|it| SynchronizeRequest {
            pods: Vec::from_iter(it.pod),
            containers: Vec::from_iter(it.container),
            more: true,
        });
        for part in parts.chain([SynchronizeRequest::default()]) {
            let reply =
                runtime.call("Synchronize", part.encode_to_vec()).expect("it takes the list");
            assert_eq!(SynchronizeResponse::decode(&reply[..]).map(|it| it.more), Ok(part.more));
        }
        runtime
    }

    /// Asks to create a container, and returns the text of a refusal.
    #[track_caller]
    pub fn create(&mut self, request: &CreateContainerRequest) -> Result<(), String> {
        self.call("CreateContainer", request.encode_to_vec()).map(drop)
    }

    /// Calls any method with any bytes.
    #[track_caller]
    pub fn call(&mut self, method: &str, payload: Vec<u8>) -> Result<Vec<u8>, String> {
        self.stream += 2;
        let body = Request { service: PLUGIN_SERVICE.into(), method: method.into(), payload };
        let (stream, body) = (self.stream, body.encode_to_vec());
        self.send(&Frame { service: Service::Plugin, stream, kind: Frame::REQUEST, body });
        let reply = self.frames.read().expect("the plugin answers");
        assert_eq!((reply.service, reply.stream), (Service::Plugin, stream));
        match Response::decode(&reply.body[..]).expect("a response") {
            Response { status: Some(status), .. } if status.code != 0 => Err(status.message),
            Response { payload, .. } => Ok(payload),
        }
    }

    fn send(&mut self, frame: &Frame) {
        self.socket.write_all(&frame.encode()).expect("the plugin reads");
    }
}
