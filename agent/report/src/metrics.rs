//! Prometheus metrics, computed afresh at each scrape, so that no series outlives its subject.

use std::{cmp::Reverse, collections::BTreeSet};

use mountwarden_core::{Finding, FindingKind, Remedy, Severity};
use mountwarden_csi::{Amounts, Usage};
use mountwarden_node::StartResult;
use prometheus::{CounterVec, IntCounterVec, IntGaugeVec, Opts, Registry, Result, TextEncoder};

use crate::{snapshot::Snapshot, status};

/// How many servers get a label of their own.
const SERVERS: usize = 16;
/// How many findings get a series with their pod and claim. The gravest come first.
const NAMED_FINDINGS: usize = 100;

struct Metrics(Registry);

impl Snapshot {
    /// The metrics, in Prometheus's text format.
    pub fn metrics(&self) -> Result<String> {
        let metrics = Metrics(Registry::new_custom(Some("mountwarden".into()), None)?);
        metrics.node(self)?;
        metrics.findings(self)?;
        metrics.work(self)?;
        metrics.start_gate(self)?;
        metrics.mount_table(self)?;
        metrics.usage(self)?;
        TextEncoder::new().encode_to_string(&metrics.0.gather())
    }
}

impl Metrics {
    fn gauge(&self, name: &str, help: &str, labels: &[&str]) -> Result<IntGaugeVec> {
        let gauge = IntGaugeVec::new(Opts::new(name, help), labels)?;
        self.0.register(Box::new(gauge.clone())).map(|()| gauge)
    }

    fn set(&self, name: &str, help: &str, value: i64) -> Result<()> {
        self.gauge(name, help, &[]).map(|gauge| gauge.with_label_values::<&str>(&[]).set(value))
    }

    fn counter(&self, name: &str, help: &str, labels: &[&str]) -> Result<IntCounterVec> {
        let counter = IntCounterVec::new(Opts::new(name, help), labels)?;
        self.0.register(Box::new(counter.clone())).map(|()| counter)
    }

    fn node(&self, snapshot: &Snapshot) -> Result<()> {
        let help = "Lines of the log that were dropped because nobody read standard error.";
        let dropped = self.counter("log_lines_dropped_total", help, &[])?;
        dropped.with_label_values::<&str>(&[]).inc_by(crate::stderr::dropped_lines());
        let ready = snapshot.is_ready();
        self.set("ready", "Whether the first pod list is complete.", ready.into())?;
        let pods = self.gauge("pods", "Pods, by whether their volumes are ready.", &["ready"])?;
        for pod in snapshot.state.reconciler.pods() {
            pods.with_label_values(&[pod.ready.to_string()]).inc();
        }
        let labels = ["version", "mode", "mount_events"];
        let events = snapshot.state.mounts.source.name();
        let info = [env!("CARGO_PKG_VERSION"), status::mode(snapshot.state.mode), events];
        self.gauge("info", "How the agent runs.", &labels)?.with_label_values(&info).set(1);
        let troubles = self.gauge("problems", "What is wrong with the agent itself.", &["type"])?;
        troubles.with_label_values(&["input"]).set(signed(snapshot.problems().len() as u64));
        troubles
            .with_label_values(&["blind_spot"])
            .set(signed(snapshot.blind_spots().len() as u64));
        Ok(())
    }

    fn findings(&self, snapshot: &Snapshot) -> Result<()> {
        let current = self.gauge("findings", "Current findings.", &["kind", "severity"])?;
        let raised = self.counter("findings_total", "Findings that were raised.", &["kind"])?;
        let of = |kind: FindingKind, severity: Severity| {
            current.with_label_values(&[kind.name(), severity.name()])
        };
        for &kind in FindingKind::ALL {
            let count = snapshot.counters.raised.get(&kind).copied();
            raised.with_label_values(&[kind.name()]).inc_by(count.unwrap_or(0));
            of(kind, kind.severity()).set(0);
        }
        let help = "Dead and hung mounts, by what serves them.";
        let (unreachable, mut servers) =
            (self.gauge("unreachable_mounts", help, &["server"])?, BTreeSet::new());
        let labels = ["kind", "severity", "namespace", "pod", "persistentvolumeclaim"];
        let named =
            self.gauge("finding_info", "Current findings, by whom they concern.", &labels)?;
        let mut findings = snapshot.state.reconciler.findings(snapshot.now());
        findings.sort_by_key(|finding| {
            (Reverse(finding.severity), finding.pod.is_none(), finding.since)
        });
        let unnamed = findings.len().saturating_sub(NAMED_FINDINGS);
        self.set(
            "findings_unnamed",
            "Findings that are left out of finding_info.",
            signed(unnamed as u64),
        )?;
        for Finding { kind, severity, pod, claim, .. } in findings.iter().take(NAMED_FINDINGS) {
            let (pod, claim) = (pod.as_ref().map(|pod| &pod.name), claim.as_ref());
            let namespace = pod.or(claim).map_or("", |it| &it.namespace);
            let [pod, claim] = [pod, claim].map(|object| object.map_or("", |it| it.name.as_str()));
            named.with_label_values(&[kind.name(), severity.name(), namespace, pod, claim]).inc();
        }
        for finding in findings {
            of(finding.kind, finding.severity).inc();
            if let Some(server) = finding.observation.and_then(|seen| seen.server) {
                // Whoever mounts a FUSE filesystem chooses its type.
                let server = mountwarden_trace::Escaped(server).to_string();
                let named = servers.contains(&server)
                    || servers.len() < SERVERS && servers.insert(server.clone());
                unreachable.with_label_values(&[if named { &server } else { "other" }]).inc();
            }
        }
        Ok(())
    }

