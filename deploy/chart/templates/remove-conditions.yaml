{{- /*
Takes the Node condition off again: after an uninstall, and after the upgrade that turns it off. By
then the agents have lost the right to write it. The role of the release before tells of that upgrade.
*/}}
{{- $name := include "mountwarden.name" . }}
{{- $when := "" }}
{{- if or (eq .Values.mode "manage") (not .Values.rbac.create) (not (dig "removeConditions" true .Values.AsMap)) }}
{{- else if .Values.nodeCondition }}
{{- $when = "post-delete" }}
{{- else if and .Release.IsUpgrade (lookup "rbac.authorization.k8s.io/v1" "ClusterRole" "" $name | dig "rules" list | toJson | contains "nodes/status") }}
{{- $when = "post-upgrade" }}
{{- end }}
{{- if $when }}
{{- $name = printf "%s-conditions" ($name | trunc 52 | trimSuffix "-") }}
{{- $hook := dict "helm.sh/hook" $when "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  annotations: {{ toJson $hook }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  annotations: {{ toJson $hook }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  annotations: {{ toJson $hook }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "1") $hook | toJson }}
spec:
  template:
    spec:
      serviceAccountName: {{ $name }}
      restartPolicy: OnFailure
      enableServiceLinks: false
      {{- range $key := list "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      containers:
        - name: remove-conditions
          image: {{ include "mountwarden.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [mountwarden, remove-conditions]
          securityContext:
            runAsUser: 65534
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
{{- end }}
