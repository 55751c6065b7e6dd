# These are the admission policies for the default callback port and namespace, in `mode: enforce`.
# `nodeproof manifests` prints them for your config. They need no running verifier.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodeproof-host-ports
spec:
  failurePolicy: Fail
  matchConstraints:
    # Checking CREATE is enough, because a pod's ports cannot change. With hostNetwork, the API server
    # has turned each declared port into a hostPort before this policy runs.
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], resources: [pods], operations: [CREATE]}
  variables:
    - {name: port, expression: "3987"}
  validations:
    - expression: >-
        (object.spec.containers + object.spec.?initContainers.orValue([])).all(c,
        c.?ports.orValue([]).all(p, p.?hostPort.orValue(0) != variables.port || p.protocol != 'TCP'))
      message: hostPort 3987 is where nodeproof calls nodes back; use another port
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodeproof-host-ports
spec:
  policyName: nodeproof-host-ports
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodeproof-services
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], resources: [services, services/status], operations: [CREATE, UPDATE]}
  matchConditions:
    # It must stay possible to remove finalizers from a Service that predates this policy.
    - name: changes
      expression: oldObject == null || object.spec != oldObject.spec || object.?status != oldObject.?status
  variables:
    - {name: port, expression: "3987"}
    - name: ports
      expression: object.spec.?ports.orValue([]).filter(p, p.protocol == 'TCP')
    - name: takesAddresses
      expression: >-
        size(object.spec.?externalIPs.orValue([])) > 0 ||
        size(object.?status.?loadBalancer.?ingress.orValue([])) > 0
  validations:
    - expression: "!variables.takesAddresses || variables.ports.all(p, p.port != variables.port)"
      message: >-
        port 3987 is where nodeproof calls nodes back, so a Service with externalIPs or a load
        balancer's address must use another
      reason: Forbidden
    - expression: >-
        variables.ports.all(p, p.?nodePort.orValue(0) != variables.port) &&
        object.spec.?healthCheckNodePort.orValue(0) != variables.port
      message: nodePort 3987 is where nodeproof calls nodes back; use another port
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodeproof-services
spec:
  policyName: nodeproof-services
  validationActions: [Deny]
---
# kubeadm's bindings let controller-manager approve any node's renewal, and any name for a bootstrap
# token. kubeadm recreates deleted bindings, so this policy blocks the approval itself.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodeproof-approvals
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [certificates.k8s.io]
        apiVersions: ["*"]
        resources: [certificatesigningrequests/approval]
        operations: [UPDATE]
  matchConditions:
    - name: kubelet-signers
      expression: >-
        oldObject.spec.signerName in
        ['kubernetes.io/kube-apiserver-client-kubelet', 'kubernetes.io/kubelet-serving']
    - name: approves
      expression: object.?status.?conditions.orValue([]).exists(c, c.type == 'Approved')
    # Some operators use the serving signer for their own servers, and approve those requests
    # themselves.
    - name: for-a-machine
      expression: >-
        oldObject.spec.signerName != 'kubernetes.io/kubelet-serving' ||
        oldObject.spec.?username.orValue('').matches('^system:(node|bootstrap):')
  variables:
    - {name: trustedUsers, expression: "[]"}
  validations:
    - expression: >-
        oldObject.spec.signerName == 'kubernetes.io/kubelet-serving' &&
        request.userInfo.username in variables.trustedUsers ||
        request.userInfo.username == 'system:serviceaccount:kube-system:nodeproof' ||
        request.userInfo.groups.exists(g, g in ['nodeproof:verifiers', 'nodeproof:break-glass'])
      message: only nodeproof and the group nodeproof:break-glass may approve a kubelet's certificate
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodeproof-approvals
spec:
  policyName: nodeproof-approvals
  validationActions: [Deny]
---
# An unmodified kubelet sets neither a podCIDR nor a finalizer. With a podCIDR that covers another
# machine's address, a node could receive that machine's callback. With a finalizer, a node could keep
# its Node from being deleted.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodeproof-node-fields
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], resources: [nodes, nodes/status], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: by-a-node
      expression: request.userInfo.username.startsWith('system:node:')
  variables:
    - {name: old, expression: "oldObject == null ? dyn({}) : oldObject"}
  validations:
    - expression: object.?spec.?podCIDRs.orValue([]) == variables.old.?spec.?podCIDRs.orValue([])
      message: a node may not choose its own podCIDR
      reason: Forbidden
    - expression: >-
        object.metadata.?finalizers.orValue([]).all(f,
        f in variables.old.?metadata.?finalizers.orValue([]))
      message: a node may not add a finalizer to its Node
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodeproof-node-fields
spec:
  policyName: nodeproof-node-fields
  validationActions: [Deny]
---
# Refuses every write by a machine on the deny list, including writes with its pods' tokens.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodeproof-deny-list
spec:
  # This policy sees every write, so a missing or damaged list must not stop the cluster.
  failurePolicy: Ignore
  paramKind: {apiVersion: v1, kind: ConfigMap}
  matchConstraints:
    resourceRules:
      - {apiGroups: ["*"], apiVersions: ["*"], resources: ["*/*"], operations: ["*"]}
  variables:
    - {name: user, expression: request.userInfo.username}
    - {name: extra, expression: "request.userInfo.?extra.orValue({})"}
    # The list holds node names and certificate IDs, each with a space on both sides.
    - {name: denied, expression: "params.?data.?denied.orValue('')"}
  validations:
    - expression: >-
        !variables.user.startsWith('system:node:') ||
        !variables.denied.contains(' ' + variables.user.substring(12) + ' ') &&
        !variables.extra[?'authentication.kubernetes.io/credential-id'].orValue([]).exists(id,
        variables.denied.contains(' ' + id + ' '))
      message: "nodeproof: revoked: this node is on the deny list; see `nodeproof nodes list`"
      reason: Forbidden
    - expression: >-
        !variables.extra[?'authentication.kubernetes.io/node-name'].orValue([]).exists(name,
        variables.denied.contains(' ' + name + ' '))
      message: "nodeproof: revoked: this token's node is on the deny list; see `nodeproof nodes list`"
      reason: Forbidden
    # nodeproof triggers this rule with a dry run, to learn which list an API server has.
    - expression: >-
        request.resource.resource != 'configmaps' || request.?name.orValue('') != 'nodeproof-deny-list' ||
        object == null || !object.?data.?probe.hasValue()
      messageExpression: "'this API server has deny list ' + params.?data.?serial.orValue('0')"
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodeproof-deny-list
spec:
  policyName: nodeproof-deny-list
  paramRef: {name: nodeproof-deny-list, namespace: kube-system, parameterNotFoundAction: Allow}
  validationActions: [Deny]
