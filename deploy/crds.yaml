# The ledger in the cluster. Deleting these definitions deletes every registration and revocation.
# This file is generated from crates/kubernetes/src/crds.rs.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodeidentities.nodeproof.io
spec:
  group: nodeproof.io
  names:
    kind: NodeIdentity
    plural: nodeidentities
    shortNames:
    - nid
    singular: nodeidentity
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.node
      name: Node
      type: string
    - jsonPath: .spec.state
      name: State
      type: string
    - jsonPath: .spec.record.pin.group
      name: Group
      type: string
    - jsonPath: .spec.record.pin.address
      name: Address
      type: string
    - jsonPath: .spec.record.certified_until
      name: Certified until
      type: string
    - jsonPath: .spec.record.pin.renewed_at
      name: Renewed
      type: date
    - jsonPath: .spec.record.pin.tpm.trust
      name: TPM
      type: string
    - jsonPath: .spec.record.pin.profile.agent_version
      name: Agent
      priority: 1
      type: string
    - jsonPath: .spec.instance
      name: Instance
      priority: 1
      type: string
    name: v1
    schema:
      openAPIV3Schema:
        description: What nodeproof knows of one machine. Change it with `nodeproof nodes`.
        properties:
          spec:
            properties:
              formatVersion:
                format: int64
                type: integer
              instance:
                type: string
              node:
                default: ""
                description: The node name, copied from the record.
                type: string
              record:
                type: object
                x-kubernetes-preserve-unknown-fields: true
              state:
                default: ""
                description: The machine's state, derived from the record.
                type: string
              write:
                default: ""
                description: This ID is new at each write, so that each write changes the resourceVersion.
                type: string
            required:
            - formatVersion
            - instance
            - record
            type: object
        required:
        - spec
        title: NodeIdentity
        type: object
    selectableFields:
    - jsonPath: .spec.node
    - jsonPath: .spec.state
    served: true
    storage: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodenames.nodeproof.io
spec:
  group: nodeproof.io
  names:
    kind: NodeName
    plural: nodenames
    singular: nodename
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.instance
      name: Instance
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        description: The lock on one node name, and the machine that owns it.
        properties:
          spec:
            properties:
              first:
                default: false
                description: >-
                  The name had no owner before. The lock then has no effect until the instance
                  has a record.
                type: boolean
              formatVersion:
                format: int64
                type: integer
              instance:
                type: string
              write:
                default: ""
                description: This ID is new at each write, so that each write changes the resourceVersion.
                type: string
            required:
            - formatVersion
            - instance
            type: object
        required:
        - spec
        title: NodeName
        type: object
    served: true
    storage: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: endorsementkeys.nodeproof.io
spec:
  group: nodeproof.io
  names:
    kind: EndorsementKey
    plural: endorsementkeys
    singular: endorsementkey
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.instance
      name: Instance
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        description: >-
          The lock on one TPM, named after the hash of its key, and the machine that owns
          it.
        properties:
          spec:
            properties:
              formatVersion:
                format: int64
                type: integer
              instance:
                type: string
              write:
                default: ""
                description: This ID is new at each write, so that each write changes the resourceVersion.
                type: string
            required:
            - formatVersion
            - instance
            type: object
        required:
        - spec
        title: EndorsementKey
        type: object
    served: true
    storage: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: auditheads.nodeproof.io
spec:
  group: nodeproof.io
  names:
    kind: AuditHead
    plural: auditheads
    singular: audithead
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.checkpoint.replica
      name: Replica
      type: string
    - jsonPath: .spec.checkpoint.time
      name: Signed
      type: date
    - jsonPath: .spec.checkpoint.head
      name: Head
      type: string
    name: v1
    schema:
      openAPIV3Schema:
        description: >-
          The last checkpoint of one chain of the audit log, and the key that signs the
          chain.
        properties:
          spec:
            properties:
              checkpoint:
                type: object
                x-kubernetes-preserve-unknown-fields: true
              formatVersion:
                format: int64
                type: integer
              write:
                default: ""
                description: This ID is new at each write, so that each write changes the resourceVersion.
                type: string
            required:
            - checkpoint
            - formatVersion
            type: object
        required:
        - spec
        title: AuditHead
        type: object
    served: true
    storage: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodeledgers.nodeproof.io
spec:
  group: nodeproof.io
  names:
    kind: NodeLedger
    plural: nodeledgers
    singular: nodeledger
  scope: Cluster
  versions:
  - name: v1
    schema:
      openAPIV3Schema:
        description: >-
          Marks the ledger in this cluster as complete. No verifier uses a ledger without
          it.
        properties:
          spec:
            properties:
              cluster:
                type: string
              formatVersion:
                format: int64
                type: integer
              write:
                default: ""
                description: This ID is new at each write, so that each write changes the resourceVersion.
                type: string
            required:
            - cluster
            - formatVersion
            type: object
        required:
        - spec
        title: NodeLedger
        type: object
    served: true
    storage: true