    fn work(&self, snapshot: &Snapshot) -> Result<()> {
        let counters = &snapshot.counters;
        let repairs =
            self.counter("repairs_total", "Repairs that ended.", &["repair", "result"])?;
        for &remedy in Remedy::ALL {
            for (done, result) in [(true, "done"), (false, "failed")] {
                let count = counters.repairs.get(&(remedy, done)).copied().unwrap_or(0);
                repairs.with_label_values(&[remedy.name(), result]).inc_by(count);
            }
        }
        let tripped = snapshot.state.reconciler.is_breaker_tripped();
        self.set(
            "repair_breaker_tripped",
            "Whether unmounts and evictions are held.",
            tripped.into(),
        )?;
        let labels = ["driver", "method", "code"];
        let calls = self.counter("csi_calls_total", "The agent's own CSI calls.", &labels)?;
        let spent = CounterVec::new(
            Opts::new("csi_call_seconds_total", "The time that they took."),
            &labels[..2],
        )?;
        for ((driver, method), ended) in &counters.calls {
            spent.with_label_values(&[driver.as_str(), method]).inc_by(ended.seconds);
            for (code, count) in &ended.codes {
                calls.with_label_values(&[driver.as_str(), method, code]).inc_by(*count);
            }
        }
        self.0.register(Box::new(spent))
    }

    /// An agent without a gate has none of these.
    fn start_gate(&self, snapshot: &Snapshot) -> Result<()> {
        let Some(gate) = snapshot.gate_status() else { return Ok(()) };
        let help = "Whether the container runtime asks the start gate.";
        self.set("start_gate_connected", help, gate.runtime.is_ok().into())?;
        let help = "Whether faults have spread so far that the agent suspects itself.";
        self.set("start_gate_suspect", help, gate.suspicion.is_some().into())?;
        let help = "Requests to create a container, by the start gate's answer.";
        let decisions = self.counter("start_gate_decisions_total", help, &["result"])?;
        for (result, count) in StartResult::ALL.into_iter().zip(gate.counts) {
            decisions.with_label_values(&[result.name()]).inc_by(count);
        }
        Ok(())
    }

    fn mount_table(&self, snapshot: &Snapshot) -> Result<()> {
        let counts = snapshot.state.mounts.counters;
        self.set(
            "mounts",
            "Mounts in the watched namespace.",
            signed(snapshot.state.mounts.count as u64),
        )?;
        for (name, help, count) in [
            ("mountinfo_reads_total", "Reads of mountinfo, with boot's.", counts.mountinfo_reads),
            ("mount_events_total", "Records taken from the ring buffer.", counts.events),
            ("mount_events_dropped_total", "Records that did not fit.", counts.dropped_events),
        ] {
            self.counter(name, help, &[])?.with_label_values::<&str>(&[]).inc_by(count);
        }
        let resyncs = self.counter("resyncs_total", "Fetches of the whole table.", &["reason"])?;
        for (reason, count) in counts.resyncs.by_reason() {
            resyncs.with_label_values(&[reason]).inc_by(count);
        }
        Ok(())
    }

    /// Named and labelled as kubelet's `kubelet_volume_stats_*` are, so that queries carry over.
    fn usage(&self, snapshot: &Snapshot) -> Result<()> {
        type Figure = fn(&Usage) -> Option<u64>;
        let figures: [(&str, &str, Figure); 6] = [
            ("capacity_bytes", "A volume's size.", |u| u.bytes.map(|a: Amounts| a.total)),
            ("used_bytes", "A volume's bytes in use.", |u| u.bytes.map(|a| a.used)),
            ("available_bytes", "A volume's free bytes.", |u| u.bytes.map(|a| a.available)),
            ("inodes", "A volume's inodes.", |u| u.inodes.map(|a| a.total)),
            ("inodes_used", "A volume's inodes in use.", |u| u.inodes.map(|a| a.used)),
            ("inodes_free", "A volume's free inodes.", |u| u.inodes.map(|a| a.available)),
        ];
        let claims = snapshot.state.reconciler.claims();
        for (name, help, figure) in figures {
            let labels = ["namespace", "persistentvolumeclaim"];
            let gauge = self.gauge(&format!("volume_stats_{name}"), help, &labels)?;
            for (claim, volume) in &claims {
                if let Some(value) = snapshot.usage.get(*volume).and_then(figure) {
                    gauge.with_label_values(&[&claim.namespace, &claim.name]).set(signed(value));
                }
            }
        }
        Ok(())
    }
}

fn signed(value: u64) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}
