//! Generates the JSON Schema and the config reference from the types in `file.rs`. Run with
//! `UPDATE_PROTO=1` to rewrite them.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde_json::{Value, json};

use crate::file::File;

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

fn choices(property: &Value) -> String {
    let values = forms(property)
        .into_iter()
        .flat_map(|form| form["enum"].as_array().into_iter().flatten().chain(form.get("const")));
    let quoted = Vec::from_iter(values.filter_map(Value::as_str).map(|value| format!("`{value}`")));
    if quoted.is_empty() { String::new() } else { format!(". Values: {}", quoted.join(", ")) }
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
    ] {
        let path = format!("{}/../../{path}", env!("CARGO_MANIFEST_DIR"));
        if std::env::var_os("UPDATE_PROTO").is_some() {
            std::fs::write(&path, &generated).unwrap();
        }
        assert!(std::fs::read_to_string(&path).unwrap() == generated, "{path} is out of date");
    }
}
