//! Tests in the lab. They need root and the programs that `tests/run` installs.

mod admission;
mod approver;
mod audit;
mod aws;
mod builds;
mod clouds;
mod cluster;
mod crashes;
mod deploy;
mod doctor;
mod ec2;
mod faults;
mod issuers;
mod kops;
mod labels;
mod load;
mod model;
mod network;
mod proxies;
mod renewal;
mod replicas;
mod revocation;
mod rollout;
mod tpm;
mod tpm_attacks;
