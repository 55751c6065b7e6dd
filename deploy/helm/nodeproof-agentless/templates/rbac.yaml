apiVersion: v1
kind: ServiceAccount
metadata:
  name: nodeproof-agentless
  annotations: {{ toJson .Values.serviceAccountAnnotations }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nodeproof-agentless
rules:
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [get, list, watch]}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests/approval], verbs: [update, patch]}
  - {apiGroups: [certificates.k8s.io], resources: [signers], resourceNames: [kubernetes.io/kubelet-serving], verbs: [approve]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- if .Values.config.cluster_api }}
  - {apiGroups: [cluster.x-k8s.io], resources: [machines], verbs: [get, list, watch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nodeproof-agentless
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodeproof-agentless}
subjects:
  - {kind: ServiceAccount, name: nodeproof-agentless, namespace: {{ quote .Release.Namespace }}}
