# Reports, and changes nothing.
mode: observe
createNamespace: true
