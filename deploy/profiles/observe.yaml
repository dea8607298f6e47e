# Reports, and changes nothing.
mode: observe
createNamespace: true
# A plain manifest must apply before Kubernetes 1.30 too.
admissionPolicy: false
