//! Fuzzes the reviews that the API server sends to the webhooks, and a signing request in DER.
#![no_main]

use nodeproof_decision::{Certificate, Usage};
use nodeproof_kubernetes::review::{Access, Admission, Csr, Node};
use nodeproof_protocol::Bytes;
use serde_json::{from_slice, from_value, json};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = from_slice::<Access>(bytes).map(|review| review.requester());
    if let Ok(review) = from_slice::<Admission<Node>>(bytes) {
        let _ = (review.requester(), review.change(), review.add(&[], None));
    }
    let _ = Certificate::from_der(Usage::Client, bytes);

    let base64 = String::from(Bytes(bytes.into()));
    let pem = format!(
        "-----BEGIN CERTIFICATE REQUEST-----\n{base64}\n-----END CERTIFICATE REQUEST-----\n"
    );
    let spec =
        json!({ "request": Bytes(pem.into()), "signerName": "kubernetes.io/kubelet-serving" });
    let wrapped = json!({ "request": { "uid": "", "userInfo": {}, "object": { "spec": spec } } });
    for review in from_slice::<Admission<Csr>>(bytes).into_iter().chain(from_value(wrapped)) {
        let _ = review.signing_request().map(|request| request.node());
    }
});
