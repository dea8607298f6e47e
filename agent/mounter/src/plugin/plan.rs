//! Turns a volume's spec into a job, and checks that no file lies where it will mount.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use mountwarden_core::{Content, PluginMount, PluginSource, PluginSpec, PodUid, SecretMap};
use mountwarden_disk::{Disk, KubeletPath, layout::PLUGINS};
use mountwarden_host::{Namespace, ProcSnapshot, content};

use super::{
    devices::Lun,
    flex::Driver,
    job::{PluginJob, Storage},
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
        let (PluginMount { pod, spec, path, had, places }, layout) = (mount, disk.layout());
        let Some(source) = &spec.source else { return refuse("the agent can't mount this plugin") };
        let path = layout.resolve(path);
        let global = global_mount(&layout.in_table(PLUGINS).join("kubernetes.io"), spec, source);
        let is_global = matches!(layout.volume_of(&path), Some(KubeletPath::Global(_)));
        if is_global && global.as_ref() != Some(&path) {
            return refuse("no running pod's spec leads to this global mount");
        }
        let target = (!is_global).then_some(path);
        global.iter().chain(&target).try_for_each(|path| disk.clear_for_mount(path))?;

        let options = Vec::from_iter(spec.mount_options.iter().map(|it| it.expose().to_owned()));
        let plain = secrets.values().map(|secret| secret.expose().to_owned());
        let hidden = plain.flat_map(|secret| [STANDARD.encode(&secret), secret]);

        Ok(Self {
            storage: storage(mount, source, secrets, plugin_dir)?,
            global,
            target,
            fs_type: spec.fs_type.clone(),
            options,
            read_only: spec.read_only,
            had: had.clone().or_else(|| held_by(&pod.uid, places)),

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
    // The name comes from a pod's spec, and must lead to no other program than a driver.
    let (dir, name) = (driver.replace('/', "~"), driver.rsplit('/').next().unwrap_or_default());
    if name.is_empty() || [dir.as_str(), name].iter().any(|it| it.starts_with('.')) {
        return refuse(format!("{driver:?} is no name of a FlexVolume driver"));
    }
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
        program: plugin_dir.join(dir).join(name),
        options: json(Vec::new())?,
        pod_options: json(
            of_pod.map(keyed).into_iter().chain(secrets.iter().map(secret)).collect(),
        )?,
    })
}

/// The global mount point that kubelet has made for a volume, if it has made one. Only the
/// directories above it are read.
fn global_mount(plugins: &Path, spec: &PluginSpec, source: &PluginSource) -> Option<PathBuf> {
    let entries = |dir: PathBuf| fs::read_dir(dir).into_iter().flatten().flatten();
    let (dirs, names) = match source {
        PluginSource::Nfs { .. } => return None,
        PluginSource::Local { .. } => {
            (vec![plugins.join("local-volume/mounts")], vec![spec.dir.clone()])
        }
        PluginSource::Flex { driver, .. } => {
            (vec![plugins.join(format!("flexvolume/{driver}/mounts"))], vec![spec.dir.clone()])
        }
        // Older kubelets name it after the first target or id alone.
        PluginSource::Fc { targets, lun, wwids } => {
            let (ids, end) = if targets.is_empty() {
                (wwids, String::new())
            } else {
                (targets, format!("-lun-{lun}"))
            };
            (vec![plugins.join("fc")], vec![ids.join("-") + &end, ids.first()?.clone() + &end])
        }
        PluginSource::Iscsi { portal, iqn, lun } => {
            let port = if portal.contains(':') { "" } else { ":3260" };
            let interfaces = entries(plugins.join("iscsi")).map(|entry| entry.path());
            let interfaces = interfaces.filter(|it| {
                it.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"iface-"))
            });
            (interfaces.collect(), vec![format!("{portal}{port}-{iqn}-lun-{lun}")])
        }
    };
    let is_named = |entry: &fs::DirEntry| names.iter().any(|name| entry.file_name() == **name);
    dirs.into_iter().flat_map(entries).filter(is_named).map(|entry| entry.path()).min()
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
