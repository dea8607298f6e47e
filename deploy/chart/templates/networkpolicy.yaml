{{- if and (dig "networkPolicy" "enabled" false .Values.AsMap) (ne .Values.mode "manage") }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "mountwarden.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "mountwarden.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "mountwarden.selector" . | nindent 6 }}
  {{- $egress := dig "networkPolicy" "egress" list .Values.AsMap }}
  policyTypes: [Ingress{{ if $egress }}, Egress{{ end }}]
  ingress:
    - ports:
        - port: http
      {{- with dig "networkPolicy" "from" list .Values.AsMap }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
  {{- with $egress }}
  egress:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
