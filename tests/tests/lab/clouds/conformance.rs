//! Every cloud must pass these tests. To test a new cloud, add a line to `conform!`.

use std::time::Instant;

use jiff::SignedDuration;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nodeproof_evidence::metadata::Metadata;
use nodeproof_tests::{Run, wait_until};

use super::*;

macro_rules! conform {
    ($($cloud:ident: $vendor:expr, $kind:ident;)*) => {
        $(mod $cloud {
            use super::*;

            conform!(@tests $vendor;
                a_good_instance_joins_as_its_controller_manager_expects,
                an_instance_outside_the_group_is_refused_and_told_why,
                a_name_passes_on_only_when_its_owner_is_really_gone,
                a_failed_or_malformed_reply_is_never_taken_for_an_answer,
                a_throttled_verifier_stays_away_for_as_long_as_it_is_told,
                an_expired_credential_is_replaced_with_no_restart,
                a_list_is_followed_through_small_pages,
                joins_at_once_stay_inside_the_vendor_s_limit
            );
            conform!(@tests $vendor;
                #[ignore = "long"] a_thousand_joins_at_once_stay_inside_the_vendor_s_limit
            );
            conform!(@$kind $vendor);
        })*

        #[test]
        fn every_cloud_of_the_registry_is_here() {
            // AWS is tested against moto, in `aws.rs`.
            for host in nodeproof_evidence::HOSTS.iter().filter(|host| host.name() != "aws") {
                assert!([$($vendor.traits().provider),*].contains(&host.name()), "{}", host.name());
            }
        }
    };
    (@signed $vendor:expr) => {
        conform!(@tests $vendor; evidence_of_another_session_or_instance_is_refused_before_any_call);
    };
    (@unsigned $vendor:expr) => {
        conform!(@tests $vendor; strangers_stay_inside_the_budget_and_keep_no_node_out);
    };
    (@tests $vendor:expr; $($(#[$attribute:meta])* $test:ident),*) => {$(
        #[test]
        $(#[$attribute])*
        fn $test() {
            super::$test(Arc::new($vendor));
        }
    )*};
}

conform! {
    alibaba: Alibaba::default(), signed;
    azure_plain: Azure::new(Mode::Plain), signed;
    azure_flexible: Azure::new(Mode::Flexible), signed;
    azure_uniform: Azure::new(Mode::Uniform), signed;
    digitalocean: DigitalOcean, unsigned;
    gce: Gce::default(), signed;
    hetzner: Hetzner, unsigned;
    linode: Linode, unsigned;
    openstack: OpenStack, unsigned;
    scaleway: Scaleway, unsigned;
}

fn a_good_instance_joins_as_its_controller_manager_expects(vendor: Arc<dyn Vendor>) {
    let scene @ Scene { site, cloud, .. } = &Scene::new(vendor.clone());
    assert!(site.run("check").assert_success().contains("may read the instances of lab"));
    let (vm, verifier) = (Vm::new(1), site.serve());
    let (mut machine, [claim, name, provider_id]) =
        (scene.launch(vm.clone()), vendor.identity(&vm));

    // The cloud also reports the pod's address for this VM.
    cloud.reader(site, &vm, vm.pod_address).join().fails(3, "callback_unreachable");
    machine.join().assert_success();
    let node = machine.status()["node"].take();
    assert_eq!(
        (&node["name"], &node["provider_id"], &node["group"]),
        (&name.clone().into(), &provider_id.into(), &"nodes".into())
    );
    let sides = ["pub", "priv"].into_iter().filter(|_| vendor.traits().provider == "scaleway");
    let more = sides
        .map(|side| format!("{}.{side}.instances.scw.cloud", claim.rsplit('/').next().unwrap()));
    let addresses = [vm.address, vm.public_address].map(|address| address.to_string());
    assert_eq!(
        machine.certified_names(),
        Vec::from_iter([name.clone()].into_iter().chain(more).chain(addresses))
    );
    let record = site.records("joined").remove(0);
    assert_eq!(record["instance"], claim);
    assert_eq!(record["evidence"], if vendor.traits().signs { "signed document" } else { "none" });
    let shown = site.run(&format!("nodes show {name} --json")).assert_success();
    assert!(shown.contains("/zone") && shown.contains("/instance-type"), "{shown}");

    // A rebuild keeps the ID and wipes the key, so it is indistinguishable from a pod's attempt.
    machine.renew().assert_success();
    machine.wipe();
    cloud.world().vm(1).started -= SignedDuration::from_hours(48);
    machine.join().fails(1, &format!("nodes forget {claim}"));
    site.run(&format!("nodes forget {claim}")).assert_success();
    machine.join().assert_success();
    scene.assert_no_secret_is_logged(&verifier);
}

fn an_instance_outside_the_group_is_refused_and_told_why(vendor: Arc<dyn Vendor>) {
    let scene = Scene::with(vendor.clone(), "calls_per_minute: 6000", "");
    let _verifier = scene.site.serve();
    let knows_its_account = scene.claim(&Vm::new(1)).matches('/').count() > 1;
    // On these clouds only the address shows the network, so an instance without an address is in
    // no network.
    let is_known_by_address = ["hetzner", "openstack"].contains(&vendor.traits().provider);
    type Case = (fn(&mut Vm), &'static str, &'static str);
    let cases: [Case; 7] = [
        (
            |vm| vm.is_foreign = true,
            if knows_its_account { "no_group" } else { "instance_not_found" },
            "",
        ),
        (|vm| vm.is_in_network = false, "no_group", "wants network"),
        (|vm| vm.is_member = false, "no_group", "wants"),
        (|vm| vm.is_running = false, "instance_not_running", ""),
        (|vm| vm.unseen_for = Vm::DELETED, "instance_not_found", ""),
        (
            |vm| vm.has_address = false,
            if is_known_by_address { "no_group" } else { "instance_incomplete" },
            "",
        ),
        (|vm| vm.started -= SignedDuration::from_mins(62), "window_closed", ""),
    ];
    for ((change, reason, detail), n) in cases.into_iter().zip(1..) {
        scene.launch(Vm::new(n).with(change)).join().fails(3, reason);
        scene.site.refusal(reason, detail);
    }
    if !vendor.traits().signs {
        // The foreign VM from the first case now claims to be in this account.
        assert_eq!(
            scene.offer(&Vm::new(1), |_| CloudEvidence::default()).unwrap(),
            "instance_not_found"
        );
    }
    scene.site.assert_nobody_joined();

    let not_there_yet =
        scene.launch(Vm::new(9).with(|vm| vm.unseen_for = 2)).join_with_retries().run();
    assert!(not_there_yet.stderr.contains("instance_not_found"), "{not_there_yet:?}");
    not_there_yet.assert_success();
}

fn a_name_passes_on_only_when_its_owner_is_really_gone(vendor: Arc<dyn Vendor>) {
    let scene = Scene::with(vendor.clone(), "calls_per_minute: 6000", "node_name: address");
    let verifier = scene.site.serve();
    let first = scene.launch(Vm::new(1));
    first.join().assert_success();
    // These clouds' controller managers add the server's name to its Node's addresses.
    let adds_its_name =
        ["hetzner", "digitalocean", "linode", "scaleway"].contains(&vendor.traits().provider);
    assert_eq!(first.certified_names().contains(&Vm::new(1).name), adds_its_name);
    let successor = scene.launch(Vm::new(2).with(|vm| vm.address = Vm::new(1).address));
    scene.cloud.world().vm(1).is_running = false;
    successor.join().fails(3, "name_taken");
    // A takeover requires that the instance is not found for minutes, unless the cloud itself has
    // reassigned the name.
    scene.cloud.world().vm(1).unseen_for = Vm::DELETED;
    successor.join().fails(3, "name_taken");
    scene.cloud.world().is_secret_foreign = true;
    scene.site.run("check").fails(1, "lab: ");
    drop(verifier);
    if vendor.traits().has_unique_names {
        a_unique_name_passes_on_at_once(vendor);
    }
}

fn a_unique_name_passes_on_at_once(vendor: Arc<dyn Vendor>) {
    let scene @ Scene { site, cloud, .. } =
        &Scene::with(vendor.clone(), "calls_per_minute: 6000", "");
    let (verifier, namesake) = (site.serve(), |n| Vm::new(n).with(|vm| vm.name = Vm::new(1).name));
    scene.launch(Vm::new(1)).join().assert_success();
    let per_look_up = cloud.world().calls.len() as u32;
    let successor = scene.launch(namesake(2));
    // Azure's VMs cannot be renamed.
    if vendor.traits().provider != "azure" {
        cloud.world().vm(1).name = "renamed".into();
        successor.join().fails(3, "name_taken");
        cloud.world().vm(1).unseen_for = per_look_up + 1;
        successor.join().fails(3, "name_taken");
    }
    // With another account's credentials, the name's owner appears to be deleted.
    cloud.world().is_secret_foreign = true;
    assert_eq!(scene.launch(namesake(3).with(|vm| vm.is_foreign = true)).join().code, Some(3));
    cloud.world().is_secret_foreign = false;

    // The owner also appears to be deleted if the config has only a different entry.
    cloud.world().vm(1).unseen_for = Vm::DELETED;
    verifier.stop().assert_success();
    site.edit("nodeproof.yaml", "name: nodes", "name: others");
    let verifier = site.serve();
    successor.join().fails(3, "name_taken");
    verifier.stop().assert_success();
    site.edit("nodeproof.yaml", "name: others", "name: nodes");
    let _verifier = site.serve();
    successor.join().assert_success();
    assert_eq!(site.records("admitted").pop().unwrap()["replaces"], scene.claim(&Vm::new(1)));
}

fn a_failed_or_malformed_reply_is_never_taken_for_an_answer(vendor: Arc<dyn Vendor>) {
    let scene = Scene::with(vendor, "calls_per_minute: 6000", "");
    let (verifier, machine) = (scene.site.serve(), scene.launch(Vm::new(1)));
    for fault in [
        Fault::Status(500),
        Fault::Status(503),
        Fault::Status(403),
        Fault::Page(502, "<html>Bad Gateway</html>"),
        Fault::Page(404, "<html>no such upstream</html>"),
        Fault::Page(200, ""),
        Fault::Page(200, "{}"),
        Fault::Page(200, "[]"),
        Fault::Cut,
    ] {
        scene.cloud.world().fault = Some(fault);
        machine.join().fails(3, "cloud_unavailable");
    }
    scene.site.run("check").fails(1, "not what this cloud sends");
    scene.site.assert_nobody_joined();
    scene.cloud.world().fault = None;
    machine.join().assert_success();
    scene.assert_no_secret_is_logged(&verifier);
}

fn a_throttled_verifier_stays_away_for_as_long_as_it_is_told(vendor: Arc<dyn Vendor>) {
    let scene = Scene::new(vendor);
    let (_verifier, first, second) =
        (scene.site.serve(), scene.launch(Vm::new(1)), scene.launch(Vm::new(2)));
    let throttle = |machine: &Machine, seconds| {
        scene.cloud.world().fault = Some(Fault::Throttled(seconds));
        machine.join().fails(3, "rate_limited");
        scene.cloud.world().fault = None;
        scene.cloud.world().calls.len()
    };
    throttle(&first, 1);
    first.join().assert_success();
    let calls = throttle(&second, 300);
    first.renew().fails(3, "rate_limited");
    assert_eq!(scene.cloud.world().calls.len(), calls);
}

fn an_expired_credential_is_replaced_with_no_restart(vendor: Arc<dyn Vendor>) {
    let scene @ Scene { site, cloud, .. } = &Scene::with(vendor, "calls_per_minute: 6000", "");
    let (verifier, machine) = (site.serve(), scene.launch(Vm::new(1)));
    machine.join().assert_success();
    cloud.world().secret = "s3cret-2".into();
    cloud.world().sessions.clear();
    machine.renew().fails(3, "cloud_unavailable");
    site.refusal("cloud_unavailable", "answered 40");
    cloud.install_credentials(site, "credentials");
    wait_until("the new one is used", || machine.renew().code == Some(0));
    scene.assert_no_secret_is_logged(&verifier);
}

fn a_list_is_followed_through_small_pages(vendor: Arc<dyn Vendor>) {
    let scene = Scene::with(vendor, "calls_per_minute: 6000", "");
    let _verifier = scene.site.serve();
    scene.cloud.world().largest_page = 8;
    scene.cloud.world().latency = Duration::from_millis(100);
    scene.storm(30);
    assert!(scene.cloud.world().later_pages > 0);
    assert_eq!(scene.site.records("refused"), [] as [serde_json::Value; 0]);
}

fn joins_at_once_stay_inside_the_vendor_s_limit(vendor: Arc<dyn Vendor>) {
    join_at_once(vendor, 60);
}

fn a_thousand_joins_at_once_stay_inside_the_vendor_s_limit(vendor: Arc<dyn Vendor>) {
    join_at_once(vendor, 1000);
}

fn join_at_once(vendor: Arc<dyn Vendor>, machines: u32) {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let scene = Scene::new(vendor.clone());
    let _verifier = scene.site.serve();
    scene.cloud.world().latency = Duration::from_millis(100);
    scene.storm(machines);
    let World { calls, over_the_limit, .. } = &*scene.cloud.world();
    println!(
        "{}: {} calls, {} refusals",
        vendor.traits().provider,
        calls.len(),
        scene.site.records("refused").len()
    );
    assert_eq!(scene.site.ledger().as_array().unwrap().len(), machines as usize);
    assert!(
        *over_the_limit == 0 && calls.len() < 40 + machines as usize * 46 / 100,
        "{} calls",
        calls.len()
    );
}

fn evidence_of_another_session_or_instance_is_refused_before_any_call(vendor: Arc<dyn Vendor>) {
    let scene = Scene::new(vendor.clone());
    let (_verifier, victim) = (scene.site.serve(), Vm::new(1));
    let (sibling, foreigner) = (Vm::new(2), Vm::new(3).with(|vm| vm.is_foreign = true));
    for vm in [&victim, &sibling, &foreigner] {
        scene.launch(vm.clone());
    }
    let host = nodeproof_evidence::named(vendor.traits().provider).unwrap();
    let refusal = |of: &Vm, is_of_this_session: bool| {
        run(async {
            let mut caller = Caller::hello(&scene.site, &scene.claim(&victim)).await;
            let other = Caller::hello(&scene.site, &scene.claim(&victim)).await;
            let binding = if is_of_this_session { caller.binding() } else { other.binding() };
            let evidence = host
                .evidence(
                    &Metadata(vec![scene.cloud.metadata_of(of)]),
                    &nodeproof_evidence::Request {
                        binding,
                        time: jiff::Timestamp::now(),
                        sts: None,
                    },
                )
                .await
                .unwrap();
            reason_of(caller.claim(&Host::here(victim.address), evidence).await)
        })
    };
    assert_eq!(
        [refusal(&victim, false), refusal(&sibling, true), refusal(&foreigner, true)],
        ["evidence_invalid"; 3]
    );
    for garbage in [CloudEvidence::default(), from_base64(""), from_base64("MIAGCSqG")] {
        assert_eq!(scene.offer(&victim, |_| garbage).unwrap(), "evidence_invalid");
    }
    assert_eq!(scene.cloud.world().calls.len(), 0);
}

fn strangers_stay_inside_the_budget_and_keep_no_node_out(vendor: Arc<dyn Vendor>) {
    let scene = Scene::with(vendor.clone(), "calls_per_minute: 60", "");
    let (start, _verifier, burst) = (Instant::now(), scene.site.serve(), vendor.traits().burst);
    let is_within =
        || scene.cloud.world().calls.len() <= burst + 1 + start.elapsed().as_secs() as usize;
    let stranger = async |n| {
        let mut caller = Caller::hello(&scene.site, &scene.claim(&Vm::new(n))).await;
        reason_of(
            caller.connection.ask(&caller.proof(Evidence::Cloud(CloudEvidence::default()))).await,
        )
    };
    // The claims are sent one at a time, so that they share no call, until the rate limit applies.
    run(async {
        let mut n = 100;
        while scene.cloud.world().calls.len() < burst + start.elapsed().as_secs() as usize {
            assert_eq!(stranger(n).await, "instance_not_found");
            n += 1;
        }
        for n in n..n + 3 {
            stranger(n).await;
        }
    });
    assert!(is_within());

    let mut node = scene.launch(Vm::new(1)).join_with_retries().start();
    run(async {
        for wave in (1..100).take_while(|_| !node.has_ended()) {
            futures_util::future::join_all((0..50).map(|n| stranger(wave * 1000 + n))).await;
        }
    });
    node.wait().assert_success();
    assert!(is_within());
}
