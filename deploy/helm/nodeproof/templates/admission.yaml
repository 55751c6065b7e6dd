{{- /* A test compares this file with the output of `nodeproof manifests`. */}}
{{- if include "nodeproof.holdsAdmission" . }}
{{- $config := include "nodeproof.config" . | fromYaml }}
{{- $kubernetes := $config.kubernetes }}
{{- $enforces := ne ($kubernetes.mode | default "enforce") "audit" }}
{{- $trusted := include "nodeproof.list" $kubernetes.trusted_users }}
{{- $version := "admissionregistration.k8s.io/v1" }}

{{- $text := .Files.Get "policies.yaml" | replace "3987" (dig "callback" "port" 3987 $config | int | toString) }}
{{- $objects := list }}
{{- range $text | replace "serviceaccount:kube-system:" (printf "serviceaccount:%s:" .Release.Namespace) | splitList "\n---\n" }}
{{- $objects = append $objects (fromYaml .) }}
{{- end }}

{{- if hasKey $kubernetes "webhooks" }}
{{- $user := "request.userInfo.username" }}
{{- $name := "object.metadata.?name.orValue('')" }}
{{- $tests := list }}
{{- range include "nodeproof.list" $kubernetes.control_plane_nodes | fromJsonArray }}
{{- $tests = append $tests (printf (hasSuffix "*" . | ternary "%s.startsWith('%s')" "%s == '%s'") $name (trimSuffix "*" . | lower)) }}
{{- end }}
{{- $gated := dict "name" "gated" "expression" (printf "!('nodeproof:break-glass' in request.userInfo.groups) && !(%s in %s) && !((%s) && (%s == 'system:node:' + %s || !%s.startsWith('system:node:')))" $user $trusted (join " || " $tests | default "false") $user $name $user) }}
{{- $reviewed := "'nodeproof.io/reviewed' in object.metadata.?annotations.orValue({})" }}
{{- $address := $kubernetes.webhooks.address | default $kubernetes.webhooks.listen | default "127.0.0.1:3990" | toString }}
{{- if not (regexMatch "^(\\[.*\\]|[^:]+):[0-9]+$" $address) }}
{{- fail "write config.kubernetes.webhooks.address, or else listen, as ADDRESS:PORT" }}
{{- end }}
{{- $ca := printf "%s\n" (.Values.caCert | replace "\r" "" | trim) | b64enc }}
{{- $common := "admissionReviewVersions: [v1], sideEffects: NoneOnDryRun, timeoutSeconds: 10" }}
{{- $own := printf `
- kind: ValidatingAdmissionPolicy
  metadata: {name: nodeproof-registration}
  spec:
    failurePolicy: Fail
    paramKind: {apiVersion: %[1]s, kind: MutatingWebhookConfiguration}
    matchConstraints:
      resourceRules: [{apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [CREATE]}]
    matchConditions: [%[2]s]
    validations:
      - {expression: %[3]q, message: "no nodeproof verifier has answered, so no new Node can register now", reason: Forbidden}
- kind: ValidatingAdmissionPolicyBinding
  metadata: {name: nodeproof-registration}
  spec:
    policyName: nodeproof-registration
    paramRef: {name: nodeproof, parameterNotFoundAction: Allow}
    validationActions: [Deny]
- kind: MutatingWebhookConfiguration
  metadata: {name: nodeproof}
  webhooks:
    - {name: nodes.nodeproof.io, %[4]s, failurePolicy: Ignore,
       clientConfig: {url: "https://%[5]s/v1/nodes/mutate", caBundle: %[6]s},
       rules: [{apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [CREATE]}],
       matchConditions: [%[2]s]}
    - {name: requests.nodeproof.io, %[4]s, failurePolicy: Ignore,
       clientConfig: {url: "https://%[5]s/v1/requests/mutate", caBundle: %[6]s},
       rules: [{apiGroups: [certificates.k8s.io], apiVersions: [v1], resources: [certificatesigningrequests], operations: [CREATE]}],
       matchConditions: [{name: kubelet-signers, expression: 'object.spec.signerName in ["kubernetes.io/kube-apiserver-client-kubelet","kubernetes.io/kubelet-serving"]'}]}
- kind: ValidatingWebhookConfiguration
  metadata: {name: nodeproof}
  webhooks:
    - {name: nodes.nodeproof.io, %[4]s, failurePolicy: %[7]s,
       clientConfig: {url: "https://%[5]s/v1/nodes/validate", caBundle: %[6]s},
       rules: [{apiGroups: [""], apiVersions: [v1], resources: [nodes, nodes/status], operations: [CREATE, UPDATE]}],
       matchConditions: [%[2]s,
         {name: changes, expression: "oldObject == null || object.spec.?providerID != oldObject.spec.?providerID || !object.status.?addresses.orValue([]).all(a, a in oldObject.status.?addresses.orValue([]))"},
         {name: reviewed, expression: "oldObject != null || %[3]s"}]}
` $version (toJson $gated) $reviewed $common $address $ca ($enforces | ternary "Fail" "Ignore") }}
{{- $objects = concat $objects (fromYamlArray $own) }}
{{- end }}

{{- range $objects }}
{{- $_ := set . "apiVersion" $version }}
{{- $_ := set .metadata "labels" (dict "app.kubernetes.io/part-of" "nodeproof") }}
{{- /* An API server may never again watch the parameters of a policy that was deleted. Without the webhooks, these two block only revoked machines. */}}
{{- if has .metadata.name (list "nodeproof-deny-list" "nodeproof-registration") }}
{{- $_ := set .metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
{{- end }}
{{- if and (not $enforces) (has (dig "spec" "policyName" "" .) (list "nodeproof-approvals" "nodeproof-node-fields" "nodeproof-registration")) }}
{{- $_ := set .spec "validationActions" (list "Warn" "Audit") }}
{{- end }}
{{- if and (eq .kind "ValidatingAdmissionPolicy") (eq .metadata.name "nodeproof-approvals") }}
{{- $_ := set (first .spec.variables) "expression" $trusted }}
{{- end }}
---
{{ toYaml . }}
{{- end }}
{{- else if .Release.IsUpgrade }}
{{- $policy := lookup "admissionregistration.k8s.io/v1" "ValidatingAdmissionPolicy" "" "nodeproof-approvals" }}
{{- if eq (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $policy) .Release.Name }}
{{- fail "this upgrade would delete the policies and the webhooks. Give caCert again, or --reuse-values" }}
{{- end }}
{{- end }}
