# `cargo xtask deploy` renders this from profiles/manage-rbac.yaml.
---
# Source: mountwarden/templates/namespace.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: "mountwarden"
  labels:
    app.kubernetes.io/name: mountwarden
    app.kubernetes.io/instance: "mountwarden"
    app.kubernetes.io/version: "0.1.1"
    # Even the confined profile needs the host's PID namespace and directories.
    pod-security.kubernetes.io/enforce: privileged

---
# Source: mountwarden/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "mountwarden"
  namespace: "mountwarden"
  labels:
    app.kubernetes.io/name: mountwarden
    app.kubernetes.io/instance: "mountwarden"
    app.kubernetes.io/version: "0.1.1"
---
# Source: mountwarden/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: mountwarden
  labels:
    app.kubernetes.io/name: mountwarden
    app.kubernetes.io/instance: "mountwarden"
    app.kubernetes.io/version: "0.1.1"
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [nodes, persistentvolumeclaims, persistentvolumes]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  - apiGroups: ["storage.k8s.io"]
    resources: [csidrivers]
    verbs: [get, list, watch]
  - apiGroups: ["storage.k8s.io"]
    resources: [csinodes, volumeattachments]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [nodes, persistentvolumeclaims/status]
    verbs: [patch]
  - apiGroups: ["storage.k8s.io"]
    resources: [csinodes]
    verbs: [create, update]
---
# Source: mountwarden/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: mountwarden
  labels:
    app.kubernetes.io/name: mountwarden
    app.kubernetes.io/instance: "mountwarden"
    app.kubernetes.io/version: "0.1.1"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: mountwarden
subjects:
  - kind: ServiceAccount
    name: "mountwarden"
    namespace: "mountwarden"
---
# Source: mountwarden/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: mountwarden
  namespace: "kube-node-lease"
  labels:
    app.kubernetes.io/name: mountwarden
    app.kubernetes.io/instance: "mountwarden"
    app.kubernetes.io/version: "0.1.1"
rules:
  - apiGroups: ["coordination.k8s.io"]
    resources: [leases]
    verbs: [get]
---
# Source: mountwarden/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: mountwarden
  namespace: "kube-node-lease"
  labels:
    app.kubernetes.io/name: mountwarden
    app.kubernetes.io/instance: "mountwarden"
    app.kubernetes.io/version: "0.1.1"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: mountwarden
subjects:
  - kind: ServiceAccount
    name: "mountwarden"
    namespace: "mountwarden"
