apiVersion: v2
name: nodeproof-agentless
description: Approves kubelets' serving certificates by what the cloud or the inventory reports
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.32.0-0"
