# For `promtool test rules`.
rule_files: [../chart/files/alerts.yaml]
tests:
  - name: one server's outage on many nodes pages once
    interval: 1m
    input_series:
      - {series: 'mountwarden_unreachable_mounts{node="a", server="filer"}', values: 3+0x30}
      - {series: 'mountwarden_unreachable_mounts{node="b", server="filer"}', values: 2+0x30}
      - {series: 'mountwarden_findings{node="a", kind="hung-mount", severity="critical"}', values: 3+0x30}
      - {series: 'mountwarden_findings{node="b", kind="dead-mount", severity="critical"}', values: 2+0x30}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 20m
        exp_samples:
          - labels: 'ALERTS{alertname="MountwardenServerUnreachable", alertstate="firing", server="filer", severity="critical"}'
            value: 1
  - name: a notice never alerts
    interval: 1m
    input_series:
      - {series: 'mountwarden_findings{node="a", kind="stale-subpath", severity="notice"}', values: 9+0x90}
      - {series: 'mountwarden_ready{node="a"}', values: 1+0x90}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 80m, exp_samples: []}
  - name: a lost mount pages, and links to its own entry
    interval: 1m
    input_series:
      - {series: 'mountwarden_findings{node="a", kind="missing-mount", severity="critical"}', values: 1+0x5}
    alert_rule_test:
      - alertname: MountwardenDataAtRisk
        eval_time: 2m
        exp_alerts:
          - exp_labels: {kind: missing-mount, severity: critical}
            exp_annotations:
              summary: "1 volumes have missing-mount: see `kubectl mountwarden status`"
              runbook_url: docs/findings.md#missing-mount
  - name: a pod's owner is paged with its names
    interval: 1m
    input_series:
      - {series: 'mountwarden_finding_info{node="a", kind="dead-mount", severity="critical", namespace="shop", pod="db", persistentvolumeclaim="data"}', values: 1+0x5}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 2m
        exp_samples:
          - labels: 'ALERTS{alertname="MountwardenPodVolumeFault", alertstate="firing", kind="dead-mount", severity="critical", namespace="shop", pod="db", persistentvolumeclaim="data"}'
            value: 1
  - name: a node with no agent, no eBPF or no start gate is not left in silence
    interval: 1m
    input_series:
      - {series: 'kube_node_info{node="a", os_image="Debian"}', values: 1+0x40}
      - {series: 'kube_node_info{node="b", os_image="Debian"}', values: 1+0x40}
      - {series: 'mountwarden_info{node="a", mount_events="mountinfo"}', values: 1+0x40}
      - {series: 'mountwarden_start_gate_connected{node="a"}', values: 0+0x40}
      - {series: 'mountwarden_start_gate_suspect{node="a"}', values: 0+0x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="MountwardenAgentMissing"}', value: 1}
          - {labels: '{alertname="MountwardenWithoutEbpf"}', value: 1}
          - {labels: '{alertname="MountwardenStartGateNotAsked"}', value: 1}
