//! Requests to the API server, over connections that stay open.

use std::path::Path;

use http_body_util::BodyExt;
use kube::config::{Config, KubeConfigOptions, Kubeconfig};
use serde_json::Value;

const MOST_CONNECTIONS: usize = 64;

#[derive(Clone)]
pub(super) struct Api(kube::Client);

impl Api {
    pub(super) async fn new(kubeconfig: &Path) -> Self {
        let file = Kubeconfig::read_from(kubeconfig).unwrap();
        let mut config =
            Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await.unwrap();
        (config.proxy_url, config.read_timeout) = (None, None);
        Self(config.try_into().unwrap())
    }

    /// The answer, or the refusal. A `PATCH` is a JSON merge patch.
    pub(super) async fn call(
        &self,
        method: &str,
        path: &str,
        body: Option<Value>,
    ) -> Result<Value, Value> {
        let (head, body) = self.send(method, path, body).await.into_parts();
        let answer = serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap();
        if head.status.is_success() { Ok(answer) } else { Err(answer) }
    }

    /// Opens a watch, and returns the work of handing each of its events on.
    pub(super) async fn watch<F: FnMut(Value)>(
        &self,
        path: &str,
        mut each: F,
    ) -> impl Future<Output = ()> + use<F> {
        let (mut body, mut line) = (self.send("GET", path, None).await.into_body(), Vec::new());
        async move {
            while let Some(Ok(frame)) = body.frame().await {
                for piece in
                    frame.into_data().unwrap_or_default().split_inclusive(|&byte| byte == b'\n')
                {
                    line.extend(piece);
                    if line.ends_with(b"\n") {
                        each(serde_json::from_slice(&std::mem::take(&mut line)).unwrap());
                    }
                }
            }
        }
    }

    async fn send(
        &self,
        method: &str,
        path: &str,
        body: Option<Value>,
    ) -> http::Response<kube::client::Body> {
        let kind =
            if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let body = body.map(|body| body.to_string()).unwrap_or_default();
        let send = || {
            let request =
                http::Request::builder().method(method).uri(path).header("content-type", kind);
            self.0.send(request.body(body.clone().into_bytes().into()).unwrap())
        };
        // The server closes idle connections, and a guest learns of that only as it uses each.
        for _ in 0..MOST_CONNECTIONS {
            if let Ok(answer) = send().await {
                return answer;
            }
        }
        send().await.unwrap()
    }
}
