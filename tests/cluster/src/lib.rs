//! A real etcd and kube-apiserver for tests, and a proxy that breaks requests.
