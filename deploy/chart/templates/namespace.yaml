{{- if .Values.createNamespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ .Release.Namespace | quote }}
  labels:
    {{- include "mountwarden.labels" . | nindent 4 }}
    # Even the confined profile needs the host's PID namespace and directories.
    pod-security.kubernetes.io/enforce: privileged
{{- end }}
