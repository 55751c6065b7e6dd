//! These tests cover kOps nodes, which join with an unmodified nodeup.

mod aws;
mod clouds;
mod recordings;
mod switch;

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use nodeproof_protocol::{Bytes, Fingerprint};
use nodeproof_tests::lab::kops::*;
use nodeproof_tests::lab::{FakeAws, FakeInstance, HUB};
use nodeproof_tests::{CLUSTER, wait_until};
use serde_json::{Value, json};

use crate::clouds::run;

const QUICK: &str = "hold: 1s,";

#[track_caller]
fn assert_says((status, body): (u16, String), expected: u16, words: &str) {
    assert!(status == expected && body.contains(words), "{status} {body}");
}

#[track_caller]
fn certificates((boot, _): (Boot, usize)) -> std::collections::BTreeMap<String, String> {
    let Boot::Served { config, certificates } = boot else { panic!("nodeup stopped") };
    assert_eq!(
        config,
        json!({ "nodeupConfig": NODE_CONFIG, "nodeSecrets": { "dockerconfig": "eyJhdXRocyI6e319" } })
    );
    certificates
}

/// Returns the signed envelope that `x-pki-tpm` and `x-gce-tpm` tokens use.
fn statement(mut said: Value, body: &[u8], sign: impl Fn(&[u8]) -> Vec<u8>) -> String {
    said["requestHash"] = json!(Bytes(Fingerprint::of(body).as_bytes().into()));
    (said["timestamp"], said["audience"]) =
        (jiff::Timestamp::now().as_second().into(), "kops.k8s.io/node-bootstrap".into());
    let data = said.to_string().into_bytes();
    Bytes(json!({ "signature": Bytes(sign(&data)), "data": Bytes(data) }).to_string().into()).into()
}

/// Fakes kops-controller on port 3988 of the calling thread's host until the test ends. It gives
/// every caller a config and a certificate. Returns the HTTP status that it answers with, which a
/// test can change.
fn kops_controller(controller: &Controller) -> Arc<AtomicU16> {
    let status = Arc::new(AtomicU16::new(200));
    let shared = status.clone();
    let (listener, tls) = (std::net::TcpListener::bind("0.0.0.0:3988").unwrap(), controller.tls());
    std::thread::spawn(move || {
        for tcp in listener.incoming().take(100) {
            use std::io::{Read, Write};
            let mut stream = rustls::StreamOwned::new(
                rustls::ServerConnection::new(tls.clone()).unwrap(),
                tcp.unwrap(),
            );
            let body = json!({ "nodeConfig": { "nodeupConfig": "{\"computed\":true}" }, "Certs": { "kubelet": "from the stock controller" } }).to_string();
            let _ = stream.read(&mut [0; 16384]);
            let _ = write!(
                stream,
                "HTTP/1.1 {} \r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
                status.load(Ordering::SeqCst),
                body.len()
            );
            let _ = stream.read_to_end(&mut Vec::new());
        }
    });
    shared
}
