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
          spec:
            description: >-
              The keys of `kubernetes` that an Enforcement object can set. A key in the
              config file comes first.
            nullable: true
            properties:
              control_plane_nodes:
                description: >-
                  The names of the control-plane Nodes, or prefixes followed by `*`. These Nodes
                  are exempt from enforcement
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
              mode:
                description: "`audit` records what `enforce` would deny, and denies only what an admin action such as `nodes revoke` requires. Default: `enforce`"
                enum:
                - enforce
                - audit
                nullable: true
                type: string
              require_certificate:
                description: "Denies requests that are made as a node's user without a certificate, such as impersonated requests. Default: `false`"
                nullable: true
                type: boolean
              trusted_users:
                description: >-
                  Users who may set any Node's provider ID and addresses, and approve serving
                  certificates
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
              unadopted_nodes:
                description: "Whether a node whose name is not in the ledger may use the API. Set `deny` as the last step of the rollout. Default: `allow`"
                enum:
                - allow
                - deny
                nullable: true
                type: string
            type: object
            x-kubernetes-preserve-unknown-fields: true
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
          spec:
            nullable: true
            properties:
              allowed_labels:
                description: Regular expressions for the labels, as `KEY=VALUE`, that a node may ask for
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
              aws:
                description: >-
                  Makes this a group of EC2 instances. An instance must meet all the conditions
                  in this section
                nullable: true
                properties:
                  accept_role_credentials:
                    description: "Also accepts evidence that is signed with the credentials of `role`. See what this means you trust. Default: `false`"
                    nullable: true
                    type: boolean
                  account:
                    description: The 12-digit account ID
                    nullable: true
                    type: string
                  auto_scaling_group:
                    description: "The Auto Scaling group's name. Default: any"
                    nullable: true
                    x-kubernetes-preserve-unknown-fields: true
                  every_instance_in_vpc:
                    description: "Confirms that any instance in the VPC may join. It is required if none of the five conditions above is set. Default: `false`"
                    nullable: true
                    type: boolean
                  image:
                    description: "An AMI ID. Default: any"
                    nullable: true
                    x-kubernetes-preserve-unknown-fields: true
                  instance_profile:
                    description: "The instance profile: a name, a path or an ARN. Default: any"
                    nullable: true
                    x-kubernetes-preserve-unknown-fields: true
                  node_name:
                    description: "How Nodes are named. `ip_name` has the form `ip-A-B-C-D`, made from the instance's address. Default: `instance_id`"
                    enum:
                    - instance_id
                    - private_dns_name
                    - ip_name
                    nullable: true
                    type: string
                  region:
                    description: The region, such as `eu-west-1`
                    nullable: true
                    type: string
                  role:
                    description: "The role in the instance's profile: a name, a path or an ARN. Default: any"
                    nullable: true
                    x-kubernetes-preserve-unknown-fields: true
                  tags:
                    description: "Instance tags, as `KEY: VALUE`. All must match. Default: any"
                    nullable: true
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  vpc:
                    description: The VPC's ID
                    nullable: true
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                x-kubernetes-preserve-unknown-fields: true
              boot:
                description: What a machine may have booted
                nullable: true
                properties:
                  drop_certificates:
                    description: "If the node itself offers no TPM, or fails the quote or boot check, removes its unexpired certificates from the allow list until it passes again. It needs a `kubernetes` section. Default: `false`"
                    nullable: true
                    type: boolean
                  policy:
                    description: The boot policy to enforce
                    nullable: true
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  trial_policy:
                    description: A boot policy that is checked, but not enforced
                    nullable: true
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                x-kubernetes-preserve-unknown-fields: true
              cloud:
                description: >-
                  The name of an entry in `clouds`. An instance must be in that entry's account
                  and in one of its networks
                nullable: true
                type: string
              cloud_provider:
                description: Set this if a cloud controller manager initializes the group's Nodes
                enum:
                - external
                nullable: true
                type: string
              continuous:
                description: How machines keep attesting between their joins
                nullable: true
                properties:
                  enabled:
                    description: "`false` has machines attest only when they join. Default: `true`"
                    nullable: true
                    type: boolean
                  interval:
                    description: "The time between two quotes, from 1 second to 1 hour. Default: `30s`"
                    nullable: true
                    type: string
                  max_affected_percent:
                    description: "The percentage of the group that may be tainted or denied for being bad, and likewise for being stale. One machine always may. Default: `10`"
                    nullable: true
                    type: string
                  on_bad:
                    description: "What follows for a bad machine. Default: `taint`"
                    enum:
                    - label
                    - taint
                    - deny
                    nullable: true
                    type: string
                  on_stale:
                    description: "What follows for a stale machine. Default: `taint`"
                    enum:
                    - label
                    - taint
                    - deny
                    nullable: true
                    type: string
                  stale_after:
                    description: "A machine is stale once it has been silent for this long. It is at least three intervals. Default: `2m`, or three intervals if that is longer"
                    nullable: true
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
              endorsement:
                description: Which TPMs are trusted
                nullable: true
                properties:
                  allow_expired:
                    description: "Ignores the certificates' dates, because some manufacturers' certificates last ten years and cannot be renewed. Default: `false`"
                    nullable: true
                    type: boolean
                  holds_identity_key:
                    description: "Requires the identity key to be in the TPM, as with `join --tpm-identity`. Default: `false`"
                    nullable: true
                    type: boolean
                  roots:
                    description: TPM manufacturers' certificates, in PEM
                    nullable: true
                    type: string
                  trust:
                    description: "The accepted ways to verify a TPM's endorsement key. Default: `cloud` on AWS and GCE, else none"
                    items:
                      description: >-
                        Says why an endorsement key is trusted to be this machine's. Only `Listed` and
                        `Cloud` tie the key to the machine.
                      enum:
                      - listed
                      - cloud
                      - manufacturer
                      - first_use
                      nullable: true
                      type: string
                    nullable: true
                    type: array
                type: object
                x-kubernetes-preserve-unknown-fields: true
              every_instance_in_network:
                description: "With `cloud`: confirms that any instance in the network may join. It is required unless `match` has a fact from the cloud's page. Default: `false`"
                nullable: true
                type: boolean
              ima:
                description: What a machine may run after its boot
                nullable: true
                properties:
                  policy:
                    description: The IMA policy to enforce
                    nullable: true
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  trial_policy:
                    description: An IMA policy that is checked, but not enforced
                    nullable: true
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                x-kubernetes-preserve-unknown-fields: true
              ip_families:
                description: "The families of the node's IPs, in order. Only the first address is called back. Default: IPv4 if the machine has it, else IPv6"
                items:
                  enum:
                  - ipv4
                  - ipv6
                  nullable: true
                  type: string
                nullable: true
                type: array
              join_window:
                description: "How long after it is launched, or added to the inventory, a machine may join for the first time. Default: `1h`; for the inventory, `24h`"
                nullable: true
                type: string
              labels:
                description: Trusted labels for the group's Nodes
                nullable: true
                type: object
                x-kubernetes-preserve-unknown-fields: true
              machine_labels:
                description: "Takes the group's machines from Cluster API: the Machines that have all of these labels. `{}` takes every worker"
                nullable: true
                type: object
                x-kubernetes-preserve-unknown-fields: true
              match:
                description: "With `cloud`: facts about an instance that must all match. The facts are `network`, `zone`, `instance_type` and those on the cloud's page"
                nullable: true
                type: object
                x-kubernetes-preserve-unknown-fields: true
              node_name:
                description: "How Nodes are named. With `cloud`: `name` (the name that the cloud controller manager expects), `instance_id` or `address`. With the inventory: `name`, `short_hostname` or `fqdn`. Default: `name`"
                nullable: true
                type: string
              priority:
                description: "A new machine goes into the matching group with the highest priority. A tie refuses it. Default: `0`"
                nullable: true
                type: integer
              startup_taints:
                description: >-
                  Like `taints`, but set only when the kubelet creates its Node. Another
                  component must remove them
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
              taints:
                description: >-
                  Taints for the group's Nodes, as `KEY=VALUE:EFFECT`. They need
                  `kubernetes.webhooks`
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
              tpm:
                description: "Whether machines must attest with a TPM. See TPMs. Default: `off`"
                enum:
                - "off"
                - optional
                - required
                nullable: true
                type: string
              waive_callback:
                description: "Admits the group's machines with no callback. It needs `tpm: required`. Default: `false`"
                nullable: true
                type: boolean
              zone_label:
                description: "`false` omits the trusted label `zone`, so that cluster-autoscaler can balance node groups across zones. Default: `true`"
                nullable: true
                type: boolean
            type: object
            x-kubernetes-preserve-unknown-fields: true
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
          spec:
            properties:
              address:
                description: >-
                  The address at which the machine is called back, or a list with one address of
                  each family
                x-kubernetes-preserve-unknown-fields: true
              callback_address:
                description: >-
                  Where the machine's callback port is forwarded from, as IP or IP:PORT. It needs
                  an endorsement_key
                nullable: true
                type: string
              endorsement_key:
                description: The hash of the TPM's endorsement key, as `nodeproof-agent tpm` prints it
                nullable: true
                type: string
              extra_addresses:
                description: More addresses that the Node may have. They are certified, and never called back
                x-kubernetes-preserve-unknown-fields: true
              group:
                description: The name of the machine's group
                nullable: true
                type: string
              hostname:
                description: The machine's host name, if it is not the object's name
                nullable: true
                type: string
              provider_id:
                description: The provider ID of the machine's Node
                nullable: true
                type: string
              subnet:
                description: >-
                  In place of an address, the subnet of the machine's DHCP leases. It needs an
                  endorsement_key
                nullable: true
                type: string
            required:
            - group
            type: object
            x-kubernetes-preserve-unknown-fields: true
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
