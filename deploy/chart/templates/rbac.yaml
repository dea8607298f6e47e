{{- $name := include "mountwarden.name" . }}
{{- $manages := eq .Values.mode "manage" }}
{{- $repairs := eq .Values.mode "repair" }}

{{- /* A role and its binding: in one namespace, or with "*" in all. */}}
{{- define "mountwarden.grant" }}
{{- $kind := ternary "ClusterRole" "Role" (eq .namespace "*") }}
{{- range $object := list $kind (printf "%sBinding" $kind) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $object }}
metadata:
  name: {{ $.name }}
  {{- if eq $kind "Role" }}
  namespace: {{ $.namespace | quote }}
  {{- end }}
  labels:
    {{- include "mountwarden.labels" $.top | nindent 4 }}
{{- if eq $object $kind }}
rules:
  {{- range $.rules }}
  - apiGroups: [{{ index . 0 | quote }}]
    resources: [{{ index . 1 }}]
    verbs: [{{ index . 2 }}]
  {{- end }}
{{- else }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $.name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "mountwarden.serviceAccount" $.top | quote }}
    namespace: {{ $.top.Release.Namespace | quote }}
{{- end }}
{{- end }}
{{- end }}

{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "mountwarden.serviceAccount" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "mountwarden.labels" . | nindent 4 }}
{{- end }}

{{- if .Values.rbac.create }}
{{- $rules := list
  (list "" "pods" "list, watch")
  (list "" "nodes, persistentvolumeclaims, persistentvolumes" "get")
  (list "" "events" "list")
  (list "storage.k8s.io" "csidrivers" "get, list, watch")
  (list "storage.k8s.io" "csinodes, volumeattachments" "get")
}}
{{- if or $repairs $manages (dig "events" true .Values.AsMap) }}
{{- $rules = append $rules (list "" "events" "create, patch") }}
{{- end }}
{{- if and $repairs (has "evict" .Values.repair.allow) }}
{{- $rules = append $rules (list "" "pods/eviction" "create") }}
{{- end }}
{{- if or $manages .Values.nodeCondition }}
{{- $rules = append $rules (list "" "nodes/status" "patch") }}
{{- end }}
{{- if $manages }}
{{- $rules = append $rules (list "" "nodes, persistentvolumeclaims/status" "patch") }}
{{- $rules = append $rules (list "storage.k8s.io" "csinodes" "create, update") }}
{{- end }}
{{- include "mountwarden.grant" (dict "top" . "name" $name "namespace" "*" "rules" $rules) }}

{{- if $manages }}
{{- $rules := list (list "coordination.k8s.io" "leases" "get") }}
{{- include "mountwarden.grant" (dict "top" . "name" $name "namespace" "kube-node-lease" "rules" $rules) }}
{{- end }}
{{- range .Values.rbac.secretNamespaces }}
{{- $rules := list (list "" "secrets" "get") }}
{{- include "mountwarden.grant" (dict "top" $ "name" (print $name "-secrets") "namespace" . "rules" $rules) }}
{{- end }}
{{- range .Values.rbac.tokenNamespaces }}
{{- $rules := list (list "" "serviceaccounts/token" "create") }}
{{- include "mountwarden.grant" (dict "top" $ "name" (print $name "-tokens") "namespace" . "rules" $rules) }}
{{- end }}
{{- end }}
