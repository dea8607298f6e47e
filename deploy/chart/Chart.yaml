apiVersion: v2
name: mountwarden
description: A node agent that keeps a Kubernetes node's volumes true to the kernel
type: application
version: 0.1.1
appVersion: 0.1.1
kubeVersion: ">=1.25.0-0"
keywords: [storage, csi, ebpf, node]
