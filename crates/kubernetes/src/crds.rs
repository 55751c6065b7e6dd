//! The definitions of the custom resources. `deploy/crds.yaml` is generated from this file.

#![expect(clippy::duplicated_attributes, reason = "each printer column names its type")]

use kube::{CustomResource, CustomResourceExt};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

// Every object of the ledger has these fields. A doc comment here would describe each `spec`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Header {
    pub format_version: i64,
    /// This ID is new at each write, so that each write changes the resourceVersion.
    #[serde(default)]
    pub write: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "nodeproof.io",
    version = "v1",
    kind = "NodeIdentity",
    plural = "nodeidentities",
    shortname = "nid",
    doc = "What nodeproof knows of one machine. Change it with `nodeproof nodes`.",
    selectable = ".spec.node",
    selectable = ".spec.state",
    printcolumn(name = "Node", type_ = "string", json_path = ".spec.node"),
    printcolumn(name = "State", type_ = "string", json_path = ".spec.state"),
    printcolumn(name = "Group", type_ = "string", json_path = ".spec.record.pin.group"),
    printcolumn(name = "Address", type_ = "string", json_path = ".spec.record.pin.address"),
    printcolumn(
        name = "Certified until",
        type_ = "string",
        json_path = ".spec.record.certified_until"
    ),
    printcolumn(name = "Renewed", type_ = "date", json_path = ".spec.record.pin.renewed_at"),
    printcolumn(name = "TPM", type_ = "string", json_path = ".spec.record.pin.tpm.trust"),
    printcolumn(
        name = "Agent",
        type_ = "string",
        json_path = ".spec.record.pin.profile.agent_version",
        priority = 1
    ),
    printcolumn(name = "Instance", type_ = "string", json_path = ".spec.instance", priority = 1)
)]
pub struct NodeIdentitySpec {
    #[serde(flatten)]
    pub header: Header,
    pub instance: String,
    /// The node name, copied from the record.
    #[serde(default)]
    pub node: String,
    /// The machine's state, derived from the record.
    #[serde(default)]
    pub state: String,
    #[schemars(schema_with = "any_object")]
    pub record: Value,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "nodeproof.io",
    version = "v1",
    kind = "NodeName",
    doc = "The lock on one node name, and the machine that owns it.",
    printcolumn(name = "Instance", type_ = "string", json_path = ".spec.instance"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
pub struct NodeNameSpec {
    #[serde(flatten)]
    pub header: Header,
    pub instance: String,
    /// The name had no owner before. The lock then has no effect until the instance has a record.
    #[serde(default)]
    pub first: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "nodeproof.io",
    version = "v1",
    kind = "EndorsementKey",
    doc = "The lock on one TPM, named after the hash of its key, and the machine that owns it.",
    printcolumn(name = "Instance", type_ = "string", json_path = ".spec.instance"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
pub struct EndorsementKeySpec {
    #[serde(flatten)]
    pub header: Header,
    pub instance: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "nodeproof.io",
    version = "v1",
    kind = "AuditHead",
    doc = "The last checkpoint of one chain of the audit log, and the key that signs the chain.",
    printcolumn(name = "Replica", type_ = "string", json_path = ".spec.checkpoint.replica"),
    printcolumn(name = "Signed", type_ = "date", json_path = ".spec.checkpoint.time"),
    printcolumn(name = "Head", type_ = "string", json_path = ".spec.checkpoint.head")
)]
pub struct AuditHeadSpec {
    #[serde(flatten)]
    pub header: Header,
    #[schemars(schema_with = "any_object")]
    pub checkpoint: Value,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "nodeproof.io",
    version = "v1",
    kind = "NodeLedger",
    doc = "Marks the ledger in this cluster as complete. No verifier uses a ledger without it."
)]
pub struct NodeLedgerSpec {
    #[serde(flatten)]
    pub header: Header,
    pub cluster: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "nodeproof.io",
    version = "v1",
    kind = "Verifier",
    doc = "What one verifier reports about itself. `nodeproof status` reads it.",
    printcolumn(name = "Host", type_ = "string", json_path = ".spec.report.host"),
    printcolumn(name = "State", type_ = "string", json_path = ".spec.report.state"),
    printcolumn(name = "Version", type_ = "string", json_path = ".spec.report.version"),
    printcolumn(name = "Mode", type_ = "string", json_path = ".spec.report.mode"),
    printcolumn(name = "Seen", type_ = "date", json_path = ".spec.report.seen_at"),
    printcolumn(
        name = "Policy",
        type_ = "string",
        json_path = ".spec.report.policy",
        priority = 1
    )
)]
pub struct VerifierSpec {
    #[serde(flatten)]
    pub header: Header,
    #[schemars(schema_with = "any_object")]
    pub report: Value,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "nodeproof.io",
    version = "v1",
    kind = "AuditChunk",
    doc = "A piece of one file of the audit log. Read the log with `nodeproof audit`."
)]
#[serde(rename_all = "camelCase")]
pub struct AuditChunkSpec {
    pub format_version: i64,
    /// The bytes, compressed with zlib and then encoded in base64.
    pub data: String,
}

