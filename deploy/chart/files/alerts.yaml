# The first alert is for a pod's owner, and is routed by its namespace. The others are for the platform's
# team, and sum over the nodes, so that one cause is one alert. No rule selects a notice.
groups:
  - name: mountwarden
    rules:
      - alert: MountwardenPodVolumeFault
        expr: max by (namespace, pod, persistentvolumeclaim, kind, severity) (mountwarden_finding_info{severity="critical", pod!=""}) > 0
        for: 1m
        annotations:
          summary: "A volume has {{ $labels.kind }}: see `kubectl -n {{ $labels.namespace }} describe pod {{ $labels.pod }}`"
          runbook_url: "docs/findings.md#{{ $labels.kind }}"
      - alert: MountwardenDataAtRisk
        expr: sum by (kind) (mountwarden_findings{severity="critical", kind!~"dead-mount|hung-mount"}) > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value }} volumes have {{ $labels.kind }}: see `kubectl mountwarden status`"
          runbook_url: "docs/findings.md#{{ $labels.kind }}"
      - alert: MountwardenServerUnreachable
        expr: sum by (server) (mountwarden_unreachable_mounts) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value }} mounts of {{ $labels.server }} are dead or hung"
          runbook_url: "docs/findings.md#dead-mount"
      - alert: MountwardenFinding
        expr: sum by (kind) (mountwarden_findings{severity="warning"}) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} findings of {{ $labels.kind }}: see `kubectl mountwarden status`"
          runbook_url: "docs/findings.md#{{ $labels.kind }}"
      - alert: MountwardenBreakerTripped
        expr: sum(mountwarden_repair_breaker_tripped) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} nodes hold back a burst of unmounts or evictions"
          runbook_url: "docs/findings.md#the-breaker-has-tripped"
      - alert: MountwardenImpaired
        expr: count(mountwarden_ready == 0 or ignoring (type) mountwarden_problems{type="input"} > 0) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} agents can't read their pods or their root"
          runbook_url: "docs/findings.md#the-agent-is-impaired"
      # It needs kube-state-metrics, and a label `node` on the agents' series.
      - alert: MountwardenAgentMissing
        expr: count(kube_node_info{os_image!~"Windows.*"} unless on (node) mountwarden_info) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} nodes have no agent that answers: see `kubectl mountwarden status`"
          runbook_url: "docs/findings.md#a-node-has-no-agent"
      - alert: MountwardenWithoutEbpf
        expr: count(mountwarden_info{mount_events="mountinfo"}) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} agents follow mountinfo, and can't name who unmounts a volume"
          runbook_url: "docs/findings.md#the-agent-has-no-ebpf"
      - alert: MountwardenStartGateNotAsked
        expr: count(mountwarden_start_gate_connected == 0) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "On {{ $value }} nodes, containers start without the start gate"
          runbook_url: "docs/findings.md#the-start-gate-is-not-asked"
      - alert: MountwardenStartGateSuspect
        expr: count(mountwarden_start_gate_suspect == 1) > 0
        labels:
          severity: critical
        annotations:
          summary: "On {{ $value }} nodes, the start gate finds fault with many unrelated volumes"
          runbook_url: "docs/findings.md#the-start-gate-suspects-itself"
