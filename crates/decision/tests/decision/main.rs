//! Each test starts from a join that passes, changes one thing and asserts the exact refusal.

mod admit;
mod adopt;
mod approver;
mod chip;
mod claim;
mod deny_list;
mod departure;
mod gc;
mod history;
mod kops;
mod labels;
mod lineage;
mod locate;
mod messages;
mod node_plan;
mod recognition;
mod record;
mod replay;
mod requests;
mod signing;
mod status;
mod takeover;
mod tpm;
mod window;
mod world;
