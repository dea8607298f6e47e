# Also makes the repairs that can't fight kubelet, and none of the opt-in ones.
mode: repair
createNamespace: true
# A plain manifest must apply before Kubernetes 1.30 too.
admissionPolicy: false
