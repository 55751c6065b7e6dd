//! These tests cover what is specific to one cloud's evidence or API.

use nodeproof_tests::firmware::Firmware;
use nodeproof_tests::lab::Swtpm;
use nodeproof_tests::{Run, wait_until};
use serde_json::{Value, json};

use super::*;

fn count(scene: &Scene, path: &str) -> usize {
    scene.cloud.world().public_calls.iter().filter(|own| own.contains(path)).count()
}

fn token(text: String) -> CloudEvidence {
    CloudEvidence { signed: Some(Bytes(text.into())), document: None }
}

#[test]
fn gce_takes_only_a_vm_s_live_token_under_a_key_of_google_s() {
    let gce = Arc::new(Gce::default());
    let (scene, vm, forger) =
        (Scene::new(gce.clone()), Vm::new(1), Signer::new("forger", None, ""));
    let (_verifier, _) = (scene.site.serve(), scene.launch(vm.clone()));
    let keys = || gce.keys.lock().unwrap();
    let offer = |algorithm: &str, by: Option<&Signer>, key: &str, value: Value| {
        scene.offer(&vm, |binding| {
            let mut claims = Gce::claims(&vm, binding);
            claims[key] = value;
            claims.as_object_mut().unwrap().retain(|_, value| !value.is_null());
            token(
                by.unwrap_or(&keys()[0].1)
                    .jwt(&json!({ "alg": algorithm, "kid": "first" }), &claims),
            )
        })
    };
    assert_eq!(offer("RS256", None, "more", json!(1)), None);
    for (algorithm, by, key, value, words) in [
        ("RS256", Some(&forger), "more", json!(1), "InvalidSignature"),
        ("HS256", None, "more", json!(1), "InvalidAlgorithm"),
        ("none", None, "more", json!(1), "not a JWT"),
        ("RS256", None, "google", Value::Null, "not a VM's"),
        ("RS256", None, "aud", Value::Null, "aud"),
        ("RS256", None, "iss", Value::Null, "iss"),
        ("RS256", None, "iss", json!("https://issuer.example"), "InvalidIssuer"),
        ("RS256", None, "exp", json!(1), "Expired"),
    ] {
        assert_eq!(offer(algorithm, by, key, value).unwrap(), "evidence_invalid");
        scene.site.refusal("evidence_invalid", words);
    }
    assert_eq!(count(&scene, "certs"), 1);
}

#[test]
fn gce_s_keys_are_fetched_again_for_a_new_one_at_a_bounded_rate() {
    let gce = Arc::new(Gce::default());
    let (scene, vm, start) = (Scene::new(gce.clone()), Vm::new(1), std::time::Instant::now());
    let (_verifier, machine, key) =
        (scene.site.serve(), scene.launch(vm.clone()), Signer::new("google", None, ""));
    let invented = |n: u32| {
        scene
            .offer(&vm, |_| {
                token(key.jwt(&json!({ "alg": "RS256", "kid": n.to_string() }), &json!({})))
            })
            .unwrap()
    };
    assert_eq!(invented(0), "evidence_invalid");
    // A key list that is older than the token must not cause a final refusal.
    assert!((1..20).any(|n| invented(n) == "rate_limited"));
    machine.join().assert_success();

    *gce.keys.lock().unwrap() = vec![("second", key)];
    wait_until("the new key is known", || match machine.renew().code {
        Some(3) => false,
        code => code == Some(0) || panic!("{code:?}"),
    });
    assert!(count(&scene, "certs") as u64 <= 1 + start.elapsed().as_secs() / 5);
}

#[test]
fn gce_s_group_decides_who_is_in_it_and_its_trouble_is_no_verdict() {
    let scene @ Scene { site, cloud, .. } = &Scene::new(Arc::new(Gce::default()));
    let (_verifier, machine) = (site.serve(), scene.launch(Vm::new(1)));
    cloud.world().faulty_path = "listManagedInstances";
    cloud.world().fault = Some(Fault::Status(500));
    machine.join().fails(3, "cloud_unavailable");
    site.refusal("cloud_unavailable", "instance_group is not known");
    cloud.world().fault = None;
    machine.join().assert_success();
}

