{{- /* This Job never runs on an upgrade, because a lost ledger must not be replaced by an empty one. */}}
{{- if and .Values.createLedger .Release.IsInstall }}
apiVersion: batch/v1
kind: Job
metadata:
  name: nodeproof-ledger
  namespace: {{ .Release.Namespace | quote }}
spec:
  template:
    spec:
      restartPolicy: OnFailure
      {{- include "nodeproof.pod" . | nindent 6 }}
          args: [ledger, create]
{{- end }}
