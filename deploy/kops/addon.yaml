# Runs nodeproof beside kops-controller on each control-plane node. docs/kops.md has the steps. Set each
# image to where you pushed the release's image.
apiVersion: v1
kind: ConfigMap
metadata:
  name: nodeproof-redirect
  namespace: kube-system
data:
  # nft loads this file in one transaction, so reloading it leaves no gap. Connections from the host to
  # itself are not redirected, which is how nodeproof reaches kops-controller.
  redirect.nft: |
    table inet nodeproof
    delete table inet nodeproof
    table inet nodeproof {
      chain bootstrap {
        type nat hook prerouting priority dstnat - 10
        fib daddr type local tcp dport 3988 redirect to :3979
      }
    }
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nodeproof
  namespace: kube-system
spec:
  selector:
    matchLabels: {k8s-app: nodeproof}
  template:
    metadata:
      labels: {k8s-app: nodeproof}
    spec:
      serviceAccountName: nodeproof
      priorityClassName: system-cluster-critical
      hostNetwork: true
      dnsPolicy: Default
      securityContext:
        fsGroup: 10011
        # Without this, SELinux would deny the pod access to the host's directories.
        seLinuxOptions: {type: spc_t, level: s0}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: node-role.kubernetes.io/control-plane, operator: Exists}
                  - {key: kops.k8s.io/kops-controller-pki, operator: Exists}
      tolerations:
        - operator: Exists
      initContainers:
        # The rule outlives the pod, so that nodes wait while nodeproof is down and cannot bypass it.
        - name: redirect
          image: nodeproof
          command: [nft, -f, /etc/redirect/redirect.nft]
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [NET_ADMIN]}
          volumeMounts:
            - {name: redirect, mountPath: /etc/redirect, readOnly: true}
        - name: chown
          image: nodeproof
          command: [chown, "10011", /state]
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: state, mountPath: /state}
      containers:
        - name: nodeproof
          image: nodeproof
          command: [nodeproof, serve]
          env:
            - {name: NODEPROOF_CONFIG, value: /etc/nodeproof/nodeproof.yaml}
            # The pod uses this host's API server, so that it can start without kube-proxy or a CNI
            # plugin.
            - {name: KUBERNETES_SERVICE_HOST, value: 127.0.0.1}
          # If kops-controller has a cloud token or S3_* variables, put the same in this Secret.
          envFrom:
            - secretRef: {name: nodeproof-env, optional: true}
          securityContext:
            # This is kops-controller's user. No other user may read the controller's keys.
            runAsUser: 10011
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          readinessProbe:
            httpGet: {scheme: HTTPS, host: 127.0.0.1, port: 3978, path: /readyz}
          resources:
            requests: {cpu: 50m, memory: 64Mi}
          volumeMounts:
            - {name: config, mountPath: /etc/nodeproof, readOnly: true}
            - {name: state, mountPath: /etc/nodeproof/state}
            - {name: pki, mountPath: /etc/kubernetes/kops-controller, readOnly: true}
      volumes:
        - {name: redirect, configMap: {name: nodeproof-redirect}}
        - {name: config, secret: {secretName: nodeproof, defaultMode: 0440}}
        - {name: pki, hostPath: {path: /etc/kubernetes/kops-controller, type: Directory}}
        - {name: state, hostPath: {path: /var/lib/nodeproof-verifier, type: DirectoryOrCreate}}
