{{- /* GKE admits a pod of a system priority class outside kube-system only under a quota for it. */}}
{{- $class := .Values.priorityClassName | default "" }}
{{- if and (dig "priorityQuota" true .Values.AsMap) (ne .Values.mode "manage") (hasPrefix "system-" $class) (ne .Release.Namespace "kube-system") }}
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ include "mountwarden.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "mountwarden.labels" . | nindent 4 }}
spec:
  hard:
    pods: 1M
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [{{ quote $class }}]
{{- end }}
