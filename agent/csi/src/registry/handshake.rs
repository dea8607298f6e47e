//! The registration handshake: asks a socket for its driver, and tells a registrar the result.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use mountwarden_core::{DriverName, Effect, Failure};
use mountwarden_proto::{
    csi::{GetPluginInfoRequest, identity_client::IdentityClient},
    registration::{
        InfoRequest, PluginInfo, RegistrationStatus, registration_client::RegistrationClient,
    },
};

use crate::{driver::DESCRIBE_DEADLINE, rpc, secrecy::Scrubber};

const REGISTRAR_DEADLINE: Duration = Duration::from_secs(10);
/// Device and DRA plugins register in the same directory.
const CSI_PLUGIN: &str = "CSIPlugin";

/// A driver that wants to serve under a name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Offer {
    pub(super) name: DriverName,
    pub(super) endpoint: PathBuf,
    /// The highest version of CSI 1 that it speaks.
    pub(super) version: [u64; 3],
}

/// Why a driver is not registered.
pub(super) enum RegistrationError {
    /// The socket does not answer, which may be temporary.
    Unreachable(String),
    /// The driver answers and can't be accepted. Its registrar is to be told.
    Refused(String),
}

impl From<Failure> for RegistrationError {
    fn from(Failure { effect, message, .. }: Failure) -> Self {
        match effect {
            Effect::Ended => Self::Refused(message),
            Effect::None | Effect::Unknown => Self::Unreachable(message),
        }
    }
}

/// Asks a registrar for its driver. Returns `None` for a plugin that is not a CSI driver.
pub(super) async fn ask_registrar(socket: &Path) -> Result<Option<Offer>, RegistrationError> {
    let info = rpc::call!(RegistrationClient.get_info(InfoRequest {}), socket, REGISTRAR_DEADLINE)
        .await
        .map_err(|error| {
            RegistrationError::Unreachable(error.failure("GetInfo", &Scrubber::default()).message)
        })?;
    if info.r#type != CSI_PLUGIN {
        return Ok(None);
    }
    offer(&info, socket)
        .map(Some)
        .map_err(|why| RegistrationError::Refused(Scrubber::default().clean(&why)))
}

pub(super) async fn ask_driver(socket: &Path) -> Result<Offer, RegistrationError> {
    let request = GetPluginInfoRequest {};
    let info = rpc::call!(IdentityClient.get_plugin_info(request), socket, DESCRIBE_DEADLINE)
        .await
        .map_err(|error| error.failure("GetPluginInfo", &Scrubber::default()))?;
    let name =
        DriverName::new(&info.name).map_err(|why| RegistrationError::Refused(why.to_string()))?;
    Ok(Offer { name, endpoint: socket.into(), version: [1, 0, 0] })
}

/// Tells a registrar that it is registered, or why not.
pub(super) async fn notify_registrar(
    socket: &Path,
    refusal: Option<&str>,
) -> Result<(), RegistrationError> {
    let error = refusal.unwrap_or_default().into();
    let status = RegistrationStatus { plugin_registered: refusal.is_none(), error };
    rpc::call!(RegistrationClient.notify_registration_status(status), socket, REGISTRAR_DEADLINE)
        .await
        .map(drop)
        .map_err(|error| error.failure("NotifyRegistrationStatus", &Scrubber::default()))
        .map_err(|failure| RegistrationError::Unreachable(failure.message))
}

fn offer(info: &PluginInfo, socket: &Path) -> Result<Offer, String> {
    let name = DriverName::new(&info.name).map_err(|why| why.to_string())?;
    let versions = &info.supported_versions;
    let version = (versions.iter().filter_map(|text| version(text)))
        .filter(|[major, ..]| *major == 1)
        .max()
        .ok_or_else(|| format!("{name} speaks no version 1 of CSI, only {versions:?}"))?;
    let endpoint = match info.endpoint.strip_prefix("unix://").unwrap_or(&info.endpoint) {
        "" => socket.into(),
        path if path.starts_with('/') && path.len() < 4096 && !path.contains('\0') => path.into(),
        path => return Err(format!("the endpoint of {name} is not an absolute path: {path:?}")),
    };
    Ok(Offer { name, endpoint, version })
}

/// Reads `1.2`, `v1.2.3` and `1.2.3-rc1`.
fn version(text: &str) -> Option<[u64; 3]> {
    let text = text.trim();
    let numbers = text.strip_prefix('v').unwrap_or(text).split(['-', '+']).next()?;
    let mut parts = numbers.split('.').map(|part| part.parse().ok());
    Some([parts.next()??, parts.next()??, parts.next().unwrap_or(Some(0))?])
}
