# Run these tests with `promtool test rules alerts-test.yaml`.
# Each alert must be silent after 20 minutes, even with a short storm, and must fire after an hour.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - series: 'up{job="nodeproof",instance="a"}'
        values: '1x20 0x60'
    alert_rule_test:
      - {alertname: NodeproofDown, eval_time: 20m, exp_alerts: []}
      - alertname: NodeproofDown
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No verifier is up, so no node can join or renew.
  - interval: 1m
    input_series:
      - series: 'up{job="nodeproof",instance="a"}'
        values: '1x20 0x60'
    alert_rule_test:
      - {alertname: NodeproofReplicaDown, eval_time: 20m, exp_alerts: []}
      - alertname: NodeproofReplicaDown
        eval_time: 1h
        exp_alerts:
          - exp_labels: {job: nodeproof, instance: a, severity: warning}
            exp_annotations:
              summary: A verifier is down. Its host's API server lets no new Node register.
  - interval: 1m
    input_series:
      - series: 'nodeproof_refusals_total{instance="a",reason="cloud_unavailable"}'
        values: '0 0 1x18 2+1x60'
    alert_rule_test:
      - {alertname: NodeproofCannotFinishJoins, eval_time: 20m, exp_alerts: []}
      - alertname: NodeproofCannotFinishJoins
        eval_time: 1h
        exp_alerts:
          - exp_labels: {instance: a, reason: cloud_unavailable, severity: critical}
            exp_annotations:
              summary: Joins fail on the verifier or its cloud. Run nodeproof check.
  - interval: 1m
    input_series:
      - series: 'nodeproof_refusals_total{instance="a",reason="rate_limited"}'
        values: '0 0 5000x18 5100+100x60'
    alert_rule_test:
      - {alertname: NodeproofOverloaded, eval_time: 20m, exp_alerts: []}
      - alertname: NodeproofOverloaded
        eval_time: 1h
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: Callers keep meeting a limit. Run nodeproof audit query --since 1h --reason rate_limited.
  - interval: 1m
    input_series:
      - series: 'nodeproof_refusals_total{instance="a",reason="identity_conflict"}'
        values: '0x55 1x20'
    alert_rule_test:
      - {alertname: NodeproofSuspiciousJoin, eval_time: 20m, exp_alerts: []}
      - alertname: NodeproofSuspiciousJoin
        eval_time: 1h
        exp_alerts:
          - exp_labels: {reason: identity_conflict, severity: warning}
            exp_annotations:
              summary: A join was refused for a reason that can mean an attack. Run nodeproof audit report.
  - interval: 1m
    input_series:
      - series: 'nodeproof_reviews_total{instance="a",gate="request",verdict="denied"}'
        values: '0 0 3x18 4+1x60'
    alert_rule_test:
      - {alertname: NodeproofDenying, eval_time: 20m, exp_alerts: []}
      - alertname: NodeproofDenying
        eval_time: 1h
        exp_alerts:
          - exp_labels: {gate: request, severity: warning}
            exp_annotations:
              summary: A node keeps being denied. Run nodeproof audit query --since 1h --event denied.
  - interval: 1m
    input_series:
      - series: 'nodeproof_config_ok{instance="a"}'
        values: '1x20 0x60'
    alert_rule_test:
      - {alertname: NodeproofConfigRejected, eval_time: 20m, exp_alerts: []}
      - alertname: NodeproofConfigRejected
        eval_time: 1h
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: A changed config was rejected, and the last good one is in use. See the verifier's log.
  - interval: 1m
    input_series:
      - series: 'nodeproof_inventory_ok{instance="a"}'
        values: '1x20 0x60'
    alert_rule_test:
      - {alertname: NodeproofInventoryBroken, eval_time: 20m, exp_alerts: []}
      - alertname: NodeproofInventoryBroken
        eval_time: 1h
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: The inventory has an error, and the last good one is in use. Run nodeproof check.
  - interval: 1m
    input_series:
      - series: 'nodeproof_audit_task_ok{instance="a",task="archive"}'
        values: '1x20 0x60'
    alert_rule_test:
      - {alertname: NodeproofAuditTaskFailing, eval_time: 20m, exp_alerts: []}
      - alertname: NodeproofAuditTaskFailing
        eval_time: 1h
        exp_alerts:
          - exp_labels: {instance: a, task: archive, severity: warning}
            exp_annotations:
              summary: A copy of the audit log is falling behind. The verifier's log says why.
  - interval: 1m
    input_series:
      - series: 'nodeproof_ca_expiry_timestamp_seconds{instance="a",ca="join"}'
        values: '7778000x80'
    alert_rule_test:
      - {alertname: NodeproofCaExpiring, eval_time: 20m, exp_alerts: []}
      - alertname: NodeproofCaExpiring
        eval_time: 1h
        exp_alerts:
          - exp_labels: {ca: join, severity: warning}
            exp_annotations:
              summary: A CA, or the verifier's kubeconfig, ends within 90 days. Replace it.
  - interval: 1m
    input_series:
      - series: 'nodeproof_protection_ok{instance="a",protection="reads"}'
        values: '1 0 0 1x18 0x60'
    alert_rule_test:
      - {alertname: NodeproofProtectionOff, eval_time: 20m, exp_alerts: []}
      - alertname: NodeproofProtectionOff
        eval_time: 1h
        exp_alerts:
          - exp_labels: {protection: reads, severity: critical}
            exp_annotations:
              summary: An API server lacks a protection that the config asks for. Run nodeproof check.
  - interval: 1m
    input_series:
      - series: 'nodeproof_removals_held{instance="a"}'
        values: '0 3 0x19 3x60'
    alert_rule_test:
      - {alertname: NodeproofRemovalsHeld, eval_time: 20m, exp_alerts: []}
      - alertname: NodeproofRemovalsHeld
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Many machines went missing from their provider, and keep their access. Run nodeproof check.

  - interval: 1m
    input_series:
      - {series: 'nodeproof_attested_nodes{instance="a", state="bad"}', values: '0x9 1x60'}
      - {series: 'nodeproof_attested_nodes{instance="a", state="stale"}', values: '1x5 0x9 1x60'}
      - {series: 'nodeproof_attestation_held{instance="a"}', values: '0 3 0x19 3x60'}
    alert_rule_test:
      - {alertname: NodeproofAttestationFailed, eval_time: 5m, exp_alerts: []}
      - {alertname: NodeproofAttestationStale, eval_time: 20m, exp_alerts: []}
      - {alertname: NodeproofAttestationHeld, eval_time: 20m, exp_alerts: []}
      - alertname: NodeproofAttestationFailed
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A machine has booted or run something that its policy does not allow. Run nodeproof status.
      - alertname: NodeproofAttestationStale
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A machine has stopped attesting. Run nodeproof status.
      - alertname: NodeproofAttestationHeld
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Too many machines fail attestation, so some are not tainted or denied. Check the policy and the network.
