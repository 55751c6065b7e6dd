//! The parts of a Node object that nodeproof reads and writes.

use std::collections::BTreeMap;

use jiff::Timestamp;
use nodeproof_protocol::NodeName;

use crate::Taint;

pub const ANNOTATION_PREFIX: &str = "nodeproof.io/";

/// This annotation marks a Node that nodeproof cordoned, so that nodeproof never uncordons a Node
/// that someone else cordoned.
pub const CORDONED: &str = "nodeproof.io/cordoned";

/// The mutating webhook sets this annotation on a new Node, with the taints that it added as the
/// value. An admission policy refuses a new Node without the annotation.
pub const REVIEWED: &str = "nodeproof.io/reviewed";

/// Holds the metadata of an existing Node object.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodeMetadata {
    pub name: NodeName,
    pub uid: String,
    pub created_at: Timestamp,
    pub finalizers: Vec<String>,
    pub labels: BTreeMap<String, String>,
    /// Only the annotations that start with `ANNOTATION_PREFIX` are kept.
    pub annotations: BTreeMap<String, String>,
}

/// Maps each key to the value to set, or to `None` to remove the key.
pub type Edits = BTreeMap<String, Option<String>>;

/// Lists the taints to add to a Node and to remove from it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct TaintEdits {
    pub add: Vec<Taint>,
    pub remove: Vec<Taint>,
}

impl NodeMetadata {
    /// Returns the taints that the webhook added when the Node was created, or `None` if the
    /// webhook did not see the Node.
    pub fn first_taints(&self) -> Option<Vec<Taint>> {
        let given = self.annotations.get(REVIEWED)?;
        Some(given.split(',').filter_map(|text| text.parse().ok()).collect())
    }

    pub fn is_cordoned_by_us(&self) -> bool {
        self.annotations.contains_key(CORDONED)
    }
}
