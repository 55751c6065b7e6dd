title: nodeproof verifier
stage: GA
includedPermissions:
  - compute.instances.get
  - compute.instances.list
  # The next two are needed only if a group matches on `instance_group`.
  - compute.instanceGroupManagers.get
  - compute.instanceGroupManagers.list
  # This is needed only for TPM attestation or for kOps nodes.
  - compute.instances.getShieldedInstanceIdentity
