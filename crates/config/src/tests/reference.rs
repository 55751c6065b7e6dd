//! Generates the config reference and the JSON Schema from the source of `file.rs`. Run with
//! `UPDATE_PROTO=1` to rewrite them.

use nodeproof_decision::{Family, TpmNeed, Trust, Unadopted};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use syn::{Expr, Field, GenericArgument, Item, Lit, Meta, PathArguments, Type};

use crate::{LogFormat, LogLevel, file};

const INTRODUCTION: &str = "\
# Config reference

Every key of [`nodeproof.yaml`](configuration.md). This page and
[the JSON Schema](../proto/config.schema.json) are generated from `crates/config/src/file.rs`.
";

struct Generator {
    source: syn::File,
    page: String,
}

impl Generator {
    /// Returns the schema of the struct `name`. Appends the struct's table to the page, followed by
    /// the tables of its nested sections.
    fn section(&mut self, name: &str, path: &str) -> Option<Value> {
        let fields = self.source.items.iter().find_map(|item| match item {
            Item::Struct(found) if found.ident == name => {
                Some(Vec::from_iter(found.fields.clone()))
            }
            _ => None,
        })?;
        let heading = if path.is_empty() { "The top".into() } else { format!("`{path}`") };
        self.page += &format!("\n## {heading}\n\n| Key | Default | Meaning |\n|---|---|---|\n");
        let (table_end, mut table) = (self.page.len(), String::new());
        let mut schema = json!({ "type": "object", "additionalProperties": false, "required": [] });
        for field in &fields {
            let key = field.ident.as_ref().unwrap().to_string().replace("r#", "");
            let mut shape = self.shape(&field.ty, format!("{path}.{key}").trim_start_matches('.'));
            let comment = comment(field);
            assert!(!comment.is_empty(), "{name}.{key} has no comment");
            let (meaning, mut default) = comment.split_once(" Default: ").unwrap_or((&comment, ""));
            let is_optional = ["Option", "Optional"].contains(&&*parts(&field.ty).0)
                || field.attrs.iter().any(|attribute| attribute.path().is_ident("serde"));
            if is_optional {
                shape = json!({ "anyOf": [shape, { "type": "null" }] });
            } else {
                default = "required";
                schema["required"].as_array_mut().unwrap().push(json!(key));
            }
            table += &format!("| `{key}` | {default} | {meaning}{} |\n", choices(&shape));
            shape["description"] = json!(comment);
            schema["properties"][&key] = shape;
        }
        self.page.insert_str(table_end, &table);
        Some(schema)
    }

    fn shape(&mut self, of: &Type, path: &str) -> Value {
        // YAML treats an unquoted account ID or tag as a number. The parser reads it as the text
        // that was written, so the schema must allow it.
        let text = json!({ "type": ["string", "number", "boolean"] });
        let texts = json!({ "anyOf": [text, { "type": "array", "items": text }] });
        let map = |values: Value| json!({ "type": "object", "additionalProperties": values });
        let (name, inner) = parts(of);
        let mut inner = || self.shape(inner.unwrap(), path);
        match &*name {
            "Option" | "Optional" | "Spanned" => inner(),
            "Vec" => json!({ "type": "array", "items": inner() }),
            "BTreeMap" | "Entries" => map(inner()),
            "PathOr" => json!({ "anyOf": [{ "type": "string" }, inner()] }),
            "Texts" => texts,
            "Wanted" => json!({ "anyOf": [texts, map(text)] }),
            "bool" => json!({ "type": "boolean" }),
            "u16" | "u32" => json!({ "type": "integer", "minimum": 0 }),
            "String" | "ApiEndpoint" | "PathBuf" | "AwsAccount" | "AwsRegion" | "ClusterName"
            | "DnsName" | "GroupName" | "LabelValue" => text,
            name => self.section(name, path).unwrap_or_else(|| json!({ "enum": variants(name) })),
        }
    }
}

/// Returns a type's name and its last type parameter.
fn parts(of: &Type) -> (String, Option<&Type>) {
    let Type::Path(named) = of else { panic!("a field's type has a name") };
    let last = named.path.segments.last().unwrap();
    let PathArguments::AngleBracketed(list) = &last.arguments else {
        return (last.ident.to_string(), None);
    };
    let Some(GenericArgument::Type(inner)) = list.args.last() else { panic!("{}", last.ident) };
    (last.ident.to_string(), Some(inner))
}

fn comment(field: &Field) -> String {
    let lines = field.attrs.iter().filter_map(|attribute| match &attribute.meta {
        Meta::NameValue(syn::MetaNameValue { value: Expr::Lit(line), .. }) => match &line.lit {
            Lit::Str(text) => Some(text.value()),
            _ => None,
        },
        _ => None,
    });
    lines.collect::<String>().trim().into()
}

/// Returns an enum's variants, taken from the error that serde gives for an unknown variant.
fn variants(name: &str) -> Vec<String> {
    fn of<T: DeserializeOwned>() -> Vec<String> {
        let message = serde_json::from_str::<T>("\"?\"").err().unwrap().to_string();
        message.split('`').skip(3).step_by(2).map(String::from).collect()
    }
    match name {
        "AwsNodeName" => of::<file::AwsNodeName>(),
        "CloudProvider" => of::<file::CloudProvider>(),
        "Family" => of::<Family>(),
        "Issuer" => of::<file::Issuer>(),
        "Kind" => of::<nodeproof_kops::Kind>(),
        "LedgerPlace" => of::<file::LedgerPlace>(),
        "LockMode" => of::<file::LockMode>(),
        "LogFormat" => of::<LogFormat>(),
        "LogLevel" => of::<LogLevel>(),
        "Mode" => of::<file::Mode>(),
        "Serving" => of::<file::Serving>(),
        "TpmNeed" => of::<TpmNeed>(),
        "Trust" => of::<Trust>(),
        "Unadopted" => of::<Unadopted>(),
        "WhenDown" => of::<file::WhenDown>(),
        _ => panic!("say here what shape {name} has"),
    }
}

fn choices(shape: &Value) -> String {
    let places = ["/enum", "/items/enum", "/anyOf/0/enum", "/anyOf/0/items/enum"];
    let listed = places.iter().find_map(|place| shape.pointer(place)?.as_array());
    let quoted = |value: &Value| format!("`{}`", value.as_str().unwrap());
    listed.map_or(String::new(), |values| {
        format!(". Values: {}", Vec::from_iter(values.iter().map(quoted)).join(", "))
    })
}

#[test]
fn the_reference_and_the_schema_are_those_of_the_code() {
    let source = syn::parse_file(include_str!("../file.rs")).unwrap();
    let mut generator = Generator { source, page: INTRODUCTION.into() };
    let mut schema = generator.section("File", "").unwrap();
    schema["$schema"] = json!("https://json-schema.org/draft/2020-12/schema");
    schema["title"] = json!("nodeproof.yaml");
    for (path, generated) in [
        ("docs/config-reference.md", generator.page),
        ("proto/config.schema.json", format!("{schema:#}\n")),
    ] {
        let path = format!("{}/../../{path}", env!("CARGO_MANIFEST_DIR"));
        if std::env::var_os("UPDATE_PROTO").is_some() {
            std::fs::write(&path, &generated).unwrap();
        }
        assert!(std::fs::read_to_string(&path).unwrap() == generated, "{path} is out of date");
    }
}
