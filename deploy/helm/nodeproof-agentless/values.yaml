image:
  # Set this to where you pushed the release's image.
  repository: localhost/nodeproof
  # An empty tag means the chart's appVersion.
  tag: ""
  pullSecrets: []

# This becomes nodeproof.yaml. Add `groups`, and the `aws`, `clouds` or `cluster_api` that they need.
config:
  cluster: kubernetes
  audit:
    stdout: true

# These files are put beside the config, by name. One named inventory.yaml is the inventory.
files: {}
# Each of these Secrets is mounted at /run/secrets/NAME.
secrets: []
# A PersistentVolumeClaim for the audit log. Without one, the log outlasts the pod only in its output.
stateClaim: ""

serviceAccountAnnotations: {}
env: []
hostNetwork: false
nodeSelector: {}
tolerations:
  - {key: node-role.kubernetes.io/control-plane, effect: NoSchedule}
resources:
  requests: {cpu: 10m, memory: 64Mi}
