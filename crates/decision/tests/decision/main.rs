//! Each test starts from a join that passes, changes one thing and asserts the exact refusal.

mod admit;
mod adopt;
mod chip;
mod claim;
mod gate;
mod labels;
mod locate;
mod record;
mod replay;
mod signing;
mod stock;
mod tpm;
mod words;
mod world;
