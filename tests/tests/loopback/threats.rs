//! These tests cover the rows of `docs/threat-model.md` that need no cloud. The lab has the others.

use std::sync::Arc;

use nodeproof_agent::keys::PrivateKey;
use nodeproof_protocol::Evidence;
use nodeproof_protocol::message::Node;
use nodeproof_system::tls::crypto_provider;
use nodeproof_tests::{Caller, Host, Machine, Run, reason_of};
use rustls::HandshakeKind;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use crate::World;

const WORKER: &str = "inventory/worker-1";

#[test]
fn an_outsider_who_claims_a_node_s_name_gets_nothing_and_learns_nothing() {
    let World { site, worker, net, .. } = &World::start();
    let outsider = site.claimant("worker-1", &net.host(66));
    let told = outsider.join().fails(3, "callback_unreachable");
    let address = worker.host.address.to_string();
    assert!(!told.contains(&address), "{told}");
    assert_eq!(site.refusal("callback_unreachable", &address)["proven"], false);
    site.assert_nobody_joined();
    assert!(!outsider.path(Machine::KUBECONFIG).exists());
    worker.join().assert_success();
}

#[tokio::test]
async fn a_booting_node_does_not_answer_for_someone_else_s_session() {
    let World { site, worker, net, .. } = &World::start();
    let mut honest = Caller::hello(site, WORKER).await;
    let _listening = honest.listen(&worker.host);

    let mut rider = Caller::hello(site, WORKER).await;
    assert_eq!(
        reason_of(rider.claim(&net.host(66), Evidence::Inventory).await),
        "callback_mismatch"
    );
    site.assert_nobody_joined();

    let node = honest.connection.ask(&honest.proof(Evidence::Inventory)).await.unwrap();
    honest.finish(&node.node).await.expect("the stranger's probe did not use up the responder");
}

#[tokio::test]
async fn a_relay_cannot_forward_a_node_s_claim_into_its_own_session() {
    let World { site, worker, .. } = &World::start();
    let (honest, mut relay) =
        (Caller::hello(site, WORKER).await, Caller::hello(site, WORKER).await);
    // The relay is refused even if it can answer the callback.
    let _listening = relay.listen(&worker.host);
    let forwarded = relay.connection.ask(&honest.proof(Evidence::Inventory)).await;
    assert_eq!(reason_of(forwarded), "evidence_invalid");
    site.assert_nobody_joined();
}

#[tokio::test]
async fn an_echo_a_hang_up_and_silence_are_not_answers() {
    let World { site, worker, net, .. } =
        &World::with(|site| site.edit("nodeproof.yaml", "callback:", "callback:\n  timeout: 2s"));
    let service = TcpListener::bind((worker.host.address, 3987)).await.unwrap();
    tokio::spawn(async move {
        let (mut echo, _) = service.accept().await.unwrap();
        let mut frame = [0; nodeproof_protocol::callback::CHALLENGE_LEN];
        echo.read_exact(&mut frame).await.unwrap();
        echo.write_all(&frame).await.unwrap();
        drop(service.accept().await);
        let _silent = service.accept().await;
        std::future::pending::<()>().await;
    });
    for reason in ["callback_mismatch", "callback_mismatch", "callback_unreachable"] {
        let mut caller = Caller::hello(site, WORKER).await;
        assert_eq!(reason_of(caller.claim(&net.host(66), Evidence::Inventory).await), reason);
    }
    site.refusal("callback_unreachable", "in 2s");
}

#[tokio::test]
async fn the_callback_cannot_be_skipped_or_tried_twice() {
    let World { site, worker, net, .. } = &World::start();
    let node =
        Caller::hello(site, WORKER).await.claim(&worker.host, Evidence::Inventory).await.unwrap();
    assert_eq!(reason_of(Caller::hello(site, WORKER).await.finish(&node).await), "bad_request");

    let mut refused = Caller::hello(site, WORKER).await;
    assert!(refused.claim(&net.host(66), Evidence::Inventory).await.is_err());
    assert!(matches!(refused.finish(&node).await, Err(nodeproof_agent::Error::Connection { .. })));
    site.assert_nobody_joined();
}

#[tokio::test]
async fn root_on_one_node_gets_its_own_name_whatever_it_asks_for() {
    let World { site, worker, net, .. } = &World::start();
    site.list("worker-2", &net.host(12));
    let mut as_other = Caller::hello(site, "inventory/worker-2").await;
    assert_eq!(
        reason_of(as_other.claim(&worker.host, Evidence::Inventory).await),
        "callback_unreachable"
    );

    let mut caller = Caller::hello(site, WORKER).await;
    let node = caller.claim(&worker.host, Evidence::Inventory).await.unwrap();
    let wanted = Node { name: "worker-2".parse().unwrap(), ..node };
    let grant = caller.finish(&wanted).await.unwrap();
    for pem in [grant.client_certificate.unwrap(), grant.serving_certificate.unwrap()] {
        let der = String::from_utf8_lossy(&CertificateDer::from_pem_slice(pem.as_bytes()).unwrap())
            .into_owned();
        assert!(der.contains("system:node:worker-1") && !der.contains("worker-2"));
    }
    assert_eq!(reason_of(caller.finish(&wanted).await), "bad_request", "one join, one grant");
}

