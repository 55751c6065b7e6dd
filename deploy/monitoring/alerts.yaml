# These alerts expect the scrape job to be named nodeproof.
groups:
  - name: nodeproof
    rules:
      - alert: NodeproofDown
        expr: absent(up{job="nodeproof"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No verifier is up, so no node can join or renew.
      - alert: NodeproofReplicaDown
        expr: up{job="nodeproof"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A verifier is down. Its host's API server lets no new Node register.
      - alert: NodeproofProtectionOff
        expr: min by (protection) (nodeproof_protection_ok) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: An API server lacks a protection that the config asks for. Run nodeproof check.
      - alert: NodeproofRemovalsHeld
        expr: max(nodeproof_removals_held) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Many machines went missing from their provider, and keep their access. Run nodeproof check.
      - alert: NodeproofAttestationFailed
        expr: max(nodeproof_attested_nodes{state="bad"}) > 0
        labels: {severity: critical}
        annotations:
          summary: A machine has booted or run something that its policy does not allow. Run nodeproof status.
      - alert: NodeproofAttestationStale
        expr: max(nodeproof_attested_nodes{state="stale"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A machine has stopped attesting. Run nodeproof status.
      - alert: NodeproofAttestationHeld
        expr: max(nodeproof_attestation_held) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Too many machines fail attestation, so some are not tainted or denied. Check the policy and the network.
      - alert: NodeproofCannotFinishJoins
        expr: sum by (instance, reason) (rate(nodeproof_refusals_total{reason=~"unavailable|cloud_unavailable"}[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Joins fail on the verifier or its cloud. Run nodeproof check.
      - alert: NodeproofOverloaded
        expr: sum by (instance) (rate(nodeproof_refusals_total{reason="rate_limited"}[5m])) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Callers keep meeting a limit. Run nodeproof audit query --since 1h --reason rate_limited.
      - alert: NodeproofSuspiciousJoin
        expr: sum by (reason) (increase(nodeproof_refusals_total{reason=~"identity_conflict|callback_mismatch|callback_intercepted|revoked|tpm_untrusted|tpm_policy"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A join was refused for a reason that can mean an attack. Run nodeproof audit report.
      - alert: NodeproofDenying
        expr: sum by (gate) (rate(nodeproof_reviews_total{verdict="denied"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A node keeps being denied. Run nodeproof audit query --since 1h --event denied.
      - alert: NodeproofInventoryBroken
        expr: nodeproof_inventory_ok == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The inventory has an error, and the last good one is in use. Run nodeproof check.
      - alert: NodeproofConfigRejected
        expr: nodeproof_config_ok == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A changed config was rejected, and the last good one is in use. See the verifier's log.
      - alert: NodeproofAuditTaskFailing
        expr: nodeproof_audit_task_ok == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A copy of the audit log is falling behind. The verifier's log says why.
      - alert: NodeproofCaExpiring
        expr: min by (ca) (nodeproof_ca_expiry_timestamp_seconds) - time() < 90 * 86400
        labels: {severity: warning}
        annotations:
          summary: A CA, or the verifier's kubeconfig, ends within 90 days. Replace it.
