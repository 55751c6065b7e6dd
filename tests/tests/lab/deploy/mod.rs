//! These tests run or check each part of `deploy/` and `packaging/` with its own tool.

mod aws;
mod helm;
mod kubeadm;
mod monitoring;
mod packages;
mod quickstart;
mod userdata;
