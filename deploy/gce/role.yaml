title: nodeproof verifier
stage: GA
includedPermissions:
  - compute.instances.get
  - compute.instances.list
  # Only for a group that matches on `instance_group`.
  - compute.instanceGroupManagers.get
  - compute.instanceGroupManagers.list
  # Only for a TPM, or for stock kOps nodes.
  - compute.instances.getShieldedInstanceIdentity
