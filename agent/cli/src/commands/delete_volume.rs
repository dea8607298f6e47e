//! `mountwarden delete-volume`.

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use clap::Args;
use mountwarden_output::print;
use mountwarden_proto::control::{DeleteVolumeRequest, provisioning_client::ProvisioningClient};
use mountwarden_trace::Escaped;

use crate::{
    args::ControlArgs,
    client::{answer, channel},
};

/// The agent's own deadline for the call usually comes first.
const PATIENCE: Duration = Duration::from_secs(600);

#[derive(Args)]
pub(crate) struct DeleteVolumeArgs {
    /// The volume's name, as `status` shows it, or its handle.
    volume: String,
    #[command(flatten)]
    control: ControlArgs,
}

pub(crate) async fn delete(
    DeleteVolumeArgs { volume, control }: DeleteVolumeArgs,
) -> Result<ExitCode> {
    let mut agent = ProvisioningClient::new(channel(&control.socket).await?);
    let reply =
        answer(agent.delete_volume(DeleteVolumeRequest { volume: volume.clone() }), PATIENCE)
            .await?;
    let result = match reply.forgotten {
        true => {
            "is forgotten: the driver never said that it had created it, and may hold a part of it"
        }
        false => "is deleted",
    };
    print(&format!("{} {result}\n", Escaped(volume)))
}
