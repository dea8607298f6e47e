{{- /* From Kubernetes 1.30 a pod's token names its node. RBAC can't go by that, and admission can. */}}
{{- $possible := semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}
{{- if and $possible (dig "admissionPolicy" true .Values.AsMap) .Values.rbac.create .Values.serviceAccount.create (ne .Values.mode "manage") }}
{{- $name := include "mountwarden.name" . }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "mountwarden.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [events, nodes/status]
  matchConditions:
    - name: agent
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ include "mountwarden.serviceAccount" . }}"
  variables:
    - name: own
      expression: request.userInfo.?extra["authentication.kubernetes.io/node-name"].orValue([])
    - name: versions
      expression: "oldObject == null ? [object] : [object, oldObject]"
    - name: isNode
      expression: request.resource.resource == "nodes"
  validations:
    - expression: >-
        variables.isNode ? request.name in variables.own
        : variables.versions.all(it, it.?source.?host.orValue("") in variables.own)
      message: an agent may write only to its own Node, and only Events that name that as their host
      reason: Forbidden
    - expression: >-
        !variables.isNode
        || object.?status.?conditions.orValue([]).filter(it, it.type != "VolumeProblem")
        == oldObject.?status.?conditions.orValue([]).filter(it, it.type != "VolumeProblem")
      message: an agent may change no other condition of its Node than VolumeProblem
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "mountwarden.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
