//! Finds a PersistentVolume or a StorageClass for each claim that names none, by a cluster's rules.

use std::collections::BTreeSet;

use mountwarden_core::ObjectRef;

use super::{
    catalog::Catalog,
    matching::Request,
    parse::{Key, Object, stable_uid},
};
use crate::{
    claims::{Binding, Claims, Provision, UnboundClaim},
    text::quoted,
};

/// `seed` makes the names of new volumes differ from those of another node or root. `held` are the
/// claims through which pods have a volume now.
pub(super) fn claims(
    catalog: &Catalog,
    held: &BTreeSet<ObjectRef>,
    is_complete: bool,
    seed: &str,
) -> Claims {
    let objects = || catalog.objects.iter().map(|(key, object)| (key, &**object));
    let mut claims = Claims {
        is_complete,
        is_up_to_date: !catalog.is_stale,
        retained_prefixes: catalog.retained_prefixes.clone(),
        ..Claims::default()
    };
    let (mut taken, mut default_class) = (BTreeSet::new(), "");
    for binding in catalog.bindings.values() {
        if let Binding::Matched(volume) = binding {
            taken.insert(volume);
        }
    }
    for (key, object) in objects() {
        match (key, object) {
            (_, Object::Pod { request, .. }) => claims.named.extend(
                request.volumes.iter().filter_map(|it| Some(request.object_ref(it.claim()?))),
            ),
            (_, Object::Claim(claim, _)) => {
                taken.extend(&claim.volume);
                claims.volume_names.extend(claim.volume.clone());
            }
            (_, Object::Volume(volume, _)) => claims.volumes.extend(volume.id()),
            (Key::Class(name), Object::Class(class)) => {
                claims.classes.insert(name.clone(), Some(class.terms()));
                if class.is_default() && default_class.is_empty() {
                    default_class = name;
                }
            }
            (Key::Class(name), Object::BadClass(_)) => {
                _ = claims.classes.insert(name.clone(), None)
            }
            _ => {}
        }
    }
    let mut free = Vec::from_iter(objects().filter_map(|entry| match entry {
        (Key::Volume(name), Object::Volume(volume, offer))
            if volume.claim.is_none() && !taken.contains(name) =>
        {
            Some((name, &**volume, offer))
        }
        _ => None,
    }));
    free.sort_by_key(|(_, volume, _)| volume.capacity.unwrap_or(u64::MAX));
    for (key, object) in objects() {
        let (Key::Claim(name), Object::Claim(claim, wants)) = (key, object) else { continue };
        let is_used = !claims.named.insert(name.clone());
        let Some(wants) = wants.as_ref().filter(|_| !catalog.is_reserved(name)) else { continue };
        let is_bound = !matches!(catalog.bindings.get(name), None | Some(Binding::Pending(_)));
        let request = match !is_bound && held.contains(name) {
            true => Err("a pod still has the volume that the manifests gave it".into()),
            false => Request::new(name, wants, claim.mode, default_class),
        };
        let unbound = match request {
            Ok(request) => {
                let best = free
                    .iter()
                    .position(|(_, volume, offer)| !is_bound && request.fits(volume, offer));
                let provision = provision(&request, catalog, is_used, seed);
                UnboundClaim {
                    matched: best.map(|at| free.remove(at).0.clone()),
                    provision: provision
                        .map_err(|why| format!("no free PersistentVolume matches it, and {why}")),
                }
            }
            Err(why) => UnboundClaim { matched: None, provision: Err(why) },
        };
        claims.unbound.insert(name.clone(), unbound);
    }
    claims
}

fn provision(
    claim: &Request<'_>,
    catalog: &Catalog,
    is_used: bool,
    seed: &str,
) -> Result<Provision, String> {
    let class = quoted(claim.class);
    Err(match catalog.objects.get(&Key::Class(claim.class.into())).map(|it| &**it) {
        _ if claim.class.is_empty() => "it has no StorageClass".into(),
        _ if claim.wants.selector.is_some() => "a claim with a selector is not provisioned".into(),
        _ if claim.wants.has_data_source => "its dataSource can't be copied with no cluster".into(),
        Some(Object::Class(found)) => {
            let name = format!("pvc-{}", stable_uid(&format!("{seed} {}", claim.name)));
            let provision = found.provision(claim, name, is_used);
            return provision.map_err(|why| format!("StorageClass {class} {why}"));
        }
        Some(Object::BadClass(why)) => format!("StorageClass {class} can't be used: {why}"),
        _ => format!("StorageClass {class} is not in the folder"),
    })
}
