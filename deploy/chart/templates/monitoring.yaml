{{- define "mountwarden.monitoringMetadata" -}}
name: {{ include "mountwarden.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "mountwarden.labels" . | nindent 2 }}
  {{- with .Values.monitoring.labels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "mountwarden.monitoringMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "mountwarden.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      # A finding's namespace and pod are those that it concerns, and not the agent's.
      honorLabels: true
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
{{- end }}

{{- if .Values.monitoring.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "mountwarden.monitoringMetadata" . | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "docs/findings.md" .Values.monitoring.runbook | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "mountwarden.monitoringMetadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  mountwarden.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
