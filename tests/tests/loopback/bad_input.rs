use std::net::SocketAddr;
use std::sync::Arc;

use nodeproof_protocol::message::Hello;
use nodeproof_protocol::{AwsEvidence, Evidence};
use nodeproof_system::tls::crypto_provider;
use nodeproof_tests::{Caller, Run, reason_of};
use rustls::crypto::CryptoProvider;
use rustls::{NamedGroup, SupportedProtocolVersion};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::World;

const HELLO: &str = r#"{"cluster":"lab.k8s.local","agent_version":"1","claim":{"provider":"inventory","name":"worker-1"}}"#;

fn post(body: &[u8]) -> Vec<u8> {
    let head = format!(
        "POST /v1/hello HTTP/1.1\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
        body.len()
    );
    [head.as_bytes(), body].concat()
}

#[track_caller]
fn assert_reply(reply: &str, status: u16, words: &str) {
    assert!(reply.starts_with(&format!("HTTP/1.1 {status} ")) && reply.contains(words), "{reply}");
}

#[tokio::test]
async fn a_malformed_request_is_told_what_is_wrong_and_is_audited() {
    let World { verifier, site, worker, .. } = World::start();
    for (body, words) in [
        ("".into(), "EOF"),
        ("[".repeat(10_000), "invalid type"),
        (HELLO.replace("cluster", "clutser"), "missing field `cluster`"),
        (HELLO.replace("worker-1", "../../etc"), "not a valid node name"),
        (HELLO.replace("inventory", r"x\nFORGED \u001b[2J"), "unknown variant"),
    ] {
        assert_reply(&site.send(post(body.as_bytes())).await, 400, words);
        site.refusal("bad_request", words);
    }
    assert!(!verifier.log().contains("\nFORGED") && !verifier.log().contains('\u{1b}'));
    assert_reply(&site.send("\x01\x02 no HTTP\r\n\r\n").await, 400, "");
    assert_reply(&site.get("/v1/hello").await, 405, "allow: POST");
    assert_reply(&site.get("/v2/hello").await, 404, "no such route");
    worker.join().assert_success();
}

#[tokio::test]
async fn a_field_from_a_later_release_is_ignored() {
    let World { site, .. } = &World::start();
    let body = HELLO.replace("\"name\"", "\"later\":[1],\"name\"");
    assert_reply(&site.send(post(body.as_bytes())).await, 200, "callback_port");
}

#[tokio::test]
async fn a_caller_that_checks_no_name_is_still_held_to_the_cluster_and_its_scopes() {
    let World { site, .. } = &World::start();
    assert_reply(
        &site.send(post(HELLO.replace("lab.", "x.").as_bytes())).await,
        403,
        "wrong_cluster",
    );
    let aws = r#""aws","account":"111122223333","region":"eu-west-1","instance_id":"i-00000001""#;
    assert_reply(
        &site.send(post(HELLO.replace("\"inventory\"", aws).as_bytes())).await,
        403,
        "no_group",
    );

    let mut caller = Caller::hello(site, "inventory/worker-1").await;
    let again: Hello = serde_json::from_str(HELLO).unwrap();
    assert_eq!(reason_of(caller.connection.ask(&again).await), "bad_request");
}

#[tokio::test]
async fn an_oversized_request_is_refused_in_each_of_its_forms() {
    let World { site, .. } = &World::start();
    let padded = |length: usize| HELLO.to_owned() + &" ".repeat(length - HELLO.len());
    assert_reply(&site.send(post(padded(65_536).as_bytes())).await, 200, "");
    let only_announced = "POST /v1/hello HTTP/1.1\r\ncontent-length: 65537\r\n\r\n";
    let chunked = format!(
        "POST /v1/hello HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n10001\r\n{}\r\n0\r\n\r\n",
        padded(65_537)
    );
    for request in [only_announced.into(), chunked.into(), post(padded(1 << 20).as_bytes())] {
        assert_reply(&site.send(request).await, 400, "over 65536 bytes");
    }
    let long_head = format!("GET /healthz HTTP/1.1\r\nx: {}\r\n\r\n", "y".repeat(20_000));
    assert_reply(&site.send(long_head).await, 431, "");
}

