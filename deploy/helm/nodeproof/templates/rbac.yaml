{{- /* A test compares this file with the output of `nodeproof manifests --rbac-only`. */}}
{{- $issuer := .Values.config.certificates.issuer }}
{{- $config := include "nodeproof.config" . | fromYaml }}
{{- $account := dict "kind" "ServiceAccount" "name" "nodeproof" "namespace" .Release.Namespace }}
{{- $verifiers := list $account (include "nodeproof.group" "nodeproof:verifiers" | fromYaml) }}

{{- define "nodeproof.group" -}}
{apiGroup: rbac.authorization.k8s.io, kind: Group, name: {{ quote . }}}
{{- end }}

{{- /* Takes a name, a namespace and subjects. Renders a binding and a role, whose rules the caller appends. */}}
{{- define "nodeproof.grant" }}
{{- $kind := index . 1 | empty | ternary "ClusterRole" "Role" }}
{{- $metadata := dict "name" (index . 0) "labels" (dict "app.kubernetes.io/part-of" "nodeproof") }}
{{- with index . 1 }}{{ $_ := set $metadata "namespace" . }}{{ end -}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ index . 0 }}}
subjects: {{ index . 2 | toJson }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ toJson $metadata }}
rules:
{{- end }}

{{- /* Takes the chart and a role's namespace. Renders the rules for the CAs' Secrets, if they are in that namespace. */}}
{{- define "nodeproof.secrets" }}
{{- $chart := first . }}
{{- if eq (last .) $chart.Release.Namespace }}
{{- $webhookCa := include "nodeproof.config" $chart | fromYaml | dig "kubernetes" "webhooks" "ca_secret" "" }}
{{- range list $chart.Values.joinCaSecret $webhookCa | compact | uniq }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ quote . }}], verbs: [get]}
{{- end }}
{{- end }}
{{- end }}

{{- define "nodeproof.admission" }}
  {{- range list "mutatingwebhookconfigurations" "validatingadmissionpolicies" "validatingadmissionpolicybindings" "validatingwebhookconfigurations" }}
  - {apiGroups: [admissionregistration.k8s.io], resources: [{{ . }}], verbs: [get]}
  {{- end }}
{{- end }}

{{- define "nodeproof.signers" }}
  - {apiGroups: [certificates.k8s.io], resources: [signers], resourceNames: [kubernetes.io/kube-apiserver-client-kubelet], verbs: [approve]}
  - {apiGroups: [certificates.k8s.io], resources: [signers], resourceNames: [kubernetes.io/kubelet-serving], verbs: [approve]}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "nodeproof.metadata" . | nindent 2 }}
  {{- with .Values.serviceAccountAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
{{ include "nodeproof.grant" (list "nodeproof" "" $verifiers) }}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch, delete]}
  - {apiGroups: [""], resources: [services], verbs: [list, watch]}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [list, watch{{ if eq $issuer "csr" }}, create, get, delete{{ end }}]}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests/approval], verbs: [patch]}
  {{- include "nodeproof.signers" . }}
  - {apiGroups: [nodeproof.io], resources: [auditchunks], verbs: [get, list, create, patch, delete]}
  - {apiGroups: [nodeproof.io], resources: [auditheads], verbs: [get, list, create, update, delete]}
  - {apiGroups: [nodeproof.io], resources: [endorsementkeys], verbs: [get, list, create, update, delete]}
  - {apiGroups: [nodeproof.io], resources: [nodeidentities], verbs: [get, list, watch, create, update, delete]}
  - {apiGroups: [nodeproof.io], resources: [nodeledgers], verbs: [get, create]}
  - {apiGroups: [nodeproof.io], resources: [nodenames], verbs: [get, list, watch, create, update, delete]}
  - {apiGroups: [nodeproof.io], resources: [verifiers], verbs: [get, list, watch, create, update, delete]}
  {{- if $config.kubernetes.resources }}
  {{- range list "enforcements" "inventorymachines" "nodegroups" }}
  - {apiGroups: [nodeproof.io], resources: [{{ . }}], verbs: [list, watch{{ if eq . "enforcements" }}, get{{ end }}{{ if ne . "inventorymachines" }}, patch{{ end }}]}
  - {apiGroups: [nodeproof.io], resources: [{{ . }}/status], verbs: [update]}
  {{- end }}
  {{- end }}
{{- if not (has .Release.Namespace (list "default" "kube-system")) }}
{{ include "nodeproof.grant" (list "nodeproof" .Release.Namespace $verifiers) }}
  {{- include "nodeproof.secrets" (list $ .Release.Namespace) }}
{{- end }}
{{ include "nodeproof.grant" (list "nodeproof" "default" $verifiers) }}
  {{- include "nodeproof.secrets" (list $ "default") }}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [get]}
{{ include "nodeproof.grant" (list "nodeproof" "kube-node-lease" $verifiers) }}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list]}
{{ include "nodeproof.grant" (list "nodeproof" "kube-system" $verifiers) }}
  {{- include "nodeproof.secrets" (list $ "kube-system") }}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [nodeproof-deny-list], verbs: [get, list, watch, patch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch]}
  {{- if eq $issuer "token" }}
  - {apiGroups: [""], resources: [secrets], verbs: [create, delete]}
  {{- end }}
{{ include "nodeproof.grant" (list "nodeproof-commands" "" $verifiers) }}
  {{- if .Values.evict }}
  - {apiGroups: [""], resources: [pods], verbs: [list, delete]}
  {{- end }}
  {{- include "nodeproof.admission" . }}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
{{ include "nodeproof.grant" (list "nodeproof-viewer" "" (include "nodeproof.group" "nodeproof:viewers" | fromYaml | list)) }}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list]}
  {{- include "nodeproof.admission" . }}
  {{- range list "auditchunks" "auditheads" "enforcements" "inventorymachines" "nodegroups" "nodeidentities" "nodeledgers" "nodenames" "verifiers" }}
  - {apiGroups: [nodeproof.io], resources: [{{ . }}], verbs: [get, list, watch]}
  {{- end }}
{{ include "nodeproof.grant" (list "nodeproof-break-glass" "" (include "nodeproof.group" "nodeproof:break-glass" | fromYaml | list)) }}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [get, list, watch]}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests/approval], verbs: [update, patch]}
  {{- include "nodeproof.signers" . }}
{{- if eq $issuer "token" }}
{{- $tokens := include "nodeproof.group" "system:bootstrappers:nodeproof" | fromYaml | list }}
---
{{ .Files.Get "token-policy.yaml" | replace "serviceaccount:kube-system:" (printf "serviceaccount:%s:" .Release.Namespace) | replace "\nmetadata:\n" "\nmetadata:\n  labels: {app.kubernetes.io/part-of: nodeproof}\n" }}
{{ include "nodeproof.grant" (list "nodeproof-tokens" "" $tokens) }}
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [create, get, list, watch]}
{{ include "nodeproof.grant" (list "nodeproof-tokens" "kube-system" $tokens) }}
  {{- range list "kube-proxy" "kubeadm-config" "kubelet-config" }}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ . }}], verbs: [get]}
  {{- end }}
{{- end }}
