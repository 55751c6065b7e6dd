//! Generates the JSON Schema and the config reference from the types in `file.rs`. Run with
//! `UPDATE_PROTO=1` to rewrite them.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde_json::{Value, json};

use crate::file::{File, Group, Kubernetes};
use crate::resources::Enforcement;

const KEEPS_UNKNOWN: &str = "x-kubernetes-preserve-unknown-fields";

const INTRODUCTION: &str = "\
# Config reference

Every key of [`nodeproof.yaml`](configuration.md). This page and
[the JSON Schema](../proto/config.schema.json) are generated from `crates/config/src/file.rs`.
";

#[derive(JsonSchema)]
#[schemars(untagged)]
#[expect(dead_code, reason = "only its schema is used")]
pub enum OneOrMany {
    One(String),
    Many(Vec<String>),
}

/// Widens a schema to what the YAML parser accepts.
fn as_in_yaml(schema: &mut Schema) {
    // An unquoted account ID or tag is a number in YAML, and the parser reads it as text.
    let types = schema.get("type").map(|one| one.as_array().cloned().unwrap_or(vec![one.clone()]));
    if let Some(mut types) = types.filter(|types| {
        types.contains(&json!("string")) && schema.get("enum").or(schema.get("const")).is_none()
    }) {
        types.extend([json!("number"), json!("boolean")]);
        schema.insert("type".into(), types.into());
    }
    // An optional section may be empty, as when all its lines are commented out.
    let required = schema.get("required").and_then(Value::as_array).cloned().unwrap_or_default();
    for (key, property) in
        schema.get_mut("properties").and_then(Value::as_object_mut).into_iter().flatten()
    {
        if property["type"].is_string() && !required.contains(&json!(key)) {
            property["type"] = json!([property["type"], "null"]);
        }
    }
}

/// Returns the schema and every schema that describes its alternatives or its items.
fn forms(schema: &Value) -> Vec<&Value> {
    let alternatives = ["anyOf", "oneOf"].iter().filter_map(|key| schema[key].as_array()).flatten();
    [schema].into_iter().chain(alternatives.chain(schema.get("items")).flat_map(forms)).collect()
}

/// Returns the table of the section at `path`, followed by the tables of the sections in it.
fn tables(schema: &Value, path: &str) -> String {
    let Some(section) = forms(schema).into_iter().find(|form| form["properties"].is_object())
    else {
        return String::new();
    };
    let heading = if path.is_empty() { "The top".into() } else { format!("`{path}`") };
    let mut table = format!("\n## {heading}\n\n| Key | Default | Meaning |\n|---|---|---|\n");
    let mut nested = String::new();
    for (key, property) in section["properties"].as_object().unwrap() {
        let path = format!("{path}.{key}");
        let comment = property["description"]
            .as_str()
            .unwrap_or_else(|| panic!("{path} has no comment"))
            .replace('\n', " ");
        let (meaning, default) = comment.split_once(" Default: ").unwrap_or((&comment, ""));
        let is_required =
            section["required"].as_array().is_some_and(|keys| keys.contains(&json!(key)));
        let default = if is_required { "required" } else { default };
        table += &format!("| `{key}` | {default} | {meaning}{} |\n", choices(property));
        nested += &tables(property, path.trim_start_matches('.'));
    }
    table + &nested
}

fn values(property: &Value) -> Vec<&str> {
    let values = forms(property)
        .into_iter()
        .flat_map(|form| form["enum"].as_array().into_iter().flatten().chain(form.get("const")));
    values.filter_map(Value::as_str).collect()
}

fn choices(property: &Value) -> String {
    let quoted = Vec::from_iter(values(property).iter().map(|value| format!("`{value}`")));
    if quoted.is_empty() { String::new() } else { format!(". Values: {}", quoted.join(", ")) }
}

