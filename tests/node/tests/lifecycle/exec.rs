//! `mountwarden exec`: a command of the host as a pod's container.

use std::{fs, path::Path};

use mountwarden_test_node::{Method, Node, Outcome, Process, mount, mounts, until};

use crate::folder::{CLAIM, CLASS, Folder, POD};

fn node_with(pod: &str, class: &str, flags: &[&str]) -> Option<Node> {
    let mut node = Node::with_manifests()?;
    node.write("storage.yaml", &[class, CLAIM].join("---\n"));
    node.write("pod.yaml", pod);
    node.start(flags);
    Some(node)
}

fn finish(node: &Node) {
    node.remove("pod.yaml");
    node.wait_clean();
}

#[test]
fn the_command_has_its_containers_volumes_and_the_host_is_left_as_it_was() {
    let second = "    - name: second
      volumeMounts:
        - {name: data, mountPath: /var/lib/pod-data/whole, readOnly: true}
        - {name: data, mountPath: /mnt, subPath: a/b}
        - {name: data, mountPath: /etc/pod-table, subPath: table}
        - {name: scratch, mountPath: /scratch}
    - name: third
      volumeMounts: [{name: data, mountPath: /pod-data, subPath: way-out}]
  volumes:
    - {name: scratch, emptyDir: {}}
";
    let Some(node) = node_with(&POD.replace("  volumes:\n", second), CLASS, &[]) else { return };
    node.sh("db", "echo rows >/pod-data/table; ln -s /etc /pod-data/way-out");
    let before = mounts();
    let run = |container: &str, script: &str| {
        Outcome::of(
            node.exec(&["pod/db", "-c", container]).current_dir("/usr").args(["sh", "-c", script]),
        )
    };
    let second = run(
        "second",
        "pwd; cat /etc/pod-table; echo part >/mnt/file; cat /var/lib/pod-data/whole/a/b/file; exit 7",
    );
    assert_eq!((second.code, &*second.stdout), (7, "/usr\nrows\npart\n"), "{second:?}");
    assert!(second.stderr.contains("volume scratch is left out"));
    // Neither a read-only volume nor a directory that only stands in for the host's takes a file.
    for dir in ["/var/lib/pod-data/whole", "/var/lib", "/etc"] {
        assert!(run("second", &format!("touch {dir}/lost")).stderr.contains("Read-only"), "{dir}");
    }
    assert_eq!(run("main", "grep -c kubernetes.io /proc/self/mountinfo").stdout, "0\n");
    let on_host = node.root_mounts().pop().unwrap();
    assert!(run("main", &format!("touch {}/lost", on_host.display())).stderr.contains("Read-only"));
    assert!(run("third", "true").stderr.contains("within its volume"));
    assert!(run("fourth", "true").stderr.contains("only main, second, third"));
    assert_eq!(Outcome::of(node.exec(&["default/db"]).arg("no-such-program")).code, 127);
    assert!(
        Outcome::of(node.exec(&["default/nobody"]).arg("true")).stderr.contains("knows no pod")
    );
    assert!(
        ["/pod-data", "/var/lib/pod-data", "/etc/pod-table"]
            .iter()
            .all(|it| !Path::new(it).exists())
    );
    assert_eq!(mounts(), before);
    finish(&node);
}

#[test]
fn a_block_volume_is_a_device_at_its_device_path() {
    let Some(mut node) = Node::with_manifests() else { return };
    node.write(
        "storage.yaml",
        &format!("{}---\n{CLAIM}  volumeMode: Block\n", CLASS.replace("dir", "loop")),
    );
    node.write(
        "pod.yaml",
        &POD.replace("volumeMounts", "volumeDevices").replace("mountPath: ", "devicePath: /dev"),
    );
    node.start(&[]);
    node.sh("db", "test -b /dev/pod-data; echo rows >/dev/pod-data; echo >/dev/null");
    assert_eq!(node.sh("db", "head -c 4 /dev/pod-data"), "rows");
    finish(&node);
}

#[test]
fn the_volumes_stay_while_the_command_runs_even_across_a_restart() {
    let Some(mut node) = node_with(POD, CLASS, &[]) else { return };
    let mut command = node.exec(&["default/db"]);
    let mut command = Process::spawn(
        command.args(["sh", "-c", "cat /proc/self/cgroup; echo started; exec sleep 1000"]),
        &node.path("exec.log"),
    );
    until("it runs", || command.log().contains("started"));
    node.remove("pod.yaml");
    node.start(&[]);
    until("teardown waits", || node.log().contains("processes of the pod still run"));
    assert!(node.driver.calls_of(Method::Unpublish).is_empty());
    command.kill();
    node.wait_clean();
    let log = command.log();
    let parent = log.split('/').find(|it| it.starts_with("kubepods-mountwarden")).unwrap();
    assert!(
        ["", "unified", "freezer"]
            .iter()
            .all(|top| !Path::new("/sys/fs/cgroup").join(top).join(parent).exists())
    );
}

#[test]
fn a_running_command_gets_its_volume_back() {
    let flags = ["--allow", "heal", "--heal-after", "100ms", "--probe-interval", "1s"];
    // Other tests run commands in pods of this name, which the UID tells apart.
    let pod = POD
        .replace("  volumes:", "    - name: idle\n  volumes:")
        .replace("db}", "db, uid: healed}");
    let Some(mut node) = node_with(&pod, &CLASS.replace("dir", "fuse"), &flags) else { return };
    node.sh("db", "echo rows >/pod-data/table");
    let mut command = node.exec(&["default/db"]);
    let mut command = Process::spawn(
        command.args(["sh", "-c", "echo started; exec sleep 1000"]),
        &node.path("exec.log"),
    );
    until("it runs", || command.log().contains("started"));
    let table = format!("/proc/{}/root/pod-data/table", command.pid());
    for _ in 0..2 {
        node.driver.kill();
        until("the mount is dead", || fs::read(&table).is_err());
        node.driver.restart();
        until("the command reads its file again", || {
            fs::read(&table).is_ok_and(|it| it == b"rows\n")
        });
        node.wait_status("all is well", |it| it["findings"].as_array().unwrap().is_empty());
    }
    assert!(node.driver.calls_of(Method::Unpublish).is_empty());
    assert!(node.root_mounts().iter().all(|it| mount::ids(it).len() == 1));
    command.kill();
    finish(&node);
}

#[test]
fn an_agent_beside_kubelet_refuses() {
    let Some(node) = node_with(POD, CLASS, &["--mode", "observe"]) else { return };
    assert!(
        Outcome::of(node.exec(&["default/db"]).arg("true")).stderr.contains("needs --mode manage")
    );
    assert!(node.driver.calls_of(Method::Create).is_empty());
}
