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
