//! What a CSI call takes from a Secret or a VolumeAttachment, wherever those were read.

use k8s_openapi::api::{core::v1 as k8s, storage::v1::VolumeAttachment};
use mountwarden_core::{ObjectRef, PublishContext, Secret, SecretMap, mask};

use crate::{Error, text::one_line};

pub(crate) fn secret_data(
    name: &ObjectRef,
    secret: Option<k8s::Secret>,
) -> Result<SecretMap, Error> {
    let secret = secret.ok_or_else(|| Error::NoSecret(name.clone()))?;
    // A manifest may have both, and then `stringData` wins.
    let plain = secret.string_data.into_iter().flatten().map(Ok);
    let decoded =
        secret.data.into_iter().flatten().map(|(key, bytes)| match String::from_utf8(bytes.0) {
            Ok(text) => Ok((key, text)),
            Err(_) => Err(Error::BinarySecret { secret: name.clone(), key }),
        });
    decoded.chain(plain).collect::<Result<_, _>>().map(Secret::map)
}

pub(crate) fn publish_context(
    name: String,
    attachment: Option<VolumeAttachment>,
) -> Result<PublishContext, Error> {
    let Some(VolumeAttachment { metadata, status, .. }) = attachment else {
        return Err(Error::NotAttached { name, state: "does not exist".to_owned() });
    };
    let status = status.unwrap_or_default();
    let state = match (metadata.deletion_timestamp, status.attached) {
        (None, true) => return Ok(Secret::map(status.attachment_metadata.unwrap_or_default())),
        (None, false) => "is not attached yet",
        (Some(_), _) => "is being deleted",
    };
    let state = match status.attach_error.and_then(|error| error.message) {
        Some(error) => {
            format!("{state}, with attachError: {}", one_line(&mask::text(&error), 1024))
        }
        None => state.to_owned(),
    };
    Err(Error::NotAttached { name, state })
}
