{{/* Names and labels that several objects share. */}}

{{- define "mountwarden.name" -}}
{{- $own := contains "mountwarden" .Release.Name }}
{{- ternary .Release.Name (printf "%s-mountwarden" .Release.Name) $own | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "mountwarden.serviceAccount" -}}
{{- .Values.serviceAccount.name | default (include "mountwarden.name" .) }}
{{- end }}

{{/* `kubectl mountwarden` finds the agents by the first of these. */}}
{{- define "mountwarden.selector" -}}
app.kubernetes.io/name: mountwarden
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "mountwarden.labels" -}}
{{ include "mountwarden.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "mountwarden.image" -}}
{{- with .Values.image }}
{{- if .digest }}{{ .repository }}@{{ .digest }}
{{- else }}{{ .repository }}:{{ .tag | default $.Chart.AppVersion }}
{{- end }}
{{- end }}
{{- end }}

{{/*
The start gate's mode, or nothing if it is off. YAML reads a bare `off` as false. An upgrade with
--reuse-values lacks each key that is newer than the installed chart, so those are read with `dig`.
*/}}
{{- define "mountwarden.startGate" -}}
{{- $mode := dig "startGate" "mode" "" .Values.AsMap | toString }}
{{- if has $mode (list "warn" "refuse") }}{{ $mode }}{{ end }}
{{- end }}

{{- define "mountwarden.nriSocket" -}}
{{- dig "startGate" "nriSocket" "/var/run/nri/nri.sock" .Values.AsMap }}
{{- end }}

{{/*
The flags of `run`, as a map. They travel as variables, so that a command which `kubectl exec`
starts has them too.
*/}}
{{- define "mountwarden.flags" -}}
{{- with .Values }}
{{- $gate := include "mountwarden.startGate" $ }}
{{- $flags := dict
  "mode" .mode
  "root-dir" (clean .kubelet.rootDir)
  "mount-namespace" .kubelet.mountNamespace
  "state-dir" (clean .stateDir)
  "socket" "/run/mountwarden/agent.sock"
  "cgroup-root" (ternary "/host/cgroup" "/sys/fs/cgroup" (empty .kubelet.mountNamespace))
  "http-addr" (printf "%s:%d" .http.address (int .http.port))
  "grace" .grace
  "events" (dig "events" true $.Values.AsMap)
  "node-condition" .nodeCondition
  "start-gate" $gate
  "nri-socket" (and $gate (include "mountwarden.nriSocket" $))
  "allow" .repair.allow
  "repair-kinds" .repair.kinds
  "repair-drivers" .repair.drivers
  "repair-namespaces" .repair.namespaces
}}
{{- $set := dict "call-probes" "auto" }}
{{- range $name, $value := $flags }}
{{- if $value }}{{ $_ := set $set $name $value }}{{ end }}
{{- end }}
{{- range $name, $value := .flags }}
{{- if or (hasKey $flags $name) (eq $name "node-name") }}
{{- fail (printf "flags.%s: the chart sets this flag itself, along with the mounts and rights that it needs; see values.yaml" $name) }}
{{- end }}
{{- $_ := set $set $name $value }}
{{- end }}
{{- toJson $set }}
{{- end }}
{{- end }}

{{/* A flag's value as text. Helm reads every number as a float, and Kubernetes expands $(NAME). */}}
{{- define "mountwarden.text" -}}
{{- if kindIs "float64" . }}{{ int64 . }}{{ else }}{{ join "," . | replace "$" "$$" }}{{ end }}
{{- end }}
