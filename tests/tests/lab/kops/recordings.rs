//! These tests replay, byte for byte, exchanges that were recorded from kOps's own programs.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use nodeproof_tests::lab::clouds::{FakeCloud, Hetzner, Vm};
use x509_parser::pem::parse_x509_pem;

use super::*;

const DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../shared/kops");

/// Returns the recordings whose names begin with `start`, or `None` if the shared files are absent.
fn recordings(start: &str) -> Option<Vec<(String, Value)>> {
    if !Path::new(DIRECTORY).parent()?.exists() {
        println!("skipped: there is no ../shared");
        return None;
    }
    let names: BTreeSet<_> = Path::new(DIRECTORY)
        .read_dir()
        .unwrap()
        .map(|file| file.unwrap().file_name().into_string().unwrap())
        .collect();
    let names = names.iter().filter_map(|name| name.strip_suffix(".json"));
    assert!(
        names
            .clone()
            .all(|name| ["aws-", "hetzner-", "metal-"].iter().any(|known| name.starts_with(known)))
    );
    let read = |name: &str| {
        (
            name.into(),
            serde_json::from_slice(&std::fs::read(format!("{DIRECTORY}/{name}.json")).unwrap())
                .unwrap(),
        )
    };
    Some(names.filter(|name| name.starts_with(start)).map(read).collect())
}

fn use_the_recorded_state(world: &KopsCluster) {
    let own = format!("file://{}", world.controller.0.path(""));
    world.enforced.site.edit("nodeproof.yaml", &own, &format!("{DIRECTORY}/state/"));
}

fn token(recording: &Value) -> &str {
    let mut headers = recording["request"]["headers"].as_array().unwrap().iter();
    headers.find(|header| header[0] == "Authorization").unwrap()[1].as_str().unwrap()
}

async fn replay(world: &KopsCluster, recording: &Value) -> (u16, String) {
    let (nodeup, body) = (
        world.controller.nodeup(|_| String::new()),
        recording["request"]["body"].as_str().unwrap(),
    );
    nodeup.send("POST /bootstrap", token(recording), body).await.unwrap()
}

/// Certificates are compared by their fields: the CA's key is not among the recordings.
#[track_caller]
fn assert_as_recorded(name: &str, recording: &Value, (status, body): (u16, String)) {
    let recorded = recording["response"]["body"].as_str().unwrap();
    assert_eq!(recording["response"]["status"], status, "{name}: {body}");
    if status != 200 {
        return assert!(body.starts_with(recorded), "{name}: {body}");
    }
    let [ours, theirs] = [&body, recorded]
        .map(|text| serde_json::from_str::<Value>(text).unwrap()["Certs"].as_object().cloned());
    let Some(theirs) = theirs else { return assert_eq!(body, recorded, "{name}") };
    let all = |certificates: serde_json::Map<_, _>| {
        Vec::from_iter(
            certificates.into_iter().map(|(kind, pem)| (kind, fields(pem.as_str().unwrap()))),
        )
    };
    assert_eq!(all(ours.unwrap()), all(theirs), "{name}");
}

fn fields(pem: &str) -> String {
    let pem = parse_x509_pem(pem.as_bytes()).unwrap().1;
    let own = pem.parse_x509().unwrap();
    let names = own.subject_alternative_name().unwrap().map(|names| {
        names.value.general_names.iter().map(ToString::to_string).collect::<BTreeSet<_>>()
    });
    let usages = (
        own.key_usage().unwrap().unwrap().value.flags,
        own.extended_key_usage().unwrap().unwrap().value.clone(),
    );
    let hours =
        (own.validity.not_after.timestamp() - own.validity.not_before.timestamp()) as f64 / 3600.0;
    let is_from_cilium = own.issuer().to_string().contains("cilium");
    format!(
        "{} {names:?} {usages:?} {hours} {is_from_cilium} {} {}",
        own.subject(),
        own.is_ca(),
        hex::encode(own.public_key().raw)
    )
}

fn between<'a>(text: &'a str, start: &str, end: char) -> &'a str {
    text.split_once(start).map_or("", |(_, rest)| rest.split(end).next().unwrap())
}

