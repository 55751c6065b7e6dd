# With `issuer: token`, RBAC lets the verifier create and delete any Secret in kube-system, which is as
# powerful as cluster-admin. This policy limits the verifier to its own bootstrap tokens, and affects no
# other user.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodeproof-tokens
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], resources: [secrets], operations: [CREATE, DELETE]}
  matchConditions:
    - name: by-a-verifier
      expression: >-
        request.userInfo.username == 'system:serviceaccount:kube-system:nodeproof' ||
        'nodeproof:verifiers' in request.userInfo.?groups.orValue([])
  variables:
    - {name: secret, expression: "request.operation == 'DELETE' ? oldObject : object"}
  validations:
    # The last value is system:bootstrappers:nodeproof, in Base64.
    - expression: >-
        variables.secret.type == 'bootstrap.kubernetes.io/token' &&
        variables.secret.metadata.name.startsWith('bootstrap-token-') &&
        !has(variables.secret.metadata.finalizers) &&
        !variables.secret.?data[?'usage-bootstrap-signing'].hasValue() &&
        variables.secret.?data[?'auth-extra-groups'].orValue('') == 'c3lzdGVtOmJvb3RzdHJhcHBlcnM6bm9kZXByb29m'
      message: a nodeproof verifier may create and delete only bootstrap tokens of its own
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodeproof-tokens
spec:
  policyName: nodeproof-tokens
  validationActions: [Deny]
