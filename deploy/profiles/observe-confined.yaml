# The same as observe, with named capabilities in place of `privileged`.
mode: observe
confined:
  enabled: true
createNamespace: true
# A plain manifest must apply before Kubernetes 1.30 too.
admissionPolicy: false
