# Grants the verifier its IAM permissions, and opens the firewall for joins and callbacks.

terraform {
  required_providers {
    aws = { source = "hashicorp/aws", version = ">= 5.0" }
  }
}

data "aws_caller_identity" "own" {}
data "aws_partition" "own" {}

locals {
  partition = data.aws_partition.own.partition
  account   = data.aws_caller_identity.own.account_id
  archive   = [for name in compact([var.audit_bucket]) : "arn:${local.partition}:s3:::${name}"]
  statements = [
    # EC2 cannot limit DescribeInstances to some instances.
    { Action = ["ec2:DescribeInstances"], Resource = ["*"] },
    { Action = ["iam:GetInstanceProfile"], Resource = var.groups_match_on_role ? ["arn:${local.partition}:iam::${local.account}:instance-profile/*"] : [] },
    { Action = ["ec2:GetInstanceTpmEkPub"], Resource = var.groups_use_tpm ? ["arn:${local.partition}:ec2:*:${local.account}:instance/*"] : [] },
    { Action = ["kms:Sign"], Resource = compact([var.cluster_ca_key_arn]) },
    { Action = ["sts:AssumeRole"], Resource = var.assume_role_arns },
    { Action = ["s3:ListBucket", "s3:GetBucketObjectLockConfiguration"], Resource = local.archive },
    { Action = ["s3:GetObject", "s3:PutObject", "s3:PutObjectRetention"], Resource = [for bucket in local.archive : "${bucket}/*"] },
  ]
}

resource "aws_iam_role_policy" "verifier" {
  name = "nodeproof"
  role = var.control_plane_role
  policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [for one in local.statements : merge(one, { Effect = "Allow" }) if length(one.Resource) > 0]
  })
}

resource "aws_vpc_security_group_ingress_rule" "join" {
  description                  = "nodeproof: lets nodes connect to the verifiers to join"
  security_group_id            = var.control_plane_security_group
  referenced_security_group_id = var.node_security_group
  ip_protocol                  = "tcp"
  from_port                    = var.join_port
  to_port                      = var.join_port
}

resource "aws_vpc_security_group_ingress_rule" "callback" {
  description                  = "nodeproof: lets verifiers connect back to a joining node to check its address"
  security_group_id            = var.node_security_group
  referenced_security_group_id = var.control_plane_security_group
  ip_protocol                  = "tcp"
  from_port                    = var.callback_port
  to_port                      = var.callback_port
}
