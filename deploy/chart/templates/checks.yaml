{{- /* Refuses values that are each valid, but make no sense together. It renders nothing. */}}
{{- with .Values }}
{{- if and .confined.enabled (ne .mode "observe") }}
{{- fail "confined.enabled needs mode=observe: only a privileged pod's unmounts reach the host" }}
{{- end }}
{{- if and .confined.enabled .kubelet.mountNamespace }}
{{- fail "kubelet.mountNamespace needs a privileged pod: turn confined.enabled off" }}
{{- end }}

{{- $setsUp := or (eq .mode "manage") (and (eq .mode "repair") (or (has "republish" .repair.allow) (has "heal" .repair.allow))) }}
{{- if and (or .rbac.secretNamespaces .rbac.tokenNamespaces) (not $setsUp) }}
{{- fail "rbac.secretNamespaces and rbac.tokenNamespaces serve only mode=manage, or mode=repair with republish or heal in repair.allow" }}
{{- end }}

{{- $root := printf "%s/" (clean .kubelet.rootDir) }}
{{- $state := printf "%s/" (clean .stateDir) }}
{{- if or (hasPrefix $root $state) (hasPrefix $state $root) }}
{{- fail "stateDir and kubelet.rootDir may not lie in one another: the agent's pod would pin volumes" }}
{{- end }}

{{- range $key, $_ := .podLabels }}
{{- if hasKey (include "mountwarden.labels" $ | fromYaml) $key }}
{{- fail (printf "podLabels may not set %s: the chart does" $key) }}
{{- end }}
{{- end }}
{{- end }}
