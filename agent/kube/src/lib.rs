//! Desired state, from an API server or a folder of manifests.
