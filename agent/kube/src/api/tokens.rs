//! Service account tokens for drivers: bound to the pod, and kept only in memory.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use k8s_openapi::api::{authentication::v1 as k8s, core::v1::ServiceAccount};
use mountwarden_core::{ObjectRef, PodInfo, PodUid, TokenRequest};
use serde_json::{Value, json};

use super::{client::Client, path::Path};
use crate::{ApiError, task::lock};

/// However long a token lasts, it is replaced after this long.
const MAX_AGE: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone)]
pub(crate) struct Tokens {
    client: Client,
    cache: Arc<Mutex<BTreeMap<(PodUid, TokenRequest), Token>>>,
}

/// A token's age is measured on the monotonic clock, so the server's time of day does not matter.
#[derive(Clone)]
struct Token {
    json: Value,
    asked: Instant,
    life: Duration,
}

impl Token {
    fn fresh(&self, now: Instant) -> bool {
        now - self.asked < self.life.mul_f64(0.8).min(MAX_AGE)
    }

    fn valid(&self, now: Instant) -> bool {
        now - self.asked < self.life
    }
}

impl Tokens {
    pub(super) fn new(client: &Client) -> Self {
        Self { client: client.clone(), cache: Arc::default() }
    }

    pub(crate) async fn json(
        &self,
        pod: &PodInfo,
        requests: &[TokenRequest],
    ) -> Result<String, ApiError> {
        let mut tokens = serde_json::Map::new();
        for request in requests {
            tokens.insert(request.audience.clone(), self.token(pod, request).await?.json);
        }
        Ok(Value::Object(tokens).to_string())
    }

    pub(super) fn forget(&self, pod: &PodUid) {
        let now = Instant::now();
        lock(&self.cache).retain(|(owner, _), token| owner != pod && token.valid(now));
    }

    async fn token(&self, pod: &PodInfo, request: &TokenRequest) -> Result<Token, ApiError> {
        let key = (pod.uid.clone(), request.clone());
        let cached = lock(&self.cache).get(&key).cloned();
        if let Some(token) = cached.as_ref().filter(|token| token.fresh(Instant::now())) {
            return Ok(token.clone());
        }
        match self.issue(pod, request).await {
            Ok(token) => {
                lock(&self.cache).insert(key, token.clone());
                Ok(token)
            }
            Err(error) => cached.filter(|token| token.valid(Instant::now())).ok_or(error),
        }
    }

    async fn issue(&self, pod: &PodInfo, request: &TokenRequest) -> Result<Token, ApiError> {
        let account =
            ObjectRef { namespace: pod.name.namespace.clone(), name: pod.service_account.clone() };
        let path = Path::namespaced::<ServiceAccount>(&account).subresource("token");
        let audiences = Vec::from_iter(Some(&request.audience).filter(|name| !name.is_empty()));
        let bound =
            json!({"apiVersion": "v1", "kind": "Pod", "name": pod.name.name, "uid": pod.uid});
        let body = json!({"spec": {
            "audiences": audiences,
            "expirationSeconds": request.expiration_seconds,
            "boundObjectRef": bound,
        }});
        let asked = Instant::now();
        let answer: k8s::TokenRequest = self.client.create(&path, &body).await?;
        let answer = json!(answer);
        let (token, expiry) =
            (&answer["status"]["token"], &answer["status"]["expirationTimestamp"]);
        if token.as_str().is_none_or(str::is_empty) {
            return Err(ApiError::new("create", &path, "the answer holds no token"));
        }
        // The server answers with the life that it granted, which may be less than was asked.
        let life = Duration::from_secs(answer["spec"]["expirationSeconds"].as_u64().unwrap_or(0));
        Ok(Token { json: json!({"token": token, "expirationTimestamp": expiry}), asked, life })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_renewed_at_four_fifths_of_its_life_and_usable_to_the_end() {
        let asked = Instant::now();
        let token = Token { json: Value::Null, asked, life: Duration::from_secs(600) };
        let at = |seconds| asked + Duration::from_secs(seconds);
        assert!(token.fresh(at(479)) && !token.fresh(at(481)));
        assert!(token.valid(at(599)) && !token.valid(at(600)));
    }
}
