# Each API server calls the verifier on its own host, so every control-plane node needs a verifier.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "nodeproof.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: nodeproof}
  updateStrategy:
    # There is no surge, because two verifiers on one host would need the same ports.
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ .Values.maxUnavailable }}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: nodeproof}
      annotations:
        # This hash restarts the pods when a key changes that a running verifier cannot reload.
        {{- $config := include "nodeproof.config" . | fromYaml }}
        {{- $fixed := list (pick $config "cluster" "listen" "monitoring" "inventory" "audit" "log") (dig "callback" "port" 0 $config) }}
        {{- $fixed = concat $fixed (list (dig "kubernetes" "resources" false $config) (hasKey $config.kubernetes "webhooks") (dig "kubernetes" "webhooks" "listen" "" $config) (dig "cluster_ca" "pkcs11" "" $config)) }}
        nodeproof.io/config: {{ toJson $fixed | sha256sum | quote }}
        {{- if include "nodeproof.scrapes" . }}
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ quote .Values.prometheus.port }}
        {{- end }}
    spec:
      {{- include "nodeproof.pod" . | nindent 6 }}
          args: [serve]
          ports:
            - {name: metrics, containerPort: {{ .Values.prometheus.port }}}
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: metrics, path: /readyz}
            initialDelaySeconds: {{ .Values.probes.initialDelaySeconds }}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: metrics, path: /healthz}
            initialDelaySeconds: {{ .Values.probes.initialDelaySeconds }}
            timeoutSeconds: 5
            failureThreshold: 6
        {{- if .Values.authorizationDir }}
        - name: follow
          {{- include "nodeproof.container" . | nindent 10 }}
          args: [follow, --api-server, "127.0.0.1:{{ .Values.apiPort }}"]
        - name: revoker
          {{- include "nodeproof.image" . | nindent 10 }}
          command: [nodeproof-revoker, --port, {{ quote .Values.apiPort }}, --authorization-dir, {{ quote .Values.authorizationDir }}]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [NET_ADMIN, DAC_READ_SEARCH]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/nodeproof-verifier, readOnly: true}
            - {name: authorization, mountPath: {{ quote .Values.authorizationDir }}}
            # This mount hides the service account's token, which the revoker does not need.
            - {name: config, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "nodeproof.metadata" . | nindent 2 }}
spec:
  minAvailable: {{ .Values.minAvailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: nodeproof}
{{- if .Values.prometheus.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "nodeproof.metadata" . | nindent 2 }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {app.kubernetes.io/name: nodeproof}
  podMetricsEndpoints:
    - port: metrics
{{- end }}
