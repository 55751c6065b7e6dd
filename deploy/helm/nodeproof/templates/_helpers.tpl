{{- /* The names are fixed, because the admission policies identify the verifier by its service account's name. */}}
{{- define "nodeproof.metadata" -}}
name: nodeproof
namespace: {{ .Release.Namespace | quote }}
labels: {app.kubernetes.io/part-of: nodeproof}
{{- end }}

{{- define "nodeproof.scrapes" -}}
{{ if or .Values.prometheus.scrape .Values.prometheus.podMonitor }}true{{ end }}
{{- end }}

{{- define "nodeproof.config" -}}
{{- $config := deepCopy .Values.config }}
{{- $address := include "nodeproof.scrapes" . | empty | ternary "127.0.0.1" "[::]" }}
{{- $_ := set $config "monitoring" (dict "listen" (printf "%s:%d" $address (int .Values.prometheus.port))) }}
{{- $_ := set $config "state_dir" "/var/lib/nodeproof-verifier" }}
{{- $_ := set $config "join_ca" (dict "secret" .Values.joinCaSecret) }}
{{- $_ := set $config.kubernetes "ledger" "cluster" }}
{{- $_ := set $config.kubernetes "namespace" .Release.Namespace }}
{{- /* A managed cluster's API servers cannot reach a verifier on their own host. */}}
{{- if or .Values.managed (kindIs "invalid" $config.kubernetes.webhooks) }}
{{- $_ := unset $config.kubernetes "webhooks" }}
{{- end }}
{{- toYaml $config }}
{{- end }}

{{- /* The webhooks cannot be written without their CA's certificate. */}}
{{- define "nodeproof.holdsAdmission" -}}
{{ if or .Values.caCert .Values.managed }}true{{ end }}
{{- end }}

{{- /* Renders, in JSON, a config key that takes one value or a list. */}}
{{- define "nodeproof.list" -}}
{{ kindIs "slice" . | ternary . (list . | compact) | toJson }}
{{- end }}

{{- define "nodeproof.nodeSelector" -}}
{{- $selector := .Values.nodeSelector }}
{{- if .Values.managed }}
{{- $selector = omit $selector "node-role.kubernetes.io/control-plane" }}
{{- if not $selector }}
{{- fail "with `managed`, set nodeSelector to nodes that run nothing else: whoever controls one of them can admit any machine" }}
{{- end }}
{{- end }}
{{- toJson $selector }}
{{- end }}

{{- define "nodeproof.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- /* Renders a pod spec that ends inside its only container, so that the caller can add keys to that container. */}}
{{- define "nodeproof.pod" -}}
serviceAccountName: nodeproof
priorityClassName: system-cluster-critical
# The callback must come from the host's address, and joins must work without a CNI plugin.
hostNetwork: true
dnsPolicy: Default
enableServiceLinks: false
nodeSelector: {{ include "nodeproof.nodeSelector" . }}
tolerations:
  - operator: Exists
imagePullSecrets: [{{ range .Values.image.pullSecrets }}{name: {{ quote . }}}, {{ end }}]
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
volumes:
  - {name: config, configMap: {name: nodeproof}}
  - {name: state, hostPath: {path: {{ quote .Values.state.hostPath }}, type: DirectoryOrCreate}}
  {{- with .Values.authorizationDir }}
  - {name: authorization, hostPath: {path: {{ quote . }}, type: Directory}}
  {{- end }}
  {{- range $index, $name := .Values.secrets }}
  - {name: secret-{{ $index }}, secret: {secretName: {{ quote $name }}, defaultMode: 288}}
  {{- end }}
{{- if .Values.state.chown }}
initContainers:
  - name: chown
    {{- include "nodeproof.image" . | nindent 4 }}
    command: [chown, "65532:65532", /state]
    securityContext:
      runAsNonRoot: false
      runAsUser: 0
      readOnlyRootFilesystem: true
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL], add: [CHOWN]}
    volumeMounts:
      - {name: state, mountPath: /state}
{{- end }}
containers:
  - name: nodeproof
    {{- include "nodeproof.container" . | nindent 4 }}
{{- end }}

{{- define "nodeproof.container" -}}
{{ include "nodeproof.image" . }}
env:
  {{- if not .Values.managed }}
  - {name: KUBERNETES_SERVICE_HOST, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
  - {name: KUBERNETES_SERVICE_PORT, value: {{ quote .Values.apiPort }}}
  {{- end }}
  {{- range .Values.env }}
  - {{ toJson . }}
  {{- end }}
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
resources: {{ toJson .Values.resources }}
volumeMounts:
  - {name: config, mountPath: /etc/nodeproof, readOnly: true}
  - {name: state, mountPath: /var/lib/nodeproof-verifier}
  {{- range $index, $name := .Values.secrets }}
  - {name: secret-{{ $index }}, mountPath: /run/secrets/{{ $name }}, readOnly: true}
  {{- end }}
{{- end }}