#[test]
fn gce_reports_a_shielded_vm_s_endorsement_key_and_for_no_other() {
    let gce = Arc::new(Gce::default());
    let scene =
        Scene::with(gce.clone(), "", "tpm: required, endorsement: {trust: [cloud, first_use]}");
    let (_verifier, mut machine) = (scene.site.serve(), scene.launch(Vm::new(1)));
    let mut tpm = Swtpm::new(&Host::here([127, 0, 0, 1].into()), 2321, Swtpm::BLANK);
    tpm.boot(&Firmware::good());
    tpm.tool("createek -G rsa -c ek.ctx -f pem -u ek.pem");
    machine.claim += &format!(" {}", tpm.flags());

    machine.join().fails(3, "instance_incomplete");
    let other = Signer::new("other", None, "").files.run("pkey -in own.key -pubout");
    *gce.endorsement_key.lock().unwrap() = Some(other);
    machine.join().fails(1, "the cloud reports another endorsement key");
    *gce.endorsement_key.lock().unwrap() = String::from_utf8(tpm.read("ek.pem")).ok();
    for (kind, code, reason) in
        [("p384", 1, "evidence_invalid"), ("p256", 3, "instance_incomplete")]
    {
        machine
            .agent(&format!("join {} --timeout 0 --tpm-key {kind}", machine.join_flags()))
            .run()
            .fails(code, reason);
    }
    machine.join().assert_success();
    assert_eq!(scene.site.records("joined")[0]["tpm"]["trust"], "cloud");
}

#[test]
fn azure_s_name_and_chain_are_checked_on_the_one_certificate_that_signed() {
    let azure = Arc::new(Azure::new(Mode::Plain));
    let (scene, vm, Azure { signer, issuer, .. }) =
        (Scene::new(azure.clone()), Vm::new(1), &*azure);
    let (_verifier, _) = (scene.site.serve(), scene.launch(vm.clone()));
    let offer = |sign: &dyn Fn(&str) -> String| {
        scene.offer(&vm, |binding| from_base64(&sign(&Azure::document(&vm, &binding[..32]))))
    };
    let refusal = |words, sign: &dyn Fn(&str) -> String| {
        scene.site.refusal(&offer(sign).expect(words), words)["reason"].take()
    };

    let bare = Azure::leaf("metadata.azure.com", issuer, "none.crt");
    assert_eq!(offer(&|text| bare.pkcs7(text, &[issuer, &bare])), None);
    assert_eq!(offer(&|text| signer.pkcs7_by_openssl(text, "-nodetach -stream")), None);
    assert_eq!((offer(&|text| signer.pkcs7(text, &[signer])), count(&scene, "certs")), (None, 1));

    for name in
        ["evilmetadata.azure.com", "metadata.azure.com.example", "*.azure.com", "metadata.azure.us"]
    {
        let customer = Azure::leaf(name, issuer, "none.crt");
        assert_eq!(
            refusal("is not signed by metadata.azure.com", &|text| customer
                .pkcs7(text, &[signer, &customer])),
            "evidence_invalid"
        );
        refusal("lacks its signer's certificate", &|text| customer.pkcs7(text, &[signer]));
    }
    let two = format!(
        "-nodetach -signer {} -inkey {}",
        bare.files.path("own.crt"),
        bare.files.path("own.key")
    );
    refusal("one signer", &|text| signer.pkcs7_by_openssl(text, &two));
    refusal("does not match its signature", &|text| {
        signer.pkcs7_by_openssl(text, "-nodetach -md sha1")
    });
    let by_a_leaf = Azure::leaf("metadata.azure.com", &bare, "none.crt");
    refusal("chain is refused", &|text| by_a_leaf.pkcs7(text, &[&by_a_leaf, &bare]));
    let edited = scene.offer(&vm, |binding| {
        let mut evidence =
            from_base64(&signer.pkcs7(&Azure::document(&vm, &"z".repeat(32)), &[signer]));
        let bytes = &mut evidence.signed.as_mut().unwrap().0;
        let at = bytes.windows(32).position(|window| window == [b'z'; 32]).unwrap();
        bytes[at..at + 32].copy_from_slice(&binding.as_bytes()[..32]);
        evidence
    });
    scene.site.refusal(&edited.unwrap(), "does not match its signature");
}

