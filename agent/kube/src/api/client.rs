//! Single requests, each with a deadline and none retried. No answer's content reaches a log.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, Method, Request, Response, header};
use http_body_util::{BodyExt, Limited};
use kube::client::Body;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::time::{error::Elapsed, timeout};
use tracing::{Dispatch, instrument::WithSubscriber};

use super::{
    config::{Transport, chain, describe_client},
    path::Path,
};
use crate::{ApiError, Error, text::one_line};

/// How long the server may take to begin its answer.
const ANSWER_WITHIN: Duration = Duration::from_secs(10);
/// How long the rest may take: a page of pods can be megabytes.
const BODY_WITHIN: Duration = Duration::from_secs(30);
/// The most that is read of one answer. A watch that gets this far is resumed.
pub(super) const MAX_BODY: usize = 128 << 20;
const MAX_RETRY_AFTER: u64 = 60;

/// A connection to the API server.
#[derive(Clone)]
pub(crate) struct Client(Arc<Transport>);

/// The server's account of a failure.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Status {
    pub(super) kind: String,
    pub(super) code: u16,
    pub(super) message: String,
}

impl ApiError {
    pub(super) fn new(verb: &str, path: &Path, why: impl Into<String>) -> Self {
        let action = format!("{verb} {}", path.what);
        Self { action, why: why.into(), code: None, retry_after: None }
    }

    pub(super) fn refused(verb: &str, path: &Path, status: &Status) -> Self {
        let said = one_line(&mountwarden_core::mask::text(&status.message), 512);
        let why = format!("the API server said {} {said}", status.code);
        // A 404 from something in between says nothing of the object.
        let code = Some(status.code).filter(|code| *code != 404 || status.kind == "Status");
        Self { code, ..Self::new(verb, path, why.trim_end()) }
    }
}

impl Client {
    pub(crate) async fn new(kubeconfig: Option<&std::path::Path>) -> Result<Self, Error> {
        Ok(Self(Arc::new(Transport::new(kubeconfig).await?)))
    }

    pub(crate) async fn of_account(dir: &std::path::Path) -> Result<Self, Error> {
        Ok(Self(Arc::new(Transport::of_account(dir).await?)))
    }

    pub(super) async fn get<T: DeserializeOwned>(&self, path: &Path) -> Result<T, ApiError> {
        Ok(self.get_with_headers(path).await?.0)
    }

    /// `None` if the object does not exist.
    pub(super) async fn find<T: DeserializeOwned>(
        &self,
        path: &Path,
    ) -> Result<Option<T>, ApiError> {
        optional(self.get(path).await)
    }

    pub(super) async fn get_with_headers<T: DeserializeOwned>(
        &self,
        path: &Path,
    ) -> Result<(T, HeaderMap), ApiError> {
        let (head, body) = self.send("read", Method::GET, path, None).await?.into_parts();
        Ok((decode("read", path, body).await?, head.headers))
    }

    pub(super) async fn create<T: DeserializeOwned>(
        &self,
        path: &Path,
        object: &Value,
    ) -> Result<T, ApiError> {
        self.write("create", Method::POST, path, object).await
    }

    pub(super) async fn replace(&self, path: &Path, object: &Value) -> Result<Value, ApiError> {
        self.write("update", Method::PUT, path, object).await
    }

    /// Applies a JSON merge patch.
    pub(super) async fn patch(&self, path: &Path, patch: &Value) -> Result<Value, ApiError> {
        self.write("update", Method::PATCH, path, patch).await
    }

    /// Applies a strategic merge patch, which merges a list by its entries' keys.
    pub(super) async fn patch_strategic(
        &self,
        path: &Path,
        patch: &Value,
    ) -> Result<Value, ApiError> {
        self.patch(&Path { strategic: true, ..path.clone() }, patch).await
    }

    /// Reads an answer that the caller decodes.
    pub(super) async fn get_bytes(&self, path: &Path) -> Result<Bytes, ApiError> {
        collect("read", path, self.send("read", Method::GET, path, None).await?.into_body()).await
    }

    /// Opens an answer that has no end.
    pub(super) async fn stream(&self, path: &Path) -> Result<Body, ApiError> {
        Ok(self.send("watch", Method::GET, path, None).await?.into_body())
    }