#[tokio::test]
async fn of_two_processes_on_one_host_only_the_first_to_finish_joins() {
    let World { site, worker, .. } = &World::start();
    let (mut a, mut b) = (Caller::hello(site, WORKER).await, Caller::hello(site, WORKER).await);
    let node = a.claim(&worker.host, Evidence::Inventory).await.unwrap();
    b.claim(&worker.host, Evidence::Inventory).await.unwrap();
    let (a, b) = tokio::join!(a.finish(&node), b.finish(&node));
    assert!(a.is_ok() != b.is_ok());
    assert_eq!(site.records("joined").len(), 1);
    worker.join().fails(1, "identity_conflict");
}

#[test]
fn a_cloned_identity_key_is_of_no_use_on_another_machine() {
    let World { site, worker, net, .. } = &World::start();
    worker.join().assert_success();
    let clone = site.claimant("worker-1", &net.host(66));
    clone.clone_disk_from(worker);
    std::fs::remove_file(clone.path("var/lib/nodeproof/state.json")).unwrap();
    clone.join().fails(3, "callback_unreachable");
    let pinned = &site.records("joined")[0]["identity_key"];
    assert_eq!(&site.refusal("callback_unreachable", "")["identity_key"], pinned);
    worker.renew().assert_success();
}

#[test]
fn an_image_made_from_a_joined_machine_joins_with_a_key_of_its_own() {
    let World { site, worker, net, .. } = &World::start();
    worker.join().assert_success();
    let copy = site.list("worker-2", &net.host(12));
    copy.clone_disk_from(worker);
    std::fs::remove_dir_all(copy.path("etc")).unwrap();
    copy.agent(&format!("join --timeout 0 {}", copy.join_flags().replace("worker-2", "worker-3")))
        .run()
        .fails(3, "inventory/worker-3");
    assert!(!copy.path(Machine::KUBECONFIG).exists(), "the first machine's files were restored");
    assert!(copy.join().assert_success().contains("as worker-2"));
    let joined = site.records("joined");
    assert_ne!(joined[0]["identity_key"], joined[1]["identity_key"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_with_the_verifier_s_very_name_cannot_pose_as_it() {
    let World { site, worker, net, .. } = &mut World::start();
    let rogue = site.list(&site.settings().cluster.verifier_name(), &net.host(66));
    rogue.join().assert_success();
    let pems =
        rogue.read(Machine::SERVING) + &site.read("cluster-ca.crt") + &site.read("join-ca.crt");
    let chain = CertificateDer::pem_slice_iter(pems.as_bytes()).map(Result::unwrap).collect();
    let key = PrivateKeyDer::from_pem_file(rogue.path("var/lib/kubelet/pki/kubelet.key")).unwrap();
    assert_not_believed(worker, &rogue.host, chain, key).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_copy_of_the_verifier_s_certificates_is_of_no_use_without_its_key() {
    let World { site, worker, net, .. } = &mut World::start();
    let genuine = site.connect(site.tls()).await.get_ref().1.peer_certificates().unwrap().to_vec();
    let key = PrivateKeyDer::from_pem_slice(PrivateKey::generate().pem().as_bytes()).unwrap();
    assert_not_believed(worker, &net.host(66), genuine, key).await;
}

async fn assert_not_believed(
    worker: &mut Machine,
    poser: &Host,
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
) {
    let key =
        CertifiedKey::new(chain, crypto_provider().key_provider.load_private_key(key).unwrap());
    let tls = rustls::ServerConfig::builder_with_provider(crypto_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(key)));
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(tls));
    let listener = TcpListener::bind((poser.address, 3988)).await.unwrap();
    let posing =
        tokio::spawn(async move { acceptor.accept(listener.accept().await?.0).await.map(drop) });

    worker.servers = poser.address.to_string();
    worker.join().fails(1, "no certificate from the pinned join CA");
    assert!(posing.await.unwrap().is_err());
}

#[tokio::test]
async fn no_session_is_ever_resumed() {
    let World { site, .. } = &World::start();
    let mut eager = (*site.tls()).clone();
    eager.resumption = rustls::client::Resumption::in_memory_sessions(256);
    let eager = Arc::new(eager);
    for _ in 0..2 {
        let mut stream = site.connect(eager.clone()).await;
        stream.write_all(b"GET /healthz HTTP/1.1\r\n\r\n").await.unwrap();
        stream.read_to_end(&mut Vec::new()).await.unwrap();
        assert_eq!(stream.get_ref().1.handshake_kind(), Some(HandshakeKind::Full));
    }
}

#[test]
fn an_insider_s_edit_cut_or_removal_of_the_log_shows() {
    let World { verifier, site, worker, .. } = World::start();
    worker.join().assert_success();
    verifier.stop().assert_success();
    let head = site.run("audit verify --json").json()["chains"][0]["head"].take();
    let (log, key) = (site.log_file(), site.path("audit.pub"));
    let offline =
        format!("audit verify --log {} --key {}", site.path("audit").display(), key.display());
    let (whole, with_head) =
        (site.read(&log), format!("{offline} --head {}", head.as_str().unwrap()));

    site.edit(&log, "worker-1", "worker-9");
    site.offline(&offline).fails(1, "line 2 was edited");
    site.write(&log, whole.split_inclusive('\n').next().unwrap());
    site.offline(&offline).assert_success();
    site.offline(&with_head).fails(1, "line 2 is missing");
    site.run("audit verify").fails(1, "line 2 is missing");
    site.write(&log, &whole);
    site.offline(&with_head).assert_success();
    std::fs::remove_dir_all(site.path("audit")).unwrap();
    site.run("audit verify").fails(1, "line 1 is missing");
}
