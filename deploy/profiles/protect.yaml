# Refuses to start a container on a missing, wrong or dead volume, and gives pods their volumes back.
mode: repair
startGate:
  mode: refuse
repair:
  allow: [heal]
flags:
  # No event tells that an NFS export has gone stale, so it waits for the next probe.
  probe-interval: 10s
createNamespace: true
# A plain manifest must apply before Kubernetes 1.30 too.
admissionPolicy: false