#[tokio::test]
async fn a_caller_that_stalls_at_any_point_is_dropped_and_holds_nobody_up() {
    let World { site, worker, .. } = &World::start();
    let before_tls = async |bytes: &[u8]| {
        let mut tcp = TcpStream::connect(site.server).await.unwrap();
        tcp.write_all(bytes).await.unwrap();
        tcp.read_to_end(&mut Vec::new()).await.unwrap()
    };
    let request = post(HELLO.as_bytes());
    let joining = worker.join_with_retries().start();
    let stalls = async {
        tokio::join!(
            before_tls(b""),
            before_tls(b"\x16\x03\x01"),
            site.send(&request[..20]),
            site.send(&request[..request.len() - 1]),
        )
    };
    // This timeout is shorter than the limit on a whole connection, which would also end the
    // stalls.
    let ended = tokio::time::timeout(std::time::Duration::from_secs(60), stalls).await;
    let (.., in_body) = ended.expect("a wait has no deadline");
    assert_reply(&in_body, 408, r#""reason":"request_incomplete","retry":true"#);
    joining.wait().assert_success();
}

#[tokio::test]
async fn a_flood_of_damaged_requests_is_summarised_with_its_count() {
    let World { verifier, site, mut worker, .. } = World::start();
    let (mut random, mut told) = (fastrand::Rng::with_seed(1), Vec::new());
    for _ in 0..300 {
        let mut body = HELLO.as_bytes().to_vec();
        let at = random.usize(..body.len());
        body[at] = random.u8(..);
        body.truncate(random.usize(..body.len()));
        let reply = site.send(post(&body)).await;
        assert_reply(&reply, 400, "bad_request");
        told.push(reply.split("\"audit_id\":\"").nth(1).unwrap()[..24].to_owned());
    }
    // An authenticated caller's refusal is never sampled, whatever else its source has sent.
    worker.join().assert_success();
    worker.wipe();
    worker.join().fails(1, "identity_conflict");
    verifier.stop().assert_success();

    site.refusal("identity_conflict", "");
    let (own, summaries) = (site.records("refused"), site.records("summary"));
    let counted: u64 = summaries.iter().map(|summary| summary["count"].as_u64().unwrap()).sum();
    assert!(counted > 0);
    assert_eq!(own.len() as u64 + counted, 301);
    assert!(told.iter().all(|id| own.iter().chain(&summaries).any(|record| record["id"] == **id)));
}

#[tokio::test]
async fn after_a_bad_request_in_mid_join_there_is_one_record() {
    let World { verifier, site, worker, .. } = World::start();
    let mut caller = Caller::hello(&site, "inventory/worker-1").await;
    assert_eq!(caller.connection.post("/v1/claim", b"{}".into()).await.unwrap().0, 400);

    let text = || "A".repeat(64);
    let aws = AwsEvidence {
        access_key_id: text(),
        session_token: text(),
        signature: text(),
        document: None,
    };
    let mut caller = Caller::hello(&site, "inventory/worker-1").await;
    assert_eq!(reason_of(caller.claim(&worker.host, Evidence::Aws(aws)).await), "evidence_invalid");
    verifier.stop().assert_success();
    assert_eq!((site.records("refused").len(), site.records("abandoned").len()), (2, 0));
}

/// Returns the handshake error of a client that trusts no certificate.
async fn handshake_failure(
    server: SocketAddr,
    crypto: CryptoProvider,
    versions: &[&'static SupportedProtocolVersion],
) -> String {
    let client = rustls::ClientConfig::builder_with_provider(crypto.into())
        .with_protocol_versions(versions)
        .unwrap()
        .with_root_certificates(rustls::RootCertStore::empty())
        .with_no_client_auth();
    let tcp = TcpStream::connect(server).await.unwrap();
    let handshake = TlsConnector::from(Arc::new(client)).connect("any".try_into().unwrap(), tcp);
    handshake.await.unwrap_err().to_string()
}

#[tokio::test]
async fn tls_1_2_is_refused_for_its_exporter_need_not_be_unique() {
    let World { site, .. } = &World::start();
    let old = [&rustls::version::TLS12];
    let failure = handshake_failure(site.server, crypto_provider(), &old).await;
    assert!(failure.contains("ProtocolVersion"));
}

#[tokio::test]
async fn the_agent_starts_with_a_cheap_key_exchange_and_no_caller_can_pick_a_dear_one() {
    let World { site, .. } = &World::start();
    let agent = nodeproof_agent::trust::client_config(&[]).unwrap();
    assert_eq!(agent.crypto_provider().kx_groups[0].name(), NamedGroup::X25519);

    // A client can reject the certificate only after the key exchange has succeeded.
    for (group, error) in [
        (NamedGroup::X25519, "UnknownIssuer"),
        (NamedGroup::secp256r1, "UnknownIssuer"),
        (NamedGroup::secp384r1, "HandshakeFailure"),
    ] {
        let mut crypto = crypto_provider();
        crypto.kx_groups.retain(|offered| offered.name() == group);
        let failure = handshake_failure(site.server, crypto, rustls::DEFAULT_VERSIONS).await;
        assert!(failure.contains(error), "{group:?}: {failure}");
    }
}

#[test]
fn a_config_is_read_up_to_its_limits_and_refused_past_them() {
    let site = nodeproof_tests::Site::init(&nodeproof_tests::Subnet::fresh().host(1), "");
    let config = site.read("nodeproof.yaml");
    let groups = |count| (1..count).map(|n| format!("  - name: group-{n}\n")).collect::<String>();
    let alias = format!(
        "  - {{name: g, allowed_labels: [&a {}, {}]}}\n",
        "a".repeat(1 << 20),
        "*a,".repeat(5000)
    );

    site.write("nodeproof.yaml", &(config.clone() + &groups(10_000)));
    site.run("check").assert_success();
    for (more, words) in [
        (groups(10_001), "10,000 groups"),
        (alias, "docs/limits.md"),
        ("#".repeat(9 << 20), "8 MiB"),
    ] {
        site.write("nodeproof.yaml", &(config.clone() + &more));
        site.run("check").fails(2, words);
    }
}
