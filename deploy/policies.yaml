# The admission policies, for the default callback port and namespace, in `mode: enforce`.
# `nodeproof manifests` prints them for your config. They need no running verifier.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodeproof-host-ports
spec:
  failurePolicy: Fail
  matchConstraints:
    # A pod's ports cannot change. With hostNetwork, each declared port has become a hostPort by now.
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
    # A Service that was there first must still be able to lose its finalizers.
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
# token. kubeadm makes them again when they are deleted, so this stops the approval itself.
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
  validations:
    - expression: >-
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