#[test]
fn aws() {
    let Some(recordings) = recordings("aws-") else { return };
    let mut world = KopsCluster::new();
    let _visit = world.control().visit();
    // The tokens are signed for this host.
    let aws = FakeAws::start_on(9443);
    world.init_on_aws(&aws, "127.0.0.1", QUICK);
    use_the_recorded_state(&world);
    let _verifier = world.enforced.serve();
    assert_eq!(recordings.len(), 9);

    for (name, recording) in &recordings {
        let answer = |service| {
            let call = recording["serverCalls"]
                .as_array()
                .unwrap()
                .iter()
                .find(|call| call["service"] == service);
            call.map_or("", |call| call["responseBody"].as_str().unwrap())
        };
        let signed = String::from_utf8(
            Bytes::try_from(token(recording).split_once(' ').unwrap().1.to_owned()).unwrap().0,
        )
        .unwrap();
        let (key, session) = (
            &between(&signed, "Credential=", '\\')[..20],
            between(answer("sts"), "assumed-role/", '<'),
        );
        aws.state().sessions.insert(key.into(), session.into());
        // The instance's address only goes into a certificate, and is never dialed.
        let address =
            Some(between(answer("ec2"), "<privateIpAddress>", '<')).filter(|text| !text.is_empty());
        let mut instance = FakeInstance::at(address.unwrap_or("198.18.0.11"));
        instance.private_dns_name = between(answer("ec2"), "<privateDnsName>", '<').into();
        instance.state =
            if answer("ec2").contains("<name>stopped") { "stopped" } else { "running" };
        aws.state().instances.insert(session.split_once('/').unwrap().1.into(), instance);
        aws.state().throttling = answer("ec2").contains("RequestLimitExceeded");
        if answer("kubernetes").contains("\"Node\"") {
            world.enforced.cluster.apply(&answer("kubernetes")).assert_success();
        }

        let reply = run(replay(&world, recording));
        // nodeproof deliberately differs where kOps issues a certificate and should not.
        match name.as_str() {
            "aws-200-instance-stopped" => assert_says(reply, 403, "instance_not_running"),
            "aws-200-node-not-ready" => assert_says(reply, 409, "already registered"),
            "aws-403-wrong-role" => {
                assert_says(reply, 403, "failed to verify token: nodeproof says evidence_invalid")
            }
            _ => assert_as_recorded(name, recording, reply),
        }
    }
}

#[test]
fn hetzner() {
    let Some(recordings) = recordings("hetzner-") else { return };
    let (mut world, cloud) = (KopsCluster::new(), FakeCloud::start(Arc::new(Hetzner)));
    super::clouds::init(&mut world, &cloud);
    use_the_recorded_state(&world);
    let vm = Vm::new(4711).with(|vm| {
        (vm.name, vm.address, vm.public_address) =
            ("nodes-4711".into(), [127, 1, 18, 212].into(), [192, 0, 2, 10].into());
        vm.tags = super::clouds::tags("hetzner", CLUSTER);
    });
    cloud.world().vms.push(vm.clone());
    let (_verifier, _visit) = (world.enforced.serve(), world.control().visit());
    assert_eq!(recordings.len(), 3);

    for (name, recording) in &recordings {
        let (asked, callback) = (
            serde_json::from_str::<Value>(recording["request"]["body"].as_str().unwrap()).unwrap(),
            &recording["callback"],
        );
        let Some(key) = callback["nodeKeyPEM"].as_str() else {
            assert_as_recorded(name, recording, run(replay(&world, recording)));
            continue;
        };
        let bytes =
            |field| serde_json::from_value::<Bytes>(asked["challenge"][field].clone()).unwrap().0;
        let id = asked["challenge"]["challengeID"].as_str().unwrap().into();
        let challenge = Challenge {
            id,
            secret: bytes("challengeSecret"),
            certificate: String::from_utf8(bytes("ca")).unwrap(),
            key: key.into(),
        };
        run(async {
            let (_listener, heard) = challenge
                .listen(vm.address, world.controller.nodeup(|_| String::new()).roots)
                .await;
            assert_as_recorded(name, recording, replay(&world, recording).await);
            let Heard { url, server_name, message } = heard.lock().unwrap().clone().unwrap();
            let recorded = |field: &str| {
                callback[field].as_str().unwrap().replace("demo.example.com", CLUSTER)
            };
            assert_eq!(
                (url, server_name),
                (
                    format!("https://{}{}", recorded("tlsServerName"), recorded("method")),
                    recorded("tlsServerName")
                )
            );
            // The comparison skips the random bytes.
            assert_eq!(
                (message.len(), hex::encode(&message[..36])),
                (52, recorded("requestProtobufHex")[..72].into())
            );
            assert_says(replay(&world, recording).await, 400, "callback failed");
        });
    }
}

#[test]
fn metal() {
    let Some(recordings) = recordings("metal-") else { return };
    let ([(name, recording)], mut world) = (&recordings[..], KopsCluster::new()) else {
        panic!("one is known")
    };
    let mut config = world.controller.config("metal", json!({}));
    config["server"]["pki"] = json!({});
    world.init(&config, "", QUICK);
    world.add_host(
        &serde_json::from_str(recording["serverCalls"][0]["responseBody"].as_str().unwrap())
            .unwrap(),
    );
    world.enforced.site.edit("nodeproof.yaml", QUICK, "hold: 1s, max_skew: 100y,");
    let (_verifier, _visit) = (world.enforced.serve(), world.control().visit());
    assert_as_recorded(name, recording, run(replay(&world, recording)));
}
