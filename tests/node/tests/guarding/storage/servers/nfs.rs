//! The kernel's NFS server and client.

use super::*;

const OPTIONS: &str = "vers=4.2,addr=127.0.0.1,clientaddr=127.0.0.1,hard";

struct Server {
    export: PathBuf,
    _mountd: Process,
}

impl Server {
    fn start(node: &Node) -> Self {
        let export = node.path("export");
        mount::tmpfs(&export);
        run(&format!(
            "mkdir -p /var/lib/nfs; mount -t tmpfs none /var/lib/nfs; touch /var/lib/nfs/etab
             mount -t nfsd nfsd /proc/fs/nfsd; mkdir -p {0}/one/part {0}/other
             exportfs -i -o rw,fsid=0,no_root_squash,no_subtree_check,insecure 127.0.0.1:{0}",
            export.display()
        ));
        let mountd = serve(node, "rpc.mountd --foreground --no-nfs-version 3");
        let server = Self { export, _mountd: mountd };
        server.resume();
        server
    }

    fn resume(&self) {
        run("rpc.nfsd --no-nfs-version 3 --grace-time 10 --lease-time 10 2");
    }

    fn stop(&self) {
        let _ = fs::write("/proc/fs/nfsd/threads", "0\n");
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
    }
}

/// A running pod, to which a directory of the export is published with no stage.
fn publish(node: &Node, name: &str, options: &str) -> (Pod, Volume) {
    let volume = node.claim(name);
    let pod = node.run_pod(name, &[&volume]);
    node.write_pod_record(&pod, &volume);
    let target = node.target(&pod, &volume);
    fs::create_dir_all(&target).unwrap();
    mount_share(&format!("127.0.0.1:/{name}"), &target, "nfs4", options);
    node.set_running(&pod, true);
    (pod, volume)
}

/// A client would wait for a stopped server to take back its state.
fn release(node: &mut Node) {
    node.kill();
    node.root_mounts().iter().rev().for_each(|path| mount::umount(path));
}

#[test]
#[ignore = "`cargo xtask vm` runs it in guests"]
fn a_directory_that_is_replaced_on_the_server_is_dead_and_its_neighbours_are_not() {
    let Some(mut node) = node_in_guest() else { return };
    let server = Server::start(&node);
    let [(pod, one), (neighbour, _)] = ["one", "other"].map(|name| publish(&node, name, OPTIONS));
    let target = node.target(&pod, &one);
    let subpath = node.pod_dir(&pod).join("volume-subpaths").join(&one.dir).join("main/0");
    mount::bind(&target.join("part"), &subpath);
    observe_healthy(&mut node, &pod, &one);

    run(&format!("cd {}; rmdir one/part; mkdir one/part", server.export.display()));
    assert_eq!(node.wait_mention("dead-mount", "ESTALE")["path"], subpath.to_str().unwrap());
    node.outlast_grace();
    node.wait_kinds(&["dead-mount"]);
    mount::umount(&subpath);
    node.wait_kinds(&[]);

    run(&format!("cd {}; rm -r one; mkdir one", server.export.display()));
    assert_eq!(node.wait_mention("dead-mount", "ESTALE")["path"], target.to_str().unwrap());
    node.outlast_grace();
    node.wait_kinds(&["dead-mount"]);
    assert_eq!(node.pod_status(&neighbour)["ready"], true);
    release(&mut node);
}

#[test]
#[ignore = "`cargo xtask vm` runs it in guests"]
fn a_server_that_stops_hangs_its_volumes_until_it_is_back_and_no_probe_holds_one() {
    let Some(mut node) = node_in_guest() else { return };
    let server = Server::start(&node);
    // Each has a filesystem of its own, and so a probe of its own.
    let options = format!("{OPTIONS},nosharecache");
    let [(pod, one), (leaving, other)] =
        ["one", "other"].map(|name| publish(&node, name, &options));
    observe_healthy(&mut node, &pod, &one);

    server.stop();
    node.wait_kinds(&["hung-mount", "hung-mount"]);
    assert_eq!(node.pod_status(&pod)["ready"], false);
    assert!(node.check(&["--probe-timeout", "2s"]).stdout.contains("hung-mount"));
    nix::mount::umount(&node.target(&leaving, &other)).unwrap();

    server.resume();
    node.wait_kinds(&["missing-mount"]);
    assert_eq!(fs::read_to_string(node.target(&pod, &one).join("table")).unwrap(), "rows\n");
    release(&mut node);
}

#[test]
#[ignore = "`cargo xtask vm` runs it in guests"]
fn an_in_tree_volume_is_mounted_again_when_lost_and_healed_in_its_container_when_stale() {
    let Some(mut node) = node_in_guest() else { return };
    let server = Server::start(&node);
    let spec = json!({"nfs": {"server": "127.0.0.1", "path": "/one"}, "mountOptions": [OPTIONS]});
    let (pod, target) = with_plugin(&node, "db", "kubernetes.io~nfs", spec);
    mount_share("127.0.0.1:/one", &target, "nfs4", OPTIONS);
    fs::write(server.export.join("one/table"), "rows").unwrap();
    let bind = format!("mount --bind {} /mnt/db; mount --make-private /mnt/db", target.display());
    let container =
        node.container(&pod, "slave", &format!("mount -t tmpfs none /mnt; mkdir /mnt/db; {bind}"));
    node.guard("repair", &[&PATIENT[..], &PROMPT, &["--allow", "heal"]].concat());
    node.wait_ready(&pod);
    lose_and_regain(&node, &[&target]);

    run(&format!("cd {}; rm -r one; mkdir one; echo new >one/fresh", server.export.display()));
    mountwarden_test_node::until("the container has the new export", || {
        container.path("/mnt/db/fresh").exists()
    });
    node.wait_kinds(&[]);
    drop(container);
    release(&mut node);

    node.start(&["--adopt"]);
    node.wait_ready(&pod);
    assert!(target.join("fresh").exists());
    node.delete_pod(&pod);
    node.wait_clean();
    assert!(server.export.join("one/fresh").exists());
}
