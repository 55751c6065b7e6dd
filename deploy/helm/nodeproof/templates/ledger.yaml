{{- /* Never at an upgrade: a ledger that has gone missing must not come back empty. */}}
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
