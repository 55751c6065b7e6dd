variable "control_plane_role" {
  description = "The name of the IAM role that the verifiers run as"
  type        = string
}

variable "control_plane_security_group" {
  description = "The ID of the verifiers' security group"
  type        = string
}

variable "node_security_group" {
  description = "The ID of the nodes' security group"
  type        = string
}

variable "groups_match_on_role" {
  description = "Set to true if a group in nodeproof.yaml selects instances by `role`. Grants iam:GetInstanceProfile"
  type        = bool
  default     = false
}

variable "groups_use_tpm" {
  description = "Set to true if a group in nodeproof.yaml trusts the TPM endorsement keys that EC2 reports. Grants ec2:GetInstanceTpmEkPub"
  type        = bool
  default     = false
}

variable "cluster_ca_key_arn" {
  description = "The ARN of the KMS key that signs kubelet certificates, if nodeproof.yaml sets `cluster_ca.aws_kms`. Grants kms:Sign on that key"
  type        = string
  default     = ""
}

variable "assume_role_arns" {
  description = "The ARNs of the roles that nodeproof.yaml names in `assume_role`, which the verifiers may then assume. Each of these roles must trust the control plane's role"
  type        = list(string)
  default     = []
}

variable "audit_bucket" {
  description = "The name of the S3 bucket in which the verifiers archive the audit log, if nodeproof.yaml sets `audit.archive`"
  type        = string
  default     = ""
}

variable "join_port" {
  description = "The TCP port on which the verifiers accept joins. It must match the port of `listen` in nodeproof.yaml"
  type        = number
  default     = 3988
}

variable "callback_port" {
  description = "The TCP port on which the verifiers connect back to a joining node. It must match `callback.port` in nodeproof.yaml"
  type        = number
  default     = 3987
}