/// The API server would prune a field that a newer release adds, if the schema listed the fields.
fn any_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true })
}

/// Returns the definitions of the objects that verifiers write.
pub(crate) fn of_state() -> Vec<Value> {
    let all = [
        NodeIdentity::crd(),
        NodeName::crd(),
        EndorsementKey::crd(),
        AuditHead::crd(),
        NodeLedger::crd(),
        Verifier::crd(),
        AuditChunk::crd(),
    ];
    all.iter().map(|definition| json!(definition)).collect()
}

/// Returns the definitions of the objects that operators write.
pub(crate) fn of_resources() -> Vec<Value> {
    let accepted = ("Accepted", "string", r#".status.conditions[?(@.type=="Accepted")].status"#);
    let age = ("Age", "date", ".metadata.creationTimestamp");
    let (mode, unadopted) =
        (("Mode", "string", ".spec.mode"), ("Unadopted nodes", "string", ".spec.unadopted_nodes"));
    let (machines, tpm) =
        (("Machines", "integer", ".status.machines"), ("TPM", "string", ".spec.tpm"));
    let (group, address) =
        (("Group", "string", ".spec.group"), ("Address", "string", ".spec.address"));
    vec![
        resource(
            "Enforcement",
            "How strictly the verifiers treat the cluster's nodes. Only the object named `cluster` counts.",
            &[mode, unadopted, accepted, age],
        ),
        resource(
            "NodeGroup",
            "A group of machines that may join, with its labels, taints and boot policy.",
            &[machines, tpm, accepted, age],
        ),
        resource(
            "InventoryMachine",
            "A machine that may join. The object has the machine's name.",
            &[group, address, ("State", "string", ".status.state"), accepted, age],
        ),
    ]
}

/// Each column has a name, a type and a path.
fn resource(kind: &str, description: &str, columns: &[(&str, &str, &str)]) -> Value {
    // The schemas are generated from the types that parse these objects, in a crate that builds after this one.
    let specs: Value = serde_json::from_str(include_str!("../resources.schema.json"))
        .expect("the schemas are JSON");
    let (text, singular) = (json!({ "type": "string" }), kind.to_lowercase());
    let condition = json!({ "type": "object", "required": ["type", "status"], "properties": {
        "type": text, "status": text, "reason": text, "message": text, "lastTransitionTime": text, "observedGeneration": { "type": "integer" },
    } });
    let status = json!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true, "properties": {
        "conditions": { "type": "array", "items": condition, "x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"] },
        "accepted": { "description": "The spec that is in force. It stays in force after an invalid edit.", "type": "object", "x-kubernetes-preserve-unknown-fields": true },
    } });
    let column = |(name, kind, path): &(&str, &str, &str)| json!({ "name": name, "type": kind, "jsonPath": path });
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": { "name": format!("{singular}s.nodeproof.io") },
        "spec": {
            "group": "nodeproof.io",
            "scope": "Cluster",
            "names": { "kind": kind, "singular": singular, "plural": format!("{singular}s"), "categories": ["nodeproof"] },
            "versions": [{
                "name": "v1",
                "served": true,
                "storage": true,
                "subresources": { "status": {} },
                "additionalPrinterColumns": Value::from_iter(columns.iter().map(column)),
                "schema": { "openAPIV3Schema": { "type": "object", "description": description, "properties": { "spec": specs[kind], "status": status } } },
            }],
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADING: &str = "\
# nodeproof's custom resources. Deleting these definitions deletes every registration and revocation.
# This file is generated from crates/kubernetes/src/crds.rs.
";

    #[test]
    fn the_published_definitions_are_those_of_the_code() {
        let documents = [of_state(), of_resources()]
            .concat()
            .into_iter()
            .map(|crd| serde_saphyr::to_string(&crd).unwrap());
        let generated = HEADING.to_owned() + &Vec::from_iter(documents).join("---\n");
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/crds.yaml");
        if std::env::var_os("UPDATE_PROTO").is_some() {
            std::fs::write(path, &generated).unwrap();
        }
        assert!(std::fs::read_to_string(path).unwrap() == generated, "{path} is out of date");
    }
}