/// Converts a schema to the structural form that Kubernetes requires. Unknown keys and nulls are kept, so
/// that a verifier rejects a mistyped or empty rule instead of never seeing it.
fn structural(schema: &Value) -> Value {
    let alternatives = forms(schema);
    let is_a = |form: &Value, kind: &str| {
        form["type"] == kind
            || form["type"].as_array().is_some_and(|all| all.contains(&json!(kind)))
    };
    let direct = |kind| alternatives.iter().copied().find(|form| is_a(form, kind));
    let is_either = alternatives.iter().any(|form| {
        form["anyOf"]
            .as_array()
            .is_some_and(|all| all.iter().filter(|one| one["type"] != "null").count() > 1)
    });
    let mut result = match (direct("array"), direct("object")) {
        _ if is_either => json!({ KEEPS_UNKNOWN: true }),
        (Some(list), _) => json!({ "type": "array", "items": structural(&list["items"]) }),
        (_, Some(section)) => match section["properties"].as_object() {
            Some(keys) => {
                let properties = serde_json::Map::from_iter(
                    keys.iter().map(|(key, value)| (key.clone(), structural(value))),
                );
                json!({ "type": "object", "properties": properties, KEEPS_UNKNOWN: true })
            }
            None => json!({ "type": "object", KEEPS_UNKNOWN: true }),
        },
        _ if direct("boolean").is_some() => json!({ "type": "boolean" }),
        _ if values(schema).is_empty() => json!({ "type": "string" }),
        _ => json!({ "type": "string", "enum": values(schema) }),
    };
    result["nullable"] = true.into();
    if let Some(comment) = schema["description"].as_str() {
        let mut text =
            comment.replace("\nDefault", ". Default").replace('\n', " ").replace(['[', ']'], "");
        while let Some((before, after)) =
            text.split_once(".md").filter(|(before, _)| before.contains('('))
        {
            text = [before.rsplit_once('(').unwrap().0, after.split_once(')').unwrap().1].concat();
        }
        result["description"] = text.into();
    }
    result
}

/// Returns the schema of each kind's `spec`.
fn specs() -> Value {
    let generator = || {
        SchemaSettings::draft2020_12()
            .with(|settings| settings.inline_subschemas = true)
            .into_generator()
    };
    let mut group = structural(generator().into_root_schema_for::<Group>().as_value());
    let keys = group["properties"].as_object_mut().unwrap();
    keys.retain(|key, _| !["name", "default", "kops_hosts"].contains(&key.as_str()));
    let key = |kind: &str, description: &str| json!({ "type": kind, "description": description, "nullable": true });
    keys.insert("priority".into(), key("integer", "A new machine goes into the matching group with the highest priority. A tie refuses it. Default: `0`"));
    keys["endorsement"]["properties"]["roots"] =
        key("string", "TPM manufacturers' certificates, in PEM");
    for (section, name, description) in [
        ("boot", "policy", "The boot policy to enforce"),
        ("boot", "trial_policy", "A boot policy that is checked, but not enforced"),
        ("ima", "policy", "The IMA policy to enforce"),
        ("ima", "trial_policy", "An IMA policy that is checked, but not enforced"),
    ] {
        keys[section]["properties"][name] = key("object", description);
        keys[section]["properties"][name][KEEPS_UNKNOWN] = true.into();
    }
    let mut enforcement = structural(generator().into_root_schema_for::<Enforcement>().as_value());
    let section = structural(generator().into_root_schema_for::<Kubernetes>().as_value());
    enforcement["properties"]
        .as_object_mut()
        .unwrap()
        .iter_mut()
        .for_each(|(key, value)| *value = section["properties"][key].clone());
    let texts = |description: &str| json!({ "description": description, KEEPS_UNKNOWN: true });
    let machine = json!({ "type": "object", "required": ["group"], KEEPS_UNKNOWN: true, "properties": {
        "address": texts("The address at which the machine is called back, or a list with one address of each family"),
        "subnet": key("string", "In place of an address, the subnet of the machine's DHCP leases. It needs an endorsement_key"),
        "callback_address": key("string", "Where the machine's callback port is forwarded from, as IP or IP:PORT. It needs an endorsement_key"),
        "group": key("string", "The name of the machine's group"),
        "hostname": key("string", "The machine's host name, if it is not the object's name"),
        "provider_id": key("string", "The provider ID of the machine's Node"),
        "extra_addresses": texts("More addresses that the Node may have. They are certified, and never called back"),
        "endorsement_key": key("string", "The hash of the TPM's endorsement key, as `nodeproof-agent tpm` prints it"),
    } });
    json!({ "Enforcement": enforcement, "InventoryMachine": machine, "NodeGroup": group })
}

#[test]
fn the_reference_and_the_schema_are_those_of_the_code() {
    let settings =
        SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true);
    let generator = settings.with_transform(RecursiveTransform(as_in_yaml)).into_generator();
    let mut schema = generator.into_root_schema_for::<File>().to_value();
    schema["title"] = json!("nodeproof.yaml");
    for (path, generated) in [
        ("docs/config-reference.md", INTRODUCTION.to_owned() + &tables(&schema, "")),
        ("proto/config.schema.json", format!("{schema:#}\n")),
        ("proto/resources.schema.json", format!("{:#}\n", specs())),
    ] {
        let path = format!("{}/../../{path}", env!("CARGO_MANIFEST_DIR"));
        if std::env::var_os("UPDATE_PROTO").is_some() {
            std::fs::write(&path, &generated).unwrap();
        }
        assert!(std::fs::read_to_string(&path).unwrap() == generated, "{path} is out of date");
    }
}
