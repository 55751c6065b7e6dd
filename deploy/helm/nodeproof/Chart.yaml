apiVersion: v2
name: nodeproof
description: Issues kubelet credentials to machines that prove where they are
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.32.0-0"
