{{- if ne .Values.mode "manage" }}
{{- $confined := .Values.confined.enabled }}
{{- $observes := eq .Values.mode "observe" }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "mountwarden.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "mountwarden.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "mountwarden.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    # No surge: two agents on a node would share one socket and one state directory.
    rollingUpdate:
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- include "mountwarden.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- $annotations := deepCopy .Values.podAnnotations }}
      {{- $appArmorField := semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}
      {{- if and $confined (not $appArmorField) }}
      {{- $_ := set $annotations "container.apparmor.security.beta.kubernetes.io/mountwarden" "unconfined" }}
      {{- end }}
      {{- with $annotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "mountwarden.serviceAccount" . | quote }}
      # To name processes, see containers' own mounts, and prove that a pod has no process left.
      hostPID: true
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      {{- end }}
      # A Service's variables could be taken for flags.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- range $key := list "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $key }}
      {{ $key }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      containers:
        - name: mountwarden
          image: {{ include "mountwarden.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [mountwarden, run]
          env:
            - name: MOUNTWARDEN_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            {{- range $name, $value := include "mountwarden.flags" . | fromJson }}
            - name: MOUNTWARDEN_{{ $name | upper | replace "-" "_" }}
              value: {{ include "mountwarden.text" $value | quote }}
            {{- end }}
          ports:
            - name: http
              containerPort: {{ .Values.http.port }}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 6
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 30
            timeoutSeconds: 6
            failureThreshold: 4
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 6
          terminationMessagePolicy: FallbackToLogsOnError
          {{- with .Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            {{- if $confined }}
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add: {{ toJson .Values.confined.capabilities }}
            seccompProfile:
              {{- toYaml .Values.confined.seccompProfile | nindent 14 }}
            # The default AppArmor and SELinux policies hide other processes, and kubelet's files.
            {{- if $appArmorField }}
            appArmorProfile:
              type: Unconfined
            {{- end }}
            seLinuxOptions:
              type: spc_t
            {{- else }}
            privileged: true
            {{- end }}
          volumeMounts:
            # Without propagation, this copy of the root would pin each volume that the host
            # releases. No other directory here has a volume below it.
            - name: root
              mountPath: {{ clean .Values.kubelet.rootDir | quote }}
              mountPropagation: {{ ternary "HostToContainer" "Bidirectional" $observes }}
              readOnly: {{ $observes }}
            - name: state
              mountPath: {{ clean .Values.stateDir | quote }}
            - name: socket
              mountPath: /run/mountwarden
            - name: cgroup
              mountPath: /host/cgroup
              readOnly: {{ $confined }}
            {{- if include "mountwarden.startGate" . }}
            # The runtime makes its socket anew at each start, so this is the directory.
            - name: nri
              mountPath: {{ include "mountwarden.nriSocket" . | dir | quote }}
              readOnly: true
            {{- end }}
            {{- if $confined }}
            - name: tracing
              mountPath: /sys/kernel/tracing
              readOnly: true
            {{- end }}
      volumes:
        - name: root
          hostPath:
            path: {{ clean .Values.kubelet.rootDir | quote }}
            type: Directory
        - name: state
          hostPath:
            path: {{ clean .Values.stateDir | quote }}
            type: DirectoryOrCreate
        - name: socket
          hostPath:
            path: /run/mountwarden
            type: DirectoryOrCreate
        - name: cgroup
          hostPath:
            path: /sys/fs/cgroup
            type: Directory
        {{- if include "mountwarden.startGate" . }}
        - name: nri
          hostPath:
            path: {{ include "mountwarden.nriSocket" . | dir | quote }}
            type: DirectoryOrCreate
        {{- end }}
        {{- if $confined }}
        - name: tracing
          hostPath:
            path: /sys/kernel/tracing
        {{- end }}
{{- end }}
