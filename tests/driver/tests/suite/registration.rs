//! Drivers come and go in every order, among sockets that are no drivers at all.

use std::{
    fs,
    os::unix::{fs::symlink, net::UnixListener},
    path::Path,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use mountwarden_core::Capabilities;
use mountwarden_csi::{NodeInfo, Options};
use mountwarden_proto::registration::{
    InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse,
    registration_server::{Registration, RegistrationServer},
};
use mountwarden_test_driver::{DEFAULT_NAME, DevDriver, Fault, Method};
use mountwarden_test_rig::{eventually, until};
use tokio::net::UnixSocket;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status, transport::Server};

use crate::node::{Node, map};

/// A registrar apart from its driver, as in a pod, that says what it is given.
#[derive(Clone)]
struct Registrar(PluginInfo, Arc<Mutex<Vec<RegistrationStatus>>>);

#[tonic::async_trait]
impl Registration for Registrar {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>, Status> {
        Ok(Response::new(self.0.clone()))
    }

    async fn notify_registration_status(
        &self,
        status: Request<RegistrationStatus>,
    ) -> Result<Response<RegistrationStatusResponse>, Status> {
        self.1.lock().unwrap().push(status.into_inner());
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}

impl Registrar {
    fn start(node: &Node, name: &str, info: PluginInfo) -> Self {
        Self::listen(node, bind(node, name), info)
    }

    fn listen(node: &Node, socket: UnixSocket, info: PluginInfo) -> Self {
        let _runtime = node.runtime.enter();
        let registrar = Self(info, Arc::default());
        let calls = UnixListenerStream::new(socket.listen(16).unwrap());
        let service = RegistrationServer::new(registrar.clone());
        node.runtime.spawn(Server::builder().serve_with_incoming(service, calls));
        registrar
    }

    fn told(&self) -> Vec<RegistrationStatus> {
        self.1.lock().unwrap().clone()
    }

