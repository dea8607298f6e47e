//! Formats an explanation as text.

use mountwarden_proto::control::{
    Actor, ExplainedPlace, ExplainedVolume, Explanation, MountHolder,
};

use crate::{Screen, status};

/// Names a process, as in `umount (pid 7, container tools of pod ops/debug)`.
pub fn who(actor: &Actor) -> String {
    let pod = actor.pod.clone().map(|pod| mountwarden_trace::Pod {
        uid: pod.uid,
        namespace: pod.namespace,
        name: pod.name,
    });
    let process = mountwarden_trace::Process {
        pid: Some(actor.pid).filter(|&pid| pid != 0),
        comm: actor.comm.clone(),
        container: actor.container.clone(),
        container_name: actor.container_name.clone(),
        pod,
        ..Default::default()
    };
    process.to_string()
}

/// Formats it, with what is wrong and what to do first.
pub fn text(screen: Screen, explanation: &Explanation) -> String {
    let Explanation {
        node, subject, summary, volumes, holders, findings, history, caveats, ..
    } = explanation;
    let head = [("Subject", format!("{subject}, on node {node}")), ("Summary", summary.clone())];
    let caveats = caveats.iter().map(|caveat| ("Caveat", caveat.clone()));
    let mut sections = vec![screen.labelled(head.into_iter().chain(caveats))];
    if !findings.is_empty() {
        sections.push(status::findings(screen, findings));
    }
    sections.extend(volumes.iter().map(|it| volume(screen, it)));
    if !holders.is_empty() {
        let row =
            |it: &MountHolder| [it.process.as_ref().map(who).unwrap_or_default(), it.hold.clone()];
        sections.push(screen.table(["HOLDER", "HOW"], holders.iter().map(row)));
    }
    if !history.is_empty() {
        let time = |whole: &String| match whole.get(11..19).filter(|_| screen.is_narrow()) {
            Some(of_day) => of_day.into(),
            None => whole.clone(),
        };
        let rows = history.iter().map(|it| [time(&it.time), it.kind.clone(), it.text.clone()]);
        sections.push(screen.table(["TIME", "KIND", "WHAT"], rows));
    }
    sections.join("\n")
}

fn volume(whole: Screen, volume: &ExplainedVolume) -> String {
    let screen = whole.indented(2);
    let names = [
        ("claim", &volume.claim),
        ("driver", &volume.driver),
        ("handle", &volume.handle),
        ("plugin", &volume.plugin),
    ];
    let names: String = names
        .iter()
        .filter_map(|(label, name)| Some(format!(", {label} {}", name.as_ref()?)))
        .collect();
    let location = |location: &ExplainedPlace| {
        let pod = location
            .pod
            .as_ref()
            .map(|pod| format!(" of {}", pod.name.as_ref().unwrap_or(&pod.uid)));
        let role = format!("{}{}", location.role, pod.unwrap_or_default());
        let waits = location.obstacle.clone().unwrap_or_default();
        [role, location.desired.clone(), location.recorded.clone(), location.mounted.clone(), waits]
    };
    let places = screen.table(
        ["PLACE", "DESIRED", "RECORDED", "MOUNTED", "WAITS FOR"],
        volume.places.iter().map(location),
    );
    let links = volume.chain.iter().map(|link| {
        let state =
            if link.broken { format!("BROKEN: {}", link.state) } else { link.state.clone() };
        [link.role.clone(), state, link.name.clone()]
    });
    let chain = if volume.chain.is_empty() {
        String::new()
    } else {
        screen.table(["CHAIN", "STATE", "NAME"], links)
    };
    let indented: String = (places + &chain).lines().map(|line| format!("  {line}\n")).collect();
    whole.hanging("Volume ", 7, &format!("{}{names}", volume.name)) + &indented
}
