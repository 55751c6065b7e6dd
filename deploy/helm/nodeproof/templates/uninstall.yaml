{{- /* This hook deletes the webhooks and the approval policy's binding, which would block every renewal once no verifier runs. Helm itself deletes them if they are part of the release. */}}
{{- define "nodeproof.hook" -}}
metadata:
  name: nodeproof-uninstall
  namespace: {{ .Release.Namespace | quote }}
  annotations: {helm.sh/hook: pre-delete, helm.sh/hook-delete-policy: "before-hook-creation,hook-succeeded"}
{{- end }}
{{- if not (include "nodeproof.holdsAdmission" .) }}
apiVersion: v1
kind: ServiceAccount
{{ include "nodeproof.hook" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "nodeproof.hook" . }}
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations, validatingadmissionpolicybindings]
    resourceNames: [nodeproof, nodeproof-approvals]
    verbs: [delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
{{ include "nodeproof.hook" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodeproof-uninstall}
subjects: [{kind: ServiceAccount, name: nodeproof-uninstall, namespace: {{ quote .Release.Namespace }}}]
---
apiVersion: batch/v1
kind: Job
{{ include "nodeproof.hook" . }}
spec:
  template:
    spec:
      restartPolicy: OnFailure
      {{- include "nodeproof.pod" . | replace "serviceAccountName: nodeproof" "serviceAccountName: nodeproof-uninstall" | nindent 6 }}
          args: [break-glass]
{{- end }}
