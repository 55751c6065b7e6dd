image:
  # Set this to where you pushed the release's image. The default is the name that the image gets when
  # you import it on a host.
  repository: localhost/nodeproof
  # An empty tag means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# This many verifiers may be down at once during an upgrade.
maxUnavailable: 1
# The PodDisruptionBudget keeps this many verifiers running.
minAvailable: 1

# This becomes nodeproof.yaml. Add `cluster`, `advertise`, `api`, and either `groups` or
# `kubernetes.resources`. The pods restart only for keys that cannot be reloaded. The chart sets
# `state_dir`, `join_ca`, `monitoring`, `kubernetes.ledger` and `kubernetes.namespace`.
config:
  certificates:
    # With `csr`, no replica holds the cluster's CA key.
    issuer: csr
  audit:
    # The cluster keeps only the newest records, so ship the pod's output.
    stdout: true
  kubernetes:
    mode: audit
    webhooks: {}

# These files are placed beside the config, by name: for example inventory.yaml, boot policies or a
# region's certificate.
files: {}

# This names a TLS Secret that holds the join CA from `nodeproof init`.
joinCaSecret: nodeproof-join-ca
# With this, the release holds the admission policies and the webhooks. It is the certificate, in PEM, of
# the CA in `config.kubernetes.webhooks.ca_secret`, or else of the join CA. It is public.
caCert: ""
# Set this if no control-plane host is yours. The verifiers then run on the nodes that `nodeSelector`
# names, and the release holds the admission policies but no webhooks.
managed: false
# These Secrets, such as a cloud's token, are mounted at /run/secrets/NAME.
secrets: []
env: []

# Creates an empty ledger at `helm install`. Turn this off if you will run `ledger migrate`.
createLedger: true
# Lets the verifier's account list and delete pods, which only `nodes revoke --evict` does.
evict: true
# This is the port of the API server on the pod's own host. The pod connects there directly, so that it
# can start without kube-proxy.
apiPort: 6443

# Set this to the directory of the API servers' authorization config (see docs/revocation.md). Each pod
# then also runs the follower and, as root, the revoker.
authorizationDir: ""

state:
  # This directory on each host holds the audit log and its key.
  hostPath: /var/lib/nodeproof-verifier
  # Runs an init container as root that makes user 65532 the directory's owner. If you turn this off,
  # change the owner yourself.
  chown: true

probes:
  initialDelaySeconds: 0

prometheus:
  # Serves /metrics on every address, and annotates the pods.
  scrape: false
  # Creates a PodMonitor for the Prometheus Operator. This implies `scrape`.
  podMonitor: false
  port: 3989

serviceAccountAnnotations: {}
nodeSelector:
  node-role.kubernetes.io/control-plane: ""
resources:
  requests: {cpu: 100m, memory: 128Mi}