#[test]
fn azure_s_new_root_is_named_costs_few_fetches_and_is_only_a_change_of_config() {
    let scene = Scene::new(Arc::new(Azure::new(Mode::Plain)));
    let (verifier, vm, start) = (scene.site.serve(), Vm::new(1), std::time::Instant::now());
    let root = Signer::new("New-Root", None, "");
    let issuer = Signer::new("New-Issuer", Some(&root), "");
    let signer = Azure::leaf("metadata.azure.com", &issuer, "unpublished.crt");
    scene.launch(vm.clone());
    let offer = || {
        scene.offer(&vm, |binding| {
            from_base64(&signer.pkcs7(&Azure::document(&vm, &binding[..32]), &[&signer]))
        })
    };
    assert_eq!(offer().unwrap(), "cloud_unavailable");
    scene.site.refusal("cloud_unavailable", "unknown issuer \"CN=New-Issuer\"");
    // Requests for invented issuer files use up only their own source's rate limit.
    for n in 0..8 {
        let garbage = Azure::leaf("metadata.azure.com", &issuer, &format!("{n}.crt"));
        scene.offer(&vm, |binding| {
            from_base64(&garbage.pkcs7(&Azure::document(&vm, &binding[..32]), &[&garbage]))
        });
    }
    assert!(count(&scene, "certs") as u64 <= 4 + start.elapsed().as_secs() / 15);
    Host::here(vm.address).ip("route replace local 127.0.0.1 dev lo table local src 127.0.0.2");
    scene.launch(Vm::new(2)).join().assert_success();

    // An intermediate is not trusted as a root, even though it is in the config.
    verifier.stop().assert_success();
    scene.site.write("more.crt", &(issuer.pem() + &root.pem()));
    scene.site.edit("nodeproof.yaml", "roots:", "intermediates: more.crt, roots:");
    let verifier = scene.site.serve();
    assert!(offer().is_some());
    verifier.stop().assert_success();
    scene.site.append("azure-roots.crt", &root.pem());
    let _verifier = scene.site.serve();
    assert_eq!(offer(), None);
}

#[test]
fn azure_s_vm_must_have_the_signed_id_and_a_cached_nonce_is_never_sent() {
    let azure = Arc::new(Azure::new(Mode::Plain));
    let scene = Scene::new(azure.clone());
    let (_verifier, victim) = (scene.site.serve(), Vm::new(1));
    scene.launch(victim.clone());
    // The impostor presents its own document under the victim's name.
    let poser = Vm::new(2).with(|vm| {
        (vm.name, vm.address, vm.unseen_for) = (victim.name.clone(), victim.address, Vm::DELETED)
    });
    scene.launch(poser).join().fails(3, "instance_not_found");

    let cached = scene.launch(Vm::new(3).with(|vm| vm.stale_binding = Some("0".repeat(32))));
    cached.join().fails(3, "another nonce");
    scene.site.assert_nobody_joined();
}

