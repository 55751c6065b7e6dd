apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "nodeproof.metadata" . | nindent 2 }}
data:
  nodeproof.yaml: |
    {{- include "nodeproof.config" . | nindent 4 }}
  {{- range $name, $text := .Values.files }}
  {{ quote $name }}: {{ toJson $text }}
  {{- end }}
---
# The verifiers fill in the deny list. It outlives the release, so that revoked machines stay denied.
apiVersion: v1
kind: ConfigMap
metadata:
  name: nodeproof-deny-list
  namespace: kube-system
  labels: {app.kubernetes.io/part-of: nodeproof}
  annotations: {helm.sh/resource-policy: keep}
