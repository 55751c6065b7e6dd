image:
  # Where you pushed the release's image. This name is the one that it has when imported on a host.
  repository: localhost/nodeproof
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# During an upgrade.
maxUnavailable: 1
# For the disruption budget.
minAvailable: 1

# nodeproof.yaml. Add `cluster`, `advertise`, `api` and `groups`. The chart sets `state_dir`,
# `join_ca`, `monitoring`, and `kubernetes.ledger` and `.namespace`.
config:
  certificates:
    # So no replica holds the cluster's CA key.
    issuer: csr
  audit:
    # A replaced host takes its log along, so ship this.
    stdout: true
  kubernetes:
    mode: audit
    webhooks: {}

# More files beside the config, by name: inventory.yaml, boot policies, a region's certificate.
# A change to the inventory needs no restart.
files: {}

# A TLS Secret with the join CA from `nodeproof init`.
joinCaSecret: nodeproof-join-ca
# Secrets to mount at /run/secrets/NAME, such as a cloud's token.
secrets: []
env: []

# Makes an empty ledger at `helm install`. Switch it off in order to run `ledger migrate`.
createLedger: true
# Lets the verifier's account list and delete pods, which only `nodes revoke --evict` does.
evict: true
# Of the API server on the pod's own host, so that a boot needs no kube-proxy.
apiPort: 6443

# The directory that you have given the API servers, as docs/revocation.md says. With it, each pod also
# runs the follower and, as root, the revoker.
authorizationDir: ""

state:
  # The audit log and its key, on each host.
  hostPath: /var/lib/nodeproof-verifier
  # Has an init container, as root, give that directory to user 65532. Without it, do that yourself.
  chown: true

probes:
  initialDelaySeconds: 0

prometheus:
  # Serves /metrics on every address, and annotates the pods.
  scrape: false
  # For the Prometheus Operator. It implies `scrape`.
  podMonitor: false
  port: 3989

serviceAccountAnnotations: {}
nodeSelector:
  node-role.kubernetes.io/control-plane: ""
resources:
  requests: {cpu: 100m, memory: 128Mi}