#[test]
fn azure_is_asked_for_one_vm_only_so_often_and_for_single_ones_when_its_lists_fail() {
    let azure = Arc::new(Azure::new(Mode::Flexible));
    let scene @ Scene { site, cloud, .. } =
        &Scene::with(azure.clone(), "calls_per_minute: 6000", "");
    let (_verifier, machine) = (site.serve(), scene.launch(Vm::new(100)));
    machine.join().assert_success();
    (0..11).for_each(|_| drop(machine.renew().assert_success()));
    // The VM has used up its rate limit. Its document cannot trigger lookups of other names, and
    // its own claims share a call.
    let document = |vm: &Vm, binding: &str| {
        from_base64(&azure.signer.pkcs7(&Azure::document(vm, &binding[..32]), &[&azure.signer]))
    };
    let (own, invented) = (Vm::new(100), scene.claim(&Vm::new(100)).replace("workers_", "other_"));
    let claim = async |claim: &str| {
        let mut caller = Caller::hello(site, claim).await;
        let proof = caller.proof(Evidence::Cloud(document(&own, &caller.binding().hex())));
        reason_of(caller.connection.ask(&proof).await)
    };
    assert!((0..3).any(|_| run(claim(&invented)) == "rate_limited"));
    cloud.world().calls.clear();
    let own_claim = scene.claim(&own);
    assert_eq!(
        run(futures_util::future::join_all((0..30).map(|_| claim(&own_claim)))),
        ["callback_unreachable"; 30]
    );
    assert!(cloud.world().calls.len() <= 10, "{:?}", cloud.world().calls);

    // The fault hits the subscription-wide list call, which a role on one resource group may not
    // make.
    cloud.world().faulty_path = "0123456789ab/providers";
    cloud.world().latency = Duration::from_millis(100);
    cloud.world().fault =
        Some(Fault::Page(200, r#"{"value": [], "nextLink": "http://198.18.255.254:1/next"}"#));
    scene.storm(30);
    site.refusal("cloud_unavailable", "nextLink is on another host");
}

#[test]
fn alibaba_s_document_passes_in_each_form_and_an_audience_cannot_add_to_it() {
    let alibaba = Arc::new(Alibaba::default());
    let (scene, vm, Alibaba(signer)) = (Scene::new(alibaba.clone()), Vm::new(1), &*alibaba);
    let (_verifier, _) = (scene.site.serve(), scene.launch(vm.clone()));
    let offer = |by: &Signer, flags: &str, content: &dyn Fn(&str) -> String, document: String| {
        scene.offer(&vm, |binding| CloudEvidence {
            document: Some(Bytes(document.into())),
            ..from_base64(&by.pkcs7_by_openssl(&content(binding), flags))
        })
    };
    let (own, forger) =
        (|binding: &str| Alibaba::with_audience(&vm, binding), Signer::new("Unknown", None, ""));
    for flags in ["-md sha1 -nodetach -nocerts -noattr", "-md sha1 -noattr", "-md sha256"] {
        assert_eq!(offer(signer, flags, &own, Alibaba::document(&vm)), None, "{flags}");
        assert!(offer(&forger, flags, &own, Alibaba::document(&vm)).is_some());
        assert!(offer(signer, flags, &|_| own("other"), Alibaba::document(&vm)).is_some());
        // Only the signed document counts, not the unsigned copy that is sent with it.
        assert!(
            offer(
                signer,
                flags,
                &|binding| Alibaba::with_audience(&Vm::new(2), binding),
                Alibaba::document(&vm)
            )
            .is_some()
        );
    }

    let id = scene.claim(&vm).rsplit('/').next().unwrap().to_owned();
    let pasted = |binding: &str| {
        Alibaba::with_audience(&Vm::new(2), &format!(r#"{binding}","instance-id":"{id}"#))
    };
    scene
        .site
        .refusal(&offer(signer, "-nodetach", &pasted, String::new()).unwrap(), "has one twice");
    let without = |_: &str| Alibaba::document(&vm);
    scene
        .site
        .refusal(&offer(signer, "-nodetach", &without, String::new()).unwrap(), "another session");
}
