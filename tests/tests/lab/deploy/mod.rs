//! These tests run or check each part of `deploy/` and `packaging/` with its own tool.

mod aws;
mod by_hand;
mod helm;
mod install;
mod kubeadm;
mod monitoring;
mod packages;

mod userdata;
