//! Alibaba Cloud ECS. `docs/clouds/alibaba.md` describes the claim's format and what a join proves.

mod credentials;
mod document;
pub mod lookup;
mod signing;

use nodeproof_evidence::alibaba::{IdentityDocument, METADATA, NAME, read_metadata};
