//! The findings of every node.

use std::{process::ExitCode, sync::Mutex, thread};

use anyhow::Result;
use mountwarden_output::{FAILED, Output, status};
use mountwarden_proto::control::{Finding, Status};
use mountwarden_trace::Escaped;
use serde::Serialize;

use crate::cluster::{Cluster, json_from};

/// How many agents are asked at once.
const ASKERS: usize = 16;

#[derive(Serialize)]
struct Report<'a> {
    node: &'a str,
    findings: Vec<Finding>,
    /// Why its agent gave no answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

/// Exits 2 if some agent gave no answer, after listing what the others said.
pub(crate) fn list(cluster: &Cluster, output: Output) -> Result<ExitCode> {
    let (unasked, reports) = (Mutex::new(cluster.agents()?.iter()), Mutex::new(Vec::new()));
    let next = || unasked.lock().ok()?.next();
    let ask = || {
        while let Some((node, pod)) = next() {
            let status = json_from(&mut cluster.exec(pod, ["status", "-o", "json"]));
            let report = match status.and_then(|json| Ok(serde_json::from_value::<Status>(json)?)) {
                Ok(status) => Report { node, findings: status.findings, error: None },
                Err(error) => {
                    Report { node, findings: Vec::new(), error: Some(format!("{error:#}")) }
                }
            };
            if let Ok(mut reports) = reports.lock() {
                reports.push(report);
            }
        }
    };
    thread::scope(|scope| (0..ASKERS).for_each(|_| _ = scope.spawn(ask)));
    let mut reports = reports.into_inner().unwrap_or_default();
    reports.sort_by_key(|report| report.node);
    output.print(&serde_json::json!({"nodes": reports}), |_| text(&reports))?;
    let whole = reports.iter().all(|report| report.error.is_none());
    Ok(if whole { ExitCode::SUCCESS } else { ExitCode::from(FAILED) })
}

fn text(reports: &[Report<'_>]) -> String {
    let placed = |report: &Report<'_>| {
        let place = |it: &Finding| Finding {
            message: format!("node {}: {}", report.node, it.message),
            ..it.clone()
        };
        Vec::from_iter(report.findings.iter().map(place))
    };
    let mut findings = Vec::from_iter(reports.iter().flat_map(placed));
    findings
        .sort_by_key(|it| (it.severity != "critical", it.severity == "notice", it.kind.clone()));
    let silent = reports
        .iter()
        .filter_map(|it| Some(format!("node {} gave no answer: {}", it.node, it.error.as_ref()?)));
    let silent: Vec<_> = silent.map(|line| format!("{}\n", Escaped(line))).collect();
    let answered = reports.len() - silent.len();
    format!(
        "{answered} of {} nodes answered.\n{}\n{}",
        reports.len(),
        silent.concat(),
        status::findings(&findings)
    )
}
