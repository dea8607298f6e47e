# A service account for agents that run in manage mode, outside any pod.
mode: manage
createNamespace: true
