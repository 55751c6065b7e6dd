//! Checks the documents in `proto/` against this crate.

mod shapes;

use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use crate::callback::{self, Challenge};
use crate::key::tests::key;
use crate::message::{Finish, Hello, Proof, Refused, Request};
use crate::{EXPORTER_LABEL, Keys, ReasonCode, Session};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

fn read(path: &str) -> String {
    std::fs::read_to_string(format!("{ROOT}/{path}")).unwrap()
}

/// Run with `UPDATE_PROTO=1` to rewrite the document's schemas after a change to the messages.
#[test]
fn the_openapi_document_describes_these_messages() {
    let mut document: Value = serde_json::from_str(&read("proto/openapi.json")).unwrap();
    let mut schemas = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into())
        .into_generator();
    let refused = json!(schemas.subschema_for::<Refused>());

    macro_rules! check_route {
        ($($request:ty),*) => {$(
            let operation = &document["paths"][<$request>::PATH]["post"];
            let schema = |body: &Value| body["content"]["application/json"]["schema"].clone();
            let reply = json!(schemas.subschema_for::<<$request as Request>::Reply>());
            assert_eq!(schema(&operation["requestBody"]), json!(schemas.subschema_for::<$request>()));
            assert_eq!(schema(&operation["responses"]["200"]), reply);
            assert_eq!(schema(&operation["responses"]["default"]), refused);
        )*};
    }
    check_route!(Hello, Proof, Finish);

    let mut generated = Value::Object(schemas.take_definitions(true));
    shapes::add_to(&mut generated);
    if std::env::var_os("UPDATE_PROTO").is_some() {
        document["components"]["schemas"] = generated.clone();
        std::fs::write(format!("{ROOT}/proto/openapi.json"), format!("{document:#}\n")).unwrap();
    }
    assert_eq!(document["components"]["schemas"], generated);
}

/// The examples were computed from the prose of the two pages, with Python's hashlib and hmac.
#[test]
fn the_worked_examples_are_what_this_code_computes() {
    let session = Session {
        cluster: "demo".parse().unwrap(),
        claim: "inventory/worker-1".parse().unwrap(),
        exporter: [0xee; 32].into(),
    };
    let binding = session.bind(&Keys { identity: key(1), client: key(2), serving: key(3) });
    let page = read("proto/binding.md");
    assert!(page.contains(&format!("binding = {}\n", binding.hex())));
    assert_eq!(hex::encode(binding.as_bytes()), binding.hex());
    assert_eq!(binding.for_adoption(), [&b"nodeproof adoption"[..], binding.as_bytes()].concat());
    assert!(page.contains(&format!("`{}`", String::from_utf8_lossy(EXPORTER_LABEL))));

    let challenge = Challenge::with_nonce(&session.exporter, [0x11; 32]).frame();
    let answer = callback::answer(&session.exporter, &challenge);
    let page = read("proto/callback.md");
    assert!(page.contains(&format!("challenge = {}\n", hex::encode(challenge))));
    assert!(page.contains(&format!("answer    = {}\n", hex::encode(answer))));
    assert!(page.contains(&format!("## Challenge: {} bytes", challenge.len())));
    assert!(page.contains(&format!("## Answer: {} bytes", answer.len())));
}

#[test]
fn the_manual_lists_every_reason_code() {
    let page = read("docs/reasons.md");
    for code in ReasonCode::ALL {
        let retry = if code.is_retryable() { "retry" } else { "final" };
        let entry = format!("\n## {code}\n\nStatus {}, {retry}. ", code.http_status());
        assert!(page.contains(&entry), "missing: {entry}");
    }
}
