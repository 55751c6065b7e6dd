{{- if not .Values.config.groups }}
{{- fail "set config.groups; see docs/agentless.md" }}
{{- end }}
{{- $config := mergeOverwrite (deepCopy .Values.config) (dict "state_dir" "/var/lib/nodeproof-verifier" "kubernetes" (dict "agentless" true)) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: nodeproof-agentless
data: {{ toJson (merge (dict "nodeproof.yaml" (toYaml $config)) .Values.files) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: nodeproof-agentless
spec:
  # An audit log has one writer.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: nodeproof-agentless}
  template:
    metadata:
      labels: {app.kubernetes.io/name: nodeproof-agentless}
      annotations:
        # This hash restarts the pod when the config changes. It follows the inventory by itself.
        nodeproof.io/config: {{ toJson $config | sha256sum | quote }}
    spec:
      serviceAccountName: nodeproof-agentless
      hostNetwork: {{ .Values.hostNetwork }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      imagePullSecrets: [{{ range .Values.image.pullSecrets }}{name: {{ quote . }}}, {{ end }}]
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: config, configMap: {name: nodeproof-agentless}}
        - {name: tmp, emptyDir: {}}
        {{- if .Values.stateClaim }}
        - {name: state, persistentVolumeClaim: {claimName: {{ quote .Values.stateClaim }}}}
        {{- else }}
        - {name: state, emptyDir: {}}
        {{- end }}
        {{- range $index, $name := .Values.secrets }}
        - {name: secret-{{ $index }}, secret: {secretName: {{ quote $name }}, defaultMode: 288}}
        {{- end }}
      containers:
        - name: nodeproof
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: IfNotPresent
          args: [serve]
          env: {{ toJson .Values.env }}
          resources: {{ toJson .Values.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/nodeproof, readOnly: true}
            - {name: state, mountPath: /var/lib/nodeproof-verifier}
            - {name: tmp, mountPath: /tmp}
            {{- range $index, $name := .Values.secrets }}
            - {name: secret-{{ $index }}, mountPath: /run/secrets/{{ $name }}, readOnly: true}
            {{- end }}
