# nodeproof's custom resources. Deleting these definitions deletes every registration and revocation.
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
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: verifiers.nodeproof.io
spec:
  group: nodeproof.io
  names:
    kind: Verifier
    plural: verifiers
    singular: verifier
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.report.host
      name: Host
      type: string
    - jsonPath: .spec.report.state
      name: State
      type: string
    - jsonPath: .spec.report.version
      name: Version
      type: string
    - jsonPath: .spec.report.mode
      name: Mode
      type: string
    - jsonPath: .spec.report.seen_at
      name: Seen
      type: date
    - jsonPath: .spec.report.policy
      name: Policy
      priority: 1
      type: string
    name: v1
    schema:
      openAPIV3Schema:
        description: What one verifier reports about itself. `nodeproof status` reads it.
        properties:
          spec:
            properties:
              formatVersion:
                format: int64
                type: integer
              report:
                type: object
                x-kubernetes-preserve-unknown-fields: true
              write:
                default: ""
                description: This ID is new at each write, so that each write changes the resourceVersion.
                type: string
            required:
            - formatVersion
            - report
            type: object
        required:
        - spec
        title: Verifier
        type: object
    served: true
    storage: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: auditchunks.nodeproof.io
spec:
  group: nodeproof.io
  names:
    kind: AuditChunk
    plural: auditchunks
    singular: auditchunk
  scope: Cluster
  versions:
  - name: v1
    schema:
      openAPIV3Schema:
        description: A piece of one file of the audit log. Read the log with `nodeproof audit`.
        properties:
          spec:
            properties:
              data:
                description: The bytes, compressed with zlib and then encoded in base64.
                type: string
              formatVersion:
                format: int64
                type: integer
            required:
            - data
            - formatVersion
            type: object
        required:
        - spec
        title: AuditChunk
        type: object
    served: true
    storage: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: enforcements.nodeproof.io
spec:
  group: nodeproof.io
  names:
    categories:
    - nodeproof
    kind: Enforcement
    plural: enforcements
    singular: enforcement
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.mode
      name: Mode
      type: string
    - jsonPath: .spec.unadopted_nodes
      name: Unadopted nodes
      type: string
    - jsonPath: .status.conditions[?(@.type=="Accepted")].status
      name: Accepted
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        description: >-
          How strictly the verifiers treat the cluster's nodes. Only the object named
          `cluster` counts.
        properties:
          spec: null
          status:
            properties:
              accepted:
                description: The spec that is in force. It stays in force after an invalid edit.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              conditions:
                items:
                  properties:
                    lastTransitionTime:
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      type: integer
                    reason:
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  required:
                  - type
                  - status
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
            type: object
            x-kubernetes-preserve-unknown-fields: true
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodegroups.nodeproof.io
spec:
  group: nodeproof.io
  names:
    categories:
    - nodeproof
    kind: NodeGroup
    plural: nodegroups
    singular: nodegroup
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.machines
      name: Machines
      type: integer
    - jsonPath: .spec.tpm
      name: TPM
      type: string
    - jsonPath: .status.conditions[?(@.type=="Accepted")].status
      name: Accepted
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        description: A group of machines that may join, with its labels, taints and boot policy.
        properties:
          spec: null
          status:
            properties:
              accepted:
                description: The spec that is in force. It stays in force after an invalid edit.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              conditions:
                items:
                  properties:
                    lastTransitionTime:
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      type: integer
                    reason:
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  required:
                  - type
                  - status
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
            type: object
            x-kubernetes-preserve-unknown-fields: true
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inventorymachines.nodeproof.io
spec:
  group: nodeproof.io
  names:
    categories:
    - nodeproof
    kind: InventoryMachine
    plural: inventorymachines
    singular: inventorymachine
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.group
      name: Group
      type: string
    - jsonPath: .spec.address
      name: Address
      type: string
    - jsonPath: .status.state
      name: State
      type: string
    - jsonPath: .status.conditions[?(@.type=="Accepted")].status
      name: Accepted
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        description: A machine that may join. The object has the machine's name.
        properties:
          spec: null
          status:
            properties:
              accepted:
                description: The spec that is in force. It stays in force after an invalid edit.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              conditions:
                items:
                  properties:
                    lastTransitionTime:
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      type: integer
                    reason:
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  required:
                  - type
                  - status
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
            type: object
            x-kubernetes-preserve-unknown-fields: true
        type: object
    served: true
    storage: true
    subresources:
      status: {}
