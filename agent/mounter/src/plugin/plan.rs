//! Turns a volume's spec into a job, and checks that no file lies where it will mount.

use std::{collections::BTreeMap, path::Path};

use base64::{Engine, engine::general_purpose::STANDARD};
use mountwarden_core::{Content, PluginMount, PluginSource, PodUid, SecretMap};
use mountwarden_disk::{Disk, Error, KubeletPath};
use mountwarden_host::{Namespace, ProcSnapshot, content};

use super::{
    devices::Lun,
    flex::{self, Driver},
    job::{PluginJob, Storage},
    paths::{GlobalNames, mount_point},
};
use crate::{
    container::is_bare,
    error::{Doing, Result, refuse},
};

impl PluginJob {
    pub(crate) fn plan(
        disk: &Disk,
        mount: &PluginMount,
        secrets: &SecretMap,
        plugin_dir: &Path,
        is_in_pod: bool,
    ) -> Result<Self> {
        let (PluginMount { pod, spec, path, had, places, has_namesake, has_sharer }, layout) =
            (mount, disk.layout());
        let Some(source) = &spec.source else { return refuse("the agent can't mount this plugin") };
        let storage = storage(mount, source, secrets, plugin_dir)?;
        let globals = GlobalNames::of(layout, spec);
        let mut global = globals.as_ref().and_then(GlobalNames::existing);
        let (target, is_first) = match path.as_ref().map(|path| layout.resolve(path)) {
            Some(path) if !matches!(layout.volume_of(&path), Some(KubeletPath::Global(_))) => {
                (Some(path), false)
            }
            Some(path) if global.as_ref() == Some(&path) => (None, false),
            Some(_) => return refuse("no running pod's spec leads to this global mount"),
            None => {
                if let (None, Some(globals)) = (&global, globals) {
                    global = globals.new_one(source)?;
                }
                let target = mount_point(layout, mount)?;
                let is_first = disk.make_mount_point(&target)?;
                global.iter().try_for_each(|path| disk.make_mount_point(path).map(drop))?;
                if let Err(Error::Remains { .. }) = disk.clear_for_mount(&target) {
                    disk.rescue_whole(&target)?;
                }
                (Some(target), is_first)
            }
        };
        global.iter().chain(&target).try_for_each(|path| disk.clear_for_mount(path))?;

        let is_named_by_pod =
            matches!(source, PluginSource::Local { .. } | PluginSource::Flex { .. });
        let had = had.clone().or_else(|| held_by(&pod.uid, places));
        let options = Vec::from_iter(spec.mount_options.iter().map(|it| it.expose().to_owned()));
        let plain = secrets.values().map(|secret| secret.expose().to_owned());
        let hidden = plain.flat_map(|secret| [STANDARD.encode(&secret), secret]);

        Ok(Self {
            storage,
            global,
            target,
            fs_type: spec.fs_type.clone(),
            options,
            read_only: spec.read_only,
            is_first: is_first && had.is_none(),
            had,
            distrusts_global: *has_namesake || is_first && !has_sharer && is_named_by_pod,
            secrets: hidden.filter(|secret| !secret.is_empty()).collect(),
            is_in_pod,
        })
    }
}

fn storage(
    mount: &PluginMount,
    source: &PluginSource,
    secrets: &SecretMap,
    plugin_dir: &Path,
) -> Result<Storage> {
    Ok(match source.clone() {
        PluginSource::Nfs { server } => {
            let is_ipv6 = server.parse::<std::net::Ipv6Addr>().is_ok();
            let server = if is_ipv6 { format!("[{server}]") } else { server };
            Storage::Nfs(format!("{server}:{}", mount.spec.export.as_deref().unwrap_or("/")))
        }
        PluginSource::Local { path } => Storage::Local(path.into()),
        PluginSource::Iscsi { iqn, lun, .. } => Storage::Lun(Lun::Iscsi { iqn, lun }),
        PluginSource::Fc { targets, wwids, .. } if targets.is_empty() => {
            Storage::Lun(Lun::Wwid(wwids))
        }
        PluginSource::Fc { targets, lun, .. } => Storage::Lun(Lun::Fc { targets, lun }),
        PluginSource::Flex { driver, options, .. } => {
            Storage::Flex(flex_driver(mount, &driver, &options, secrets, plugin_dir)?)
        }
    })
}

fn flex_driver(
    PluginMount { pod, spec, .. }: &PluginMount,
    driver: &str,
    own: &SecretMap,
    secrets: &SecretMap,
    plugin_dir: &Path,
) -> Result<Driver> {
    let keyed = |(key, value): (&str, &str)| (format!("kubernetes.io/{key}"), value.to_owned());
    let mode = if spec.read_only { "ro" } else { "rw" };
    let common = [("fsType", &*spec.fs_type), ("readwrite", mode), ("pvOrVolumeName", &spec.dir)];
    let of_pod = [
        ("pod.name", &*pod.name.name),
        ("pod.namespace", &pod.name.namespace),
        ("pod.uid", pod.uid.as_str()),
        ("serviceAccount.name", &pod.service_account),
    ];
    let secret = |(key, value): (&String, &mountwarden_core::Secret)| {
        keyed((&format!("secret/{key}"), &STANDARD.encode(value.expose())))
    };
    // As with kubelet, the volume's own options come last, and so prevail.
    let json = |more: Vec<(String, String)>| {
        let own = own.iter().map(|(key, value)| (key.clone(), value.expose().to_owned()));
        let all = BTreeMap::from_iter(common.map(keyed).into_iter().chain(more).chain(own));
        serde_json::to_string(&all).doing("write the driver's options")
    };
    Ok(Driver {
        program: flex::program_of(driver, plugin_dir)?,
        options: json(Vec::new())?,
        pod_options: json(
            of_pod.map(keyed).into_iter().chain(secrets.iter().map(secret)).collect(),
        )?,
    })
}

/// What the pod's containers still have of the volume. A bare directory is none of it.
fn held_by(uid: &PodUid, places: &[String]) -> Option<Content> {
    let (snapshot, own) = (ProcSnapshot::take(), Namespace::id_of(std::process::id()).ok());
    let is_its = |namespace: &&Namespace| {
        Some(namespace.id()) != own
            && namespace.processes().iter().any(|it| it.owner.pod.as_ref() == Some(uid))
    };
    let mounts = snapshot.namespaces().filter(is_its).flat_map(|namespace| {
        places.iter().filter_map(|place| namespace.mounts_at(place.as_ref()).pop())
    });
    mounts.into_iter().find(|mount| !is_bare(mount, uid)).map(content)
}
