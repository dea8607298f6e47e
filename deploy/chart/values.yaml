# docs/install.md explains these. values.schema.json refuses any other key.

# observe reports and changes nothing on the node. repair also mends what can't fight kubelet.
# manage is for hosts without kubelet, so it gets a service account and its rights, and no pods.
mode: observe

image:
  # No registry has this name. Push target/dist's image to yours, or import it on each node.
  repository: localhost/mountwarden
  # The chart's appVersion, if empty.
  tag: ""
  # As in sha256:..., in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

kubelet:
  # k0s: /var/lib/k0s/kubelet. MicroK8s: /var/snap/microk8s/common/var/lib/kubelet.
  rootDir: /var/lib/kubelet
  # The mount namespace to enter, as a pid or a path under /proc. If empty, the agent stays in the
  # pod's own, which gets every mount under rootDir by propagation.
  mountNamespace: ""

# The node's directory for the flight recorder and the agent's notes.
stateDir: /var/lib/mountwarden

# How long a fault lasts before it is repaired, or one that may be passing is reported.
grace: 5m

startGate:
  # "off", warn or refuse: what to do when a container is to start on a missing, wrong or dead volume.
  mode: "off"
  # The container runtime's NRI socket. containerd 1.7 has NRI turned off by default.
  nriSocket: /var/run/nri/nri.sock

repair:
  # Any of republish, heal, rescue, unstage and evict.
  allow: []
  # Each of these limits repairs to those that it names. Empty is all.
  kinds: []
  drivers: []
  namespaces: []

# Write an Event for each finding above a notice. It takes the right to create Events.
events: true

# Keep a condition on each Node. It takes the right to patch every Node's status.
nodeCondition: false
# Have a Helm hook take it off the Nodes again. Turn this off for `helm template | kubectl apply`.
removeConditions: true

# Any other flag of `mountwarden run`, as in {probe-interval: 1m, no-mount-driver: [a, b]}.
# call-probes is auto unless it is given here.
flags: {}

confined:
  # Run observe without `privileged`.
  enabled: false
  capabilities: [BPF, PERFMON, SYS_PTRACE, DAC_READ_SEARCH]
  # RuntimeDefault works too, but blocks a call that eBPF needs: findings then name no process.
  seccompProfile:
    type: Unconfined

rbac:
  create: true
  # For drivers whose set-up needs a Secret, with republish, heal or manage: the namespaces whose
  # Secrets the agent may read. "*" is all.
  secretNamespaces: []
  # Likewise for drivers that ask for service account tokens.
  tokenNamespaces: []

serviceAccount:
  create: true
  # The release's name, if empty.
  name: ""

http:
  # Where /metrics and the health endpoints listen. An IPv6 cluster needs "[::]".
  address: 0.0.0.0
  port: 9847

monitoring:
  # These two need the Prometheus Operator's resources.
  podMonitor: false
  prometheusRule: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # Where you publish docs/findings.md. The alerts link to it.
  runbook: docs/findings.md
  # Labels for all three, by which Prometheus and Grafana select them.
  labels: {}

# The agent then works while the node's pod network does not, and takes http.port on the node.
hostNetwork: false
priorityClassName: system-node-critical
# Outside kube-system, GKE admits pods of that class only under a ResourceQuota that names it.
priorityQuota: true
networkPolicy:
  # Let only http.port be reached. Policies add up, so in a namespace that denies all this opens it.
  enabled: false
  # The peers that may reach it, as in a NetworkPolicy's `from`. Empty is all.
  from: []
  # The agent's own egress rules, which must let it reach the API server. Empty leaves that alone.
  egress: []
# From Kubernetes 1.30, hold each agent's Events and Node condition to its own node.
admissionPolicy: true
nodeSelector:
  kubernetes.io/os: linux
  kubernetes.io/arch: amd64
tolerations:
  - operator: Exists
affinity: {}
podLabels: {}
podAnnotations: {}
maxUnavailable: 10%
# docs/performance.md has the figures behind these.
resources:
  requests:
    cpu: 10m
    memory: 64Mi
  limits:
    memory: 512Mi

# Render the Namespace too. It is for `helm template`: `helm install` has --create-namespace.
createNamespace: false
