# Each alert sums over the nodes, so that one cause is one alert. No rule selects a notice.
groups:
  - name: mountwarden
    rules:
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
