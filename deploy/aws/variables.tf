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
  description = "Whether a group in nodeproof.yaml has `role`"
  type        = bool
  default     = false
}

variable "groups_use_tpm" {
  description = "Whether a group trusts the endorsement keys that EC2 reports"
  type        = bool
  default     = false
}

variable "cluster_ca_key_arn" {
  description = "For `cluster_ca.aws_kms`"
  type        = string
  default     = ""
}

variable "assume_role_arns" {
  description = "For `assume_role`. Each of these roles must trust the control plane's role"
  type        = list(string)
  default     = []
}

variable "audit_bucket" {
  description = "For `audit.archive`: the bucket's name"
  type        = string
  default     = ""
}

variable "join_port" {
  description = "Of `listen`"
  type        = number
  default     = 3988
}

variable "callback_port" {
  description = "`callback.port`"
  type        = number
  default     = 3987
}
