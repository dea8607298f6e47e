//! Finds the API server and the credentials for it, and keeps up with their rotation.

use std::{
    error::Error as StdError,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use http::{HeaderValue, Uri};
use kube::config::{Config, KubeConfigOptions, Kubeconfig, KubeconfigError};
use secrecy::ExposeSecret;

use crate::{Error, task::lock};

/// The least time between two rebuilds of the HTTP client.
const RENEWAL_GAP: Duration = Duration::from_secs(10);

/// An HTTP client with credentials.
pub(super) struct Transport {
    config: Config,
    client: Mutex<kube::Client>,
    renewed: Mutex<Option<Instant>>,
    /// kube would read this file only once a minute, and keep its final newline.
    token_file: Option<(PathBuf, Mutex<HeaderValue>)>,
}

impl Transport {
    pub(super) async fn new(kubeconfig: Option<&Path>) -> Result<Self, Error> {
        let defaults = KubeConfigOptions::default();
        let (what, config) = match kubeconfig {
            Some(file) => {
                let load = async {
                    Config::from_custom_kubeconfig(Kubeconfig::read_from(file)?, &defaults).await
                };
                (format!("the kubeconfig {file:?}"), load.await.map_err(describe))
            }
            None if std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() => {
                let config = Config::incluster().map_err(|error| chain(&error));
                ("the pod's service account".to_owned(), config)
            }
            None => {
                let what = "kubectl's kubeconfig (name another, or a folder of manifests)";
                (what.to_owned(), Config::from_kubeconfig(&defaults).await.map_err(describe))
            }
        };
        let transport = async { Self::from_config(config?).await };
        transport.await.map_err(|why| Error::Config { what, why })
    }

    /// As kube does it in a pod, with the service account's files in another folder.
    pub(super) async fn of_account(dir: &Path) -> Result<Self, Error> {
        let variable = |name| std::env::var(name).unwrap_or_default();
        let (host, port) =
            (variable("KUBERNETES_SERVICE_HOST"), variable("KUBERNETES_SERVICE_PORT"));
        let host = if host.contains(':') { format!("[{host}]") } else { host };
        let cluster = serde_json::json!({
            "server": format!("https://{host}:{port}"),
            "certificate-authority": dir.join("ca.crt"),
        });
        let file = serde_json::json!({
            "clusters": [{"name": "own", "cluster": cluster}],
            "users": [{"name": "own", "user": {"tokenFile": dir.join("token")}}],
            "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
            "current-context": "own",
        });
        let transport = async {
            let file = serde_json::from_value(file).map_err(|error| error.to_string())?;
            let config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await;
            Self::from_config(config.map_err(describe)?).await
        };
        transport
            .await
            .map_err(|why| Error::Config { what: "the pod's service account".into(), why })
    }

    async fn from_config(mut config: Config) -> Result<Self, String> {
        if config.cluster_url.host().is_none() || config.cluster_url.scheme().is_none() {
            return Err("its server must be a URL, such as https://host:6443".to_owned());
        }
        // Each caller has its own way to retry, and its own deadline.
        (config.default_retry, config.read_timeout) = (false, None);
        let token_file = match config.auth_info.token_file.take().map(PathBuf::from) {
            Some(file) => Some((file.clone(), Mutex::new(read_token(&file).await?))),
            None => None,
        };
        // kube would prefer an inline token to the file, and panics on one that fits no header.
        if let Some(token) = config.auth_info.token.take().filter(|_| token_file.is_none()) {
            let token = token.expose_secret().trim();
            if !token.is_empty() {
                bearer(token).ok_or("the user's token is not valid")?;
                config.auth_info.token = Some(token.into());
            }
        }
        config.proxy_url.take_if(|proxy| is_needless(proxy, &config.cluster_url));
        // Plain HTTP needs no trust store, and a small image has none.
        if config.cluster_url.scheme_str() == Some("http") {
            config.root_cert.get_or_insert_default();
        }
        let client = Mutex::new(build(config.clone()).await?);
        Ok(Self { config, client, renewed: Mutex::default(), token_file })
    }

    pub(super) fn client(&self) -> kube::Client {
        lock(&self.client).clone()
    }

    /// The `Authorization` header from the token file, or the last one while that is unreadable.
    pub(super) async fn authorization(&self) -> Option<HeaderValue> {
        let (file, last) = self.token_file.as_ref()?;
        if let Ok(header) = read_token(file).await {
            *lock(last) = header;
        }
        Some(lock(last).clone())
    }

    /// Drops the pooled connections and reads the certificate files again, in the background.
    pub(super) fn renew(self: &Arc<Self>) {
        let mut renewed = lock(&self.renewed);
        if renewed.is_none_or(|last| last.elapsed() >= RENEWAL_GAP) {
            *renewed = Some(Instant::now());
            let this = self.clone();
            tokio::spawn(async move {
                match build(this.config.clone()).await {
                    Ok(client) => *lock(&this.client) = client,
                    Err(why) => tracing::debug!("keeping the old credentials: {why}"),
                }
            });
        }
    }
}

/// kube applies `HTTPS_PROXY` to every server. kubectl spares plain HTTP, and this machine.
fn is_needless(proxy: &Uri, server: &Uri) -> bool {
    let mut inherited = ["HTTPS_PROXY", "https_proxy"].into_iter().flat_map(std::env::var);
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    let local = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    (local || server.scheme_str() == Some("http"))
        && inherited.any(|url| url.parse().is_ok_and(|url: Uri| url == *proxy))
}

/// Building reads files, and may run a credential plugin.
async fn build(config: Config) -> Result<kube::Client, String> {
    match tokio::task::spawn_blocking(|| kube::Client::try_from(config)).await {
        Ok(client) => client.map_err(|error| describe_client(&error)),
        Err(_) => Err("its credentials can't be loaded".to_owned()),
    }
}

async fn read_token(file: &Path) -> Result<HeaderValue, String> {
    let token = tokio::fs::read_to_string(file).await;
    let token = token.map_err(|error| format!("can't read the token file {file:?}: {error}"))?;
    bearer(token.trim()).ok_or_else(|| format!("the token file {file:?} holds no token"))
}

fn bearer(token: &str) -> Option<HeaderValue> {
    let mut header = HeaderValue::try_from(format!("Bearer {token}")).ok()?;
    header.set_sensitive(true);
    (!token.is_empty()).then_some(header)
}

fn describe(error: KubeconfigError) -> String {
    match error {
        // The parser's own message quotes the lines around the fault, tokens and all.
        KubeconfigError::Parse(error) => match error.location() {
            Some(place) => format!("it is not a valid kubeconfig, at line {}", place.line()),
            None => "it is not a valid kubeconfig".to_owned(),
        },
        KubeconfigError::ReadConfig(cause, file) => format!("can't read {file:?}: {cause}"),
        error => chain(&error),
    }
}

pub(super) fn describe_client(error: &kube::Error) -> String {
    let mut causes = std::iter::successors(Some(error as &dyn StdError), |error| (*error).source());
    // These errors repeat all that a credential plugin printed.
    match causes.any(|cause| cause.is::<kube::client::AuthError>()) {
        true => "the user's credential plugin failed".to_owned(),
        false => match error {
            kube::Error::Service(inner) => chain(inner.source().unwrap_or(inner.as_ref())),
            error => chain(error),
        },
    }
}

/// An error and its causes, each said once.
pub(super) fn chain(error: &dyn StdError) -> String {
    let causes = std::iter::successors(error.source(), |error| (*error).source());
    let text = causes.map(ToString::to_string).fold(error.to_string(), |text, cause| {
        if text.contains(&cause) { text } else { format!("{text}: {cause}") }
    });
    mountwarden_core::mask::text(&text)
}
