# `cargo xtask deploy` renders this from profiles/repair.yaml.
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
# Source: mountwarden/templates/quota.yaml
apiVersion: v1
kind: ResourceQuota
metadata:
  name: mountwarden
  namespace: "mountwarden"
  labels:
    app.kubernetes.io/name: mountwarden
    app.kubernetes.io/instance: "mountwarden"
    app.kubernetes.io/version: "0.1.1"
spec:
  hard:
    pods: 1M
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: ["system-node-critical"]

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
# Source: mountwarden/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: mountwarden
  namespace: "mountwarden"
  labels:
    app.kubernetes.io/name: mountwarden
    app.kubernetes.io/instance: "mountwarden"
    app.kubernetes.io/version: "0.1.1"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: mountwarden
      app.kubernetes.io/instance: "mountwarden"
  updateStrategy:
    type: RollingUpdate
    # No surge: two agents on a node would share one socket and one state directory.
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: mountwarden
        app.kubernetes.io/instance: "mountwarden"
        app.kubernetes.io/version: "0.1.1"
    spec:
      serviceAccountName: "mountwarden"
      # To name processes, see containers' own mounts, and prove that a pod has no process left.
      hostPID: true
      # A Service's variables could be taken for flags.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      priorityClassName: "system-node-critical"
      nodeSelector:
        kubernetes.io/arch: amd64
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: mountwarden
          image: "localhost/mountwarden:0.1.1"
          imagePullPolicy: IfNotPresent
          command: [mountwarden, run]
          env:
            - name: MOUNTWARDEN_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: MOUNTWARDEN_CALL_PROBES
              value: "auto"
            - name: MOUNTWARDEN_CGROUP_ROOT
              value: "/host/cgroup"
            - name: MOUNTWARDEN_EVENTS
              value: "true"
            - name: MOUNTWARDEN_GRACE
              value: "5m"
            - name: MOUNTWARDEN_HTTP_ADDR
              value: "0.0.0.0:9847"
            - name: MOUNTWARDEN_MODE
              value: "repair"
            - name: MOUNTWARDEN_ROOT_DIR
              value: "/var/lib/kubelet"
            - name: MOUNTWARDEN_SOCKET
              value: "/run/mountwarden/agent.sock"
            - name: MOUNTWARDEN_STATE_DIR
              value: "/var/lib/mountwarden"
          ports:
            - name: http
              containerPort: 9847
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 6
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 30
            timeoutSeconds: 6
            failureThreshold: 4
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 6
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 10m
              memory: 64Mi
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            privileged: true
          volumeMounts:
            # Without propagation, this copy of the root would pin each volume that the host
            # releases. No other directory here has a volume below it.
            - name: root
              mountPath: "/var/lib/kubelet"
              mountPropagation: Bidirectional
              readOnly: false
            - name: state
              mountPath: "/var/lib/mountwarden"
            - name: socket
              mountPath: /run/mountwarden
            - name: cgroup
              mountPath: /host/cgroup
              readOnly: false
      volumes:
        - name: root
          hostPath:
            path: "/var/lib/kubelet"
            type: Directory
        - name: state
          hostPath:
            path: "/var/lib/mountwarden"
            type: DirectoryOrCreate
        - name: socket
          hostPath:
            path: /run/mountwarden
            type: DirectoryOrCreate
        - name: cgroup
          hostPath:
            path: /sys/fs/cgroup
            type: Directory
