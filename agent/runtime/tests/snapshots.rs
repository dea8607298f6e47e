//! An observer of an empty root, through its handle. It mounts nothing.

use std::{path::Path, sync::Arc, time::Duration};

use mountwarden_core::{Mode, ObjectRef};
use mountwarden_kube::Origin;
use mountwarden_mounts::{Options, Source};
use mountwarden_report::LogFormat;
use mountwarden_runtime::{Condition, Config, Daemon, DaemonConfig, Error, Handle};

async fn with_observer(dir: &Path, test: impl AsyncFnOnce(Handle)) -> Result<(), Error> {
    let config = Config {
        node: "node".into(),
        root_dir: dir.into(),
        state_dir: dir.join("state"),
        origin: Origin::Nothing,
        csi_endpoints: Vec::new(),
        cgroup_root: Some(dir.into()),
        probe_timeout: Duration::from_secs(10),
        reconciler: mountwarden_core::Config::new(Mode::Observe),
    };
    let settings = DaemonConfig {
        mounts: Options { source: Source::Mountinfo, ..Options::default() },
        adopt: false,
        csi_timeout: Duration::from_secs(10),
        controller_endpoints: Vec::new(),
        delete_volumes: false,
        probe_interval: Duration::ZERO,
        resize_interval: Duration::from_secs(300),
        start_gate: None,
        events: false,
        volume_plugin_dir: Default::default(),
        node_condition: false,
        log_format: LogFormat::Text,
        trace_bytes: 1 << 20,
        replay_log_bytes: 0,
    };
    let (daemon, handle) = Daemon::prepare(config, settings).await?;
    tokio::select! {
        Err(error) = daemon.run() => Err(error),
        () = test(handle) => Ok(()),
    }
}

/// A wait that times out at once makes the loop take a turn, and holds no snapshot.
async fn take_a_turn(handle: &Handle) {
    let pod = ObjectRef { namespace: "default".into(), name: "absent".into() };
    let answer = handle.wait(Condition::PodReady(pod), Duration::ZERO).await;
    assert!(matches!(answer, Ok(Err(_))));
}

#[tokio::test]
async fn a_turn_copies_the_reconciler_only_while_a_reader_holds_a_snapshot() {
    let dir = tempfile::tempdir().unwrap();
    let test = async |handle: Handle| {
        let address = async || Arc::as_ptr(&handle.snapshot().await.unwrap().state.reconciler);
        let first = address().await;
        take_a_turn(&handle).await;
        assert_eq!(address().await, first);

        let held = handle.snapshot().await.unwrap();
        take_a_turn(&handle).await;
        assert_ne!(address().await, Arc::as_ptr(&held.state.reconciler));
    };
    with_observer(dir.path(), test).await.unwrap();
}
