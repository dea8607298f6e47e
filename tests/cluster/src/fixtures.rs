//! The objects that most tests need, made as the scheduler and the controllers would leave them.

use mountwarden_core::{DriverName, VolumeHandle, VolumeId};
use mountwarden_test_rig::until;
use serde_json::{Value, json};

use crate::Sandbox;

/// `object` after a JSON merge patch: maps are merged, `null` removes, and all else replaces.
pub fn merged(object: Value, patch: &Value) -> Value {
    let Value::Object(changes) = patch else { return patch.clone() };
    let mut fields = if let Value::Object(fields) = object { fields } else { Default::default() };
    for (key, change) in changes {
        let old = fields.remove(key).unwrap_or_default();
        if !change.is_null() {
            fields.insert(key.clone(), merged(old, change));
        }
    }
    fields.into()
}

impl Sandbox {
    /// Creates the sandbox's Node. A new sandbox has it already.
    pub fn create_node(&self) -> Value {
        self.create(json!({"kind": "Node", "metadata": {"name": self.node()}}))
    }

    /// The names in the Node's `volumesInUse`.
    pub fn volumes_in_use(&self) -> Vec<String> {
        let mut node = self.get("Node", self.node()).expect("the Node exists");
        serde_json::from_value(node["status"]["volumesInUse"].take()).unwrap_or_default()
    }

    /// A pod on the sandbox's node, not yet created, that mounts each claim under its own name.
    pub fn pod(&self, name: &str, claims: &[&str]) -> Value {
        let volume = |claim| json!({"name": claim, "persistentVolumeClaim": {"claimName": claim}});
        self.pod_with(name, &Vec::from_iter(claims.iter().map(volume)))
    }

    /// A pod on the sandbox's node, not yet created, that mounts each of these volumes.
    pub fn pod_with(&self, name: &str, volumes: &[Value]) -> Value {
        let mounts = Vec::from_iter(volumes.iter().enumerate().map(
            |(index, volume)| json!({"name": volume["name"], "mountPath": format!("/mnt/{index}")}),
        ));
        json!({
            "kind": "Pod",
            "metadata": {"name": name},
            "spec": {
                "nodeName": self.node(),
                "serviceAccountName": "default",
                "containers": [{"name": "main", "image": "pause", "volumeMounts": mounts}],
                "volumes": volumes,
            },
        })
    }

    /// Sets, as kubelet would, whether the container of such a pod runs.
    pub fn set_running(&self, pod: &str, running: bool) {
        let state = if running { json!({"running": {}}) } else { json!({"terminated": {}}) };
        let status = json!({"name": "main", "image": "pause", "state": state});
        self.patch_status("Pod", pod, json!({"phase": "Running", "containerStatuses": [status]}));
    }

    /// Creates a ReadWriteOnce claim of 1Gi that is not bound. `patch` is merged into it.
    pub fn pending_claim(&self, name: &str, patch: &Value) -> Value {
        let resources = json!({"requests": {"storage": "1Gi"}});
        let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": resources});
        let claim =
            json!({"kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec});
        self.create(merged(claim, patch))
    }

    /// Creates a PersistentVolume to fit `claim`, and binds the two. `spec` is merged into the
    /// volume's, and must give its source. Returns the volume's name: [`unique`](Self::unique)
    /// of the claim's.
    pub fn bind(&self, claim: &str, spec: &Value) -> String {
        let name = self.unique(claim);
        let stored = self.get("PersistentVolumeClaim", claim).expect("the claim exists");
        let (asked, uid) = (&stored["spec"], &stored["metadata"]["uid"]);
        let fitting = json!({
            "accessModes": asked["accessModes"],
            "volumeMode": asked["volumeMode"],
            "capacity": asked["resources"]["requests"],
            "claimRef": {"namespace": self.namespace(), "name": claim, "uid": uid},
        });
        let spec = merged(fitting, spec);
        self.create(json!({"kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}));
        self.patch("PersistentVolumeClaim", claim, json!({"spec": {"volumeName": name}}));
        let status = json!({"phase": "Bound", "capacity": spec["capacity"]});
        self.patch_status("PersistentVolumeClaim", claim, status);
        name
    }

    /// Creates a claim that is bound to a CSI volume. Returns the PersistentVolume's name.
    pub fn bound_claim(&self, claim: &str, driver: &str, handle: &str) -> String {
        self.pending_claim(claim, &json!({}));
        self.bind(claim, &json!({"csi": {"driver": driver, "volumeHandle": handle}}))
    }

    /// Creates or amends a CSIDriver, which every sandbox sees. Without one, a driver's volumes
    /// need attaching.
    pub fn csi_driver(&self, name: &str, spec: Value) -> Value {
        self.apply(json!({"kind": "CSIDriver", "metadata": {"name": name}, "spec": spec}))
    }

    /// Creates or amends the VolumeAttachment of a PersistentVolume to the sandbox's node, with a
    /// status such as `{"attached": true}`. Returns its name.
    pub fn attachment(&self, volume: &str, status: Value) -> String {
        let stored = self.get("PersistentVolume", volume).expect("the volume exists");
        let text = |key| stored["spec"]["csi"][key].as_str().expect("it is a CSI volume");
        let id = VolumeId {
            driver: DriverName::new(text("driver")).expect("the driver's name is valid"),
            handle: VolumeHandle::new(text("volumeHandle")).expect("the handle is valid"),
        };
        let (name, source) =
            (id.attachment_name(self.node()), json!({"persistentVolumeName": volume}));
        self.apply(json!({
            "kind": "VolumeAttachment",
            "metadata": {"name": name},
            "spec": {"attacher": id.driver, "nodeName": self.node(), "source": source},
            "status": status,
        }));
        name
    }

    /// Creates a service account with these cluster-wide RBAC rules, and returns a token for it.
    pub fn service_account(&self, name: &str, rules: Value) -> String {
        let role = json!({"name": self.unique(name)});
        self.create(json!({"kind": "ServiceAccount", "metadata": {"name": name}}));
        self.create(json!({"kind": "ClusterRole", "metadata": role, "rules": rules}));
        self.create(json!({
            "kind": "ClusterRoleBinding",
            "metadata": role,
            "roleRef": {"kind": "ClusterRole", "name": role["name"]},
            "subjects": [{"kind": "ServiceAccount", "namespace": self.namespace(), "name": name}],
        }));
        if let Some(rule) = rules.get(0) {
            self.await_grant(name, rule);
        }
        let path = self.path("ServiceAccount", name) + "/token";
        let answer = self.must("POST", &path, Some(&json!({"spec": {}})));
        answer["status"]["token"].as_str().expect("the answer has a token").to_owned()
    }

    /// The authorizer learns of a new role a moment late.
    fn await_grant(&self, account: &str, rule: &Value) {
        let resource = rule["resources"][0].as_str().unwrap_or_default();
        let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        let review = json!({"spec": {
            "user": format!("system:serviceaccount:{}:{account}", self.namespace()),
            "resourceAttributes": {
                "group": rule["apiGroups"][0],
                "resource": resource,
                "subresource": subresource,
                "verb": rule["verbs"][0],
                "name": rule["resourceNames"][0],
            },
        }});
        let path = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
        until("the role to take effect", || {
            self.must("POST", path, Some(&review))["status"]["allowed"] == true
        });
    }
}
