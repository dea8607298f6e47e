//! Prometheus metrics, computed afresh at each scrape, so that no series outlives its subject.

use mountwarden_csi::{Amounts, Usage};
use prometheus::{IntCounterVec, IntGaugeVec, Opts, Registry, Result, TextEncoder};

use super::findings;
use crate::agent::Agent;

struct Metrics(Registry);

pub(super) fn render(agent: &Agent) -> Result<String> {
    let metrics = Metrics(Registry::new_custom(Some("mountwarden".into()), None)?);
    metrics.node(agent)?;
    metrics.mount_table(agent)?;
    metrics.usage(agent)?;
    TextEncoder::new().encode_to_string(&metrics.0.gather())
}

impl Metrics {
    fn gauge(&self, name: &str, help: &str, labels: &[&str]) -> Result<IntGaugeVec> {
        let gauge = IntGaugeVec::new(Opts::new(name, help), labels)?;
        self.0.register(Box::new(gauge.clone())).map(|()| gauge)
    }

    fn counter(&self, name: &str, help: &str, labels: &[&str]) -> Result<IntCounterVec> {
        let counter = IntCounterVec::new(Opts::new(name, help), labels)?;
        self.0.register(Box::new(counter.clone())).map(|()| counter)
    }

    fn node(&self, agent: &Agent) -> Result<()> {
        let ready = self.gauge("ready", "Whether the first pod list is complete.", &[])?;
        ready.with_label_values::<&str>(&[]).set(agent.scene.reconciler.is_ready().into());
        let pods = self.gauge("pods", "Pods, by whether their volumes are ready.", &["ready"])?;
        for pod in agent.scene.reconciler.pods() {
            pods.with_label_values(&[pod.ready.to_string()]).inc();
        }
        let gauge = self.gauge("findings", "Current findings.", &["kind", "severity"])?;
        for finding in agent.scene.reconciler.findings(agent.scene.clock.now()) {
            let words = findings::words(finding.kind);
            gauge.with_label_values(&[words.kind, words.severity]).inc();
        }
        Ok(())
    }

    fn mount_table(&self, agent: &Agent) -> Result<()> {
        let watcher = agent.scene.kernel.watcher();
        let counts = watcher.counters();
        let mounts = self.gauge("mounts", "Mounts in the watched namespace.", &[])?;
        mounts.with_label_values::<&str>(&[]).set(signed(watcher.table().len() as u64));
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
    fn usage(&self, agent: &Agent) -> Result<()> {
        type Figure = fn(&Usage) -> Option<u64>;
        let figures: [(&str, &str, Figure); 6] = [
            ("capacity_bytes", "A volume's size.", |u| u.bytes.map(|a: Amounts| a.total)),
            ("used_bytes", "A volume's bytes in use.", |u| u.bytes.map(|a| a.used)),
            ("available_bytes", "A volume's free bytes.", |u| u.bytes.map(|a| a.available)),
            ("inodes", "A volume's inodes.", |u| u.inodes.map(|a| a.total)),
            ("inodes_used", "A volume's inodes in use.", |u| u.inodes.map(|a| a.used)),
            ("inodes_free", "A volume's free inodes.", |u| u.inodes.map(|a| a.available)),
        ];
        let claims = agent.scene.reconciler.claims();
        for (name, help, figure) in figures {
            let labels = ["namespace", "persistentvolumeclaim"];
            let gauge = self.gauge(&format!("volume_stats_{name}"), help, &labels)?;
            for (claim, volume) in &claims {
                if let Some(value) = agent.executor.usage(volume).and_then(figure) {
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