    async fn write<T: DeserializeOwned>(
        &self,
        verb: &str,
        method: Method,
        path: &Path,
        content: &Value,
    ) -> Result<T, ApiError> {
        // The server gives up first, so that an abandoned write can't land after a newer one.
        let path = path.clone().with("timeout", format_args!("{}s", ANSWER_WITHIN.as_secs() - 1));
        let response = self.send(verb, method, &path, Some(content)).await?;
        decode(verb, &path, response.into_body()).await
    }

    async fn send(
        &self,
        verb: &str,
        method: Method,
        path: &Path,
        content: Option<&Value>,
    ) -> Result<Response<Body>, ApiError> {
        let request = self.request(method, path, content).await;
        let request = request.map_err(|error| ApiError::new(verb, path, error.to_string()))?;
        let why = match within(ANSWER_WITHIN, self.0.client().send(request)).await {
            Ok(Ok(response)) if response.status().is_success() => return Ok(response),
            Ok(Ok(response)) => return Err(self.refusal(verb, path, response).await),
            Ok(Err(error)) => format!("the API server is unreachable: {}", describe_client(&error)),
            Err(_) => format!("the API server gave no answer in {ANSWER_WITHIN:?}"),
        };
        self.0.renew();
        Err(ApiError::new(verb, path, why))
    }

    async fn request(
        &self,
        method: Method,
        path: &Path,
        content: Option<&Value>,
    ) -> http::Result<Request<Body>> {
        let content_type = match method {
            Method::PATCH if path.strategic => "application/strategic-merge-patch+json",
            Method::PATCH => "application/merge-patch+json",
            _ => "application/json",
        };
        let mut request = Request::builder()
            .method(method)
            .uri(&path.url)
            .header(header::ACCEPT, "application/json")
            .header(header::CONTENT_TYPE, content_type)
            .header(header::USER_AGENT, concat!("mountwarden/", env!("CARGO_PKG_VERSION")));
        if let Some(token) = self.0.authorization().await {
            request = request.header(header::AUTHORIZATION, token);
        }
        request.body(content.map(Value::to_string).unwrap_or_default().into_bytes().into())
    }

    async fn refusal(&self, verb: &str, path: &Path, response: Response<Body>) -> ApiError {
        let (head, body) = response.into_parts();
        if head.status == http::StatusCode::UNAUTHORIZED {
            self.0.renew();
        }
        let status = decode::<Status>(verb, path, body).await.unwrap_or_default();
        let status = Status { code: head.status.as_u16(), ..status };
        let seconds = head.headers.get(header::RETRY_AFTER);
        let seconds = seconds.and_then(|value| value.to_str().ok()?.parse::<u64>().ok());
        let retry_after = seconds.map(|seconds| Duration::from_secs(seconds.min(MAX_RETRY_AFTER)));
        ApiError { retry_after, ..ApiError::refused(verb, path, &status) }
    }
}

/// Runs one of kube's futures with a deadline, and in silence: it logs an error for every failed
/// request, which in an outage is a flood.
async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> Result<T, Elapsed> {
    timeout(limit, work.with_subscriber(Dispatch::none())).await
}

/// Takes "not found" for an answer.
pub(super) fn optional<T>(result: Result<T, ApiError>) -> Result<Option<T>, ApiError> {
    match result {
        Err(error) if error.code == Some(404) => Ok(None),
        result => result.map(Some),
    }
}

async fn collect(verb: &str, path: &Path, body: Body) -> Result<Bytes, ApiError> {
    let fail = |why: String| ApiError::new(verb, path, why);
    let bytes = within(BODY_WITHIN, Limited::new(body, MAX_BODY).collect()).await;
    let bytes = bytes.map_err(|_| fail("the answer stalled".to_owned()))?;
    let bytes = bytes.map_err(|error| fail(format!("the answer broke off: {}", chain(&*error))))?;
    Ok(bytes.to_bytes())
}

async fn decode<T: DeserializeOwned>(verb: &str, path: &Path, body: Body) -> Result<T, ApiError> {
    // serde's message could quote a Secret.
    serde_json::from_slice(&collect(verb, path, body).await?).map_err(|error| {
        let why = format!("the answer is not such an object, at column {}", error.column());
        ApiError::new(verb, path, why)
    })
}
