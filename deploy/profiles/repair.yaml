# Also makes the repairs that can't fight kubelet, and none of the opt-in ones.
mode: repair
createNamespace: true
