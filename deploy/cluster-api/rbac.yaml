# Apply this in the management cluster, in the namespace of the Cluster object.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nodeproof-machines
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nodeproof-machines
rules:
  - {apiGroups: [cluster.x-k8s.io], resources: [machines], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: nodeproof-machines
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nodeproof-machines}
subjects:
  - {kind: ServiceAccount, name: nodeproof-machines}
  # A cluster that manages itself has its verifiers in this group.
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "nodeproof:verifiers"}
