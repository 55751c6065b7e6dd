# Put this file in /etc/kubernetes/manifests to run the verifier as a static pod, which starts without
# an API server. First create its directories as docs/install.md says, owned by user 65532.
apiVersion: v1
kind: Pod
metadata:
  name: nodeproof
  namespace: kube-system
  labels: {app.kubernetes.io/name: nodeproof}
spec:
  priorityClassName: system-node-critical
  hostNetwork: true
  dnsPolicy: Default
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: nodeproof
      image: localhost/nodeproof:0.1.0
      args: [serve]
      securityContext:
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      # There is no liveness probe, because a flood on this port must not restart the verifier.
      readinessProbe:
        httpGet: {scheme: HTTPS, host: 127.0.0.1, port: 3988, path: /readyz}
        periodSeconds: 5
        timeoutSeconds: 5
      resources:
        requests: {cpu: 100m, memory: 128Mi}
      volumeMounts:
        - {name: config, mountPath: /etc/nodeproof, readOnly: true}
        - {name: state, mountPath: /var/lib/nodeproof-verifier}
  volumes:
    - {name: config, hostPath: {path: /etc/nodeproof, type: Directory}}
    - {name: state, hostPath: {path: /var/lib/nodeproof-verifier, type: Directory}}
