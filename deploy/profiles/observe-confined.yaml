# The same as observe, with named capabilities in place of `privileged`.
mode: observe
confined:
  enabled: true
createNamespace: true
