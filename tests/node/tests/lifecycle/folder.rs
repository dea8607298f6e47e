//! A folder of manifests as a driver's author writes it, and `exec` on its pods.

use std::{fs, process::Command};

use mountwarden_test_node::{Node, Outcome, Value, mountwarden};

pub(crate) const CLASS: &str = "\
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: dev}
provisioner: dev.csi.example
parameters: {backing: dir}
";

pub(crate) const CLAIM: &str = "\
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data}
spec:
  storageClassName: dev
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 8Mi}}
";

pub(crate) const POD: &str = "\
apiVersion: v1
kind: Pod
metadata: {name: db}
spec:
  containers:
    - name: main
      volumeMounts: [{name: data, mountPath: /pod-data}]
  volumes:
    - name: data
      persistentVolumeClaim: {claimName: data}
";

pub(crate) trait Folder {
    fn write(&self, file: &str, text: &str);
    fn remove(&self, file: &str);
    /// `mountwarden exec`, up to its command.
    fn exec(&self, args: &[&str]) -> Command;
    /// Runs a script that must succeed in a pod of `default`, and returns what it prints.
    fn sh(&self, pod: &str, script: &str) -> String;
    /// Waits until a claim of `default` has this state, and a reason with these words.
    fn wait_claim(&self, name: &str, state: &str, words: &str) -> Value;
    /// How many volumes the driver has.
    fn volume_count(&self) -> usize;
}

impl Folder for Node {
    fn write(&self, file: &str, text: &str) {
        fs::write(self.manifests().join(file), text).unwrap();
    }

    fn remove(&self, file: &str) {
        fs::remove_file(self.manifests().join(file)).unwrap();
    }

    fn exec(&self, args: &[&str]) -> Command {
        let mut command = mountwarden();
        command.env("PATH", "/usr/bin:/bin").env("MOUNTWARDEN_SOCKET", self.socket());
        command.args(["exec", "--timeout", "90s"]).args(args).arg("--");
        command
    }

    #[track_caller]
    fn sh(&self, pod: &str, script: &str) -> String {
        let path = format!("default/{pod}");
        assert_eq!(self.cli(&["wait", &path, "--for", "ready", "--timeout", "90s"]).code, 0);
        let outcome = Outcome::of(self.exec(&[&path]).args(["sh", "-ec", script]));
        assert_eq!(outcome.code, 0, "{outcome:?}");
        outcome.stdout.trim().into()
    }

    #[track_caller]
    fn wait_claim(&self, name: &str, state: &str, words: &str) -> Value {
        let find = |status: &Value| {
            let mut claims = status["claims"].as_array().unwrap().iter();
            let claim = claims
                .find(|it| it["name"] == format!("default/{name}") && it["state"] == state)?;
            claim["reason"].as_str().unwrap_or_default().contains(words).then(|| claim.clone())
        };
        find(&self.wait_status(&format!("{name} is {state}: {words}"), |it| find(it).is_some()))
            .unwrap()
    }

    fn volume_count(&self) -> usize {
        fs::read_dir(self.driver.data_dir().join("volumes")).unwrap().count()
    }
}