    fn refusal(&self) -> String {
        let refused = || self.told().into_iter().find(|status| !status.plugin_registered);
        eventually("the registrar is refused", refused).error
    }
}

fn bind(node: &Node, name: &str) -> UnixSocket {
    let path = node.options().registry_dir.join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let socket = UnixSocket::new_stream().unwrap();
    socket.bind(path).unwrap();
    socket
}

fn info(endpoint: &Path) -> PluginInfo {
    PluginInfo {
        r#type: "CSIPlugin".into(),
        name: DEFAULT_NAME.into(),
        endpoint: endpoint.to_str().unwrap().into(),
        supported_versions: vec!["1.0.0".into()],
    }
}

/// A second process of the same driver, with no registrar of its own.
fn twin(node: &Node, name: &str) -> DevDriver {
    let options = DevDriver::options(&node.root, node.path(name)).no_registration();
    options.endpoint(node.path(&format!("{name}.sock"))).start()
}

#[test]
fn a_driver_that_is_there_at_the_start_is_described_and_confirmed() {
    let Some(node) = Node::new() else { return };
    let mut dev = node.driver().node_id("n1").topology("zone", "z1").max_volumes(9).start();
    let mut watch = node.watch(node.options());
    let driver = watch.up();
    node.runtime.block_on(watch.registry.settled());
    let (node_id, topology) = ("n1".into(), map([("zone", "z1")]));
    assert_eq!(driver.node_info(), &NodeInfo { node_id, max_volumes: Some(9), topology });
    let all = Capabilities {
        stage: true,
        stats: true,
        expand: true,
        single_node_multi_writer: true,
        mount_group: false,
    };
    assert_eq!(driver.capabilities(), all);
    assert_eq!(dev.calls_of(Method::RegistrationStatus)[0].request.refusal, None);
    dev.stop();
    assert_eq!(watch.down().as_str(), DEFAULT_NAME);
}

#[test]
fn an_observer_creates_nothing_and_tells_no_registrar_anything() {
    let Some(node) = Node::new() else { return };
    let mut watch = node.watch(Options { notify: false, ..node.options() });
    node.runtime.block_on(watch.registry.settled());
    assert!(!node.root.exists());
    let bad = Registrar::start(&node, "bad", PluginInfo { name: "..".into(), ..info(&node.root) });
    let dev = node.driver().start();
    watch.up();
    assert!(dev.calls_of(Method::RegistrationStatus).is_empty() && bad.told().is_empty());
}

#[test]
fn a_driver_returns_after_a_kill_and_after_its_directory_was_replaced() {
    let Some(node) = Node::new() else { return };
    let (mut dev, mut csi) = node.serve(node.driver());
    dev.stop();
    csi.watch.down();
    fs::rename(&node.root, node.path("old")).unwrap();
    dev.restart();
    csi.watch.up();
    dev.restart();
    csi.watch.down();
    csi.watch.up();
}

#[test]
fn a_registrar_that_comes_first_and_stays_sees_its_driver_come_up_each_time() {
    let Some(node) = Node::new() else { return };
    let mut dev = node.driver().no_registration().stopped();
    let registrar = Registrar::start(&node, "deep/down/reg", info(&dev.endpoint()));
    let mut watch = node.watch(node.options());
    node.runtime.block_on(watch.registry.settled());
    assert_eq!(registrar.told(), []);
    dev.restart();
    watch.up();
    dev.restart();
    watch.down();
    watch.up();
    assert!(matches!(registrar.told()[..], [RegistrationStatus { plugin_registered: true, .. }]));
}

#[test]
fn a_fixed_endpoint_is_followed_through_a_symlink_and_a_long_path() {
    let Some(node) = Node::new() else { return };
    let real = node.path("real");
    let mut dev = node.driver().no_registration().endpoint(real.join("csi.sock")).stopped();
    let link = node.path(&"l".repeat(120));
    symlink(real, &link).unwrap();
    let mut watch =
        node.watch(Options { endpoints: vec![link.join("csi.sock")], ..node.options() });
    dev.restart();
    assert_eq!(watch.up().name().as_str(), DEFAULT_NAME);
    dev.restart();
    watch.down();
    watch.up();
}

#[test]
fn a_socket_that_listens_late_is_registered() {
    let Some(node) = Node::new() else { return };
    let dev = node.driver().no_registration().start();
    let socket = bind(&node, "reg");
    let mut watch = node.watch(node.options());
    node.runtime.block_on(watch.registry.settled());
    Registrar::listen(&node, socket, info(&dev.endpoint()));
    watch.up();
}

#[test]
fn stale_silent_hidden_and_foreign_sockets_hold_up_nobody() {
    let Some(node) = Node::new() else { return };
    let mut hung = DevDriver::options(&node.root, node.path("hung")).name("a-hung").stopped();
    hung.inject(Fault::hang(Method::RegistrationInfo));
    hung.restart();
    drop(bind(&node, "a-stale"));
    let _silent = UnixListener::bind(node.options().registry_dir.join("a-silent")).unwrap();
    fs::write(node.options().registry_dir.join("a-file"), "").unwrap();
    let dev = node.driver().start();
    let named = |name: &str| PluginInfo { name: name.into(), ..info(&dev.endpoint()) };
    let ignored = [
        Registrar::start(&node, ".hidden", named("hidden")),
        Registrar::start(&node, ".dir/reg", named("hidden-dir")),
        Registrar::start(
            &node,
            "gpu",
            PluginInfo { r#type: "DevicePlugin".into(), ..named("gpu") },
        ),
    ];

    let mut watch = node.watch(node.options());
    assert_eq!(watch.up().name().as_str(), DEFAULT_NAME);
    node.runtime.block_on(watch.registry.settled());
    assert!(watch.events.is_empty() && ignored.iter().all(|registrar| registrar.told().is_empty()));
    hung.release();
    assert_eq!(watch.up().name().as_str(), "a-hung");
}

#[test]
fn a_bad_name_version_or_endpoint_is_refused_with_the_reason() {
    let Some(node) = Node::new() else { return };
    let dev = node.driver().no_registration().start();
    let (good, watch) = (info(&dev.endpoint()), node.watch(node.options()));
    let versions = ["0.3.0", "2.0.0", "one"].map(String::from).into();
    let bad = [
        (PluginInfo { name: "../up".into(), ..good.clone() }, "slash"),
        (PluginInfo { name: "x\n".repeat(10_000), ..good.clone() }, "longer"),
        (PluginInfo { supported_versions: versions, ..good.clone() }, "no version 1"),
        (PluginInfo { endpoint: "csi.sock".into(), ..good }, "absolute"),
    ];
    for (info, reason) in bad {
        let refusal = Registrar::start(&node, reason, info).refusal();
        assert!(refusal.contains(reason) && refusal.len() < 300, "{refusal}");
    }
    assert!(watch.events.is_empty());
}

#[test]
fn the_hooks_error_reaches_the_registrar_and_the_driver_is_tried_again() {
    let Some(node) = Node::new() else { return };
    let (dev, broken) = (node.driver().start(), Arc::new(AtomicBool::new(true)));
    let fails = broken.clone();
    let mut watch = node.watch_with(node.options(), move |driver| {
        if fails.load(Ordering::SeqCst) {
            Err(format!("no room for {}", driver.name()))
        } else {
            Ok(())
        }
    });
    let told = dev.wait_ended(Method::RegistrationStatus, 1).remove(0).request.refusal;
    assert_eq!(told.as_deref(), Some("no room for dev.csi.example"));
    assert!(watch.events.is_empty());
    broken.store(false, Ordering::SeqCst);
    watch.up();
    assert_eq!(dev.calls_of(Method::RegistrationStatus).pop().unwrap().request.refusal, None);
}

#[test]
fn a_name_goes_to_a_higher_version_or_to_the_survivor() {
    let Some(node) = Node::new() else { return };
    let (first, mut second) = (twin(&node, "first"), twin(&node, "second"));
    let mut watch = node.watch(node.options());
    Registrar::start(&node, "first", info(&first.endpoint()));
    assert_eq!(watch.up().endpoint(), first.endpoint());
    let equal = Registrar::start(&node, "equal", info(&second.endpoint()));
    assert!(equal.refusal().contains("already registered"));
    fs::remove_file(node.options().registry_dir.join("equal")).unwrap();

    let newer = PluginInfo { supported_versions: vec!["v1.2".into()], ..info(&second.endpoint()) };
    Registrar::start(&node, "newer", newer);
    assert_eq!(watch.up().endpoint(), second.endpoint());
    // Its socket stays, and nothing says that it died.
    second.kill();
    assert_eq!(watch.up().endpoint(), first.endpoint());
}

#[test]
fn two_ways_to_one_driver_are_no_conflict() {
    let Some(node) = Node::new() else { return };
    let dev = node.driver().no_registration().start();
    let mut watch = node.watch(Options { endpoints: vec![dev.endpoint()], ..node.options() });
    watch.up();
    let registrar = Registrar::start(&node, "reg", info(&dev.endpoint()));
    until("the registrar is answered", || !registrar.told().is_empty());
    assert!(registrar.told()[0].plugin_registered && watch.events.is_empty());
}

#[test]
fn dropping_the_registry_announces_nothing() {
    let Some(node) = Node::new() else { return };
    let _dev = node.driver().start();
    let mut watch = node.watch(node.options());
    watch.up();
    drop(watch.registry);
    assert!(watch.events.blocking_recv().is_none());
}
