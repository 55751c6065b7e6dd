//! These tests use several providers at once, and combine a cloud with nodeproof's other features.

use nodeproof_tests::lab::{Enforced, HUB};
use nodeproof_tests::{Run, wait_until};

use super::*;

#[test]
fn one_verifier_keeps_several_clouds_and_accounts_apart() {
    let Scene { site, cloud: first, .. } = &Scene::bare(Arc::new(Hetzner));
    let [second, linode, ocean] =
        [Arc::new(Hetzner) as Arc<dyn Vendor>, Arc::new(Linode), Arc::new(DigitalOcean)]
            .map(FakeCloud::start);
    second.world().secret = "s3cret-2".into();
    let (mut groups, mut entries) = (String::new(), String::new());
    for (name, cloud) in
        [("first", first), ("second", &second), ("linode", &linode), ("ocean", &ocean)]
    {
        groups +=
            &format!("  - {{name: in-{name}, cloud: {name}, every_instance_in_network: true}}\n");
        entries +=
            &format!("  {name}: {}\n", cloud.entry(site, &cloud.install_credentials(site, name)));
    }
    site.configure(&format!("{groups}clouds:\n{entries}"));
    let (listed, _verifier) = (site.list("7", &Host::here([127, 0, 0, 7].into())), site.serve());
    let seventh = |n| Vm { n: 7, ..Vm::new(n) };

    let machines = [
        first.launch(site, seventh(1)),
        second.launch(site, Vm::new(2)),
        linode.launch(site, seventh(3)),
        listed,
    ];
    for (machine, group) in machines.iter().zip(["in-first", "in-second", "in-linode", "workers"]) {
        machine.join().assert_success();
        assert_eq!(machine.status()["node"]["group"], group);
    }
    ocean
        .launch(site, seventh(4).with(|vm| vm.name = "worker-1".into()))
        .join()
        .fails(3, "name_taken");
    site.run("nodes revoke 7").fails(2, "could be");
    site.run("nodes revoke linode/worker-3").fails(1, "no instance in the config's clouds");
    site.run("nodes revoke linode/7").assert_success();
    machines[2].renew().fails(1, "revoked");

    // One account's outage does not affect another account, or make its machines appear deleted.
    second.world().fault = Some(Fault::Status(500));
    machines[0].renew().assert_success();
    machines[1].renew().fails(3, "cloud_unavailable");
    // Names are unique only inside a project.
    second.world().fault = None;
    second.world().vm(2).unseen_for = Vm::DELETED;
    first
        .launch(site, Vm::new(5).with(|vm| vm.name = "worker-2".into()))
        .join()
        .fails(3, "name_taken");
}

#[test]
fn of_two_entries_for_one_account_the_one_with_the_instance_s_network_has_it() {
    let scene @ Scene { site, cloud, .. } = &Scene::bare(Arc::new(Hetzner));
    let entry = cloud.entry(site, &cloud.install_credentials(site, "credentials"));
    let groups = ["a", "b"].map(|name| {
        format!("  - {{name: {name}, cloud: {name}, every_instance_in_network: true}}\n")
    });
    site.configure(&format!(
        "{}clouds: {{a: {entry}, b: {}}}\n",
        groups.concat(),
        entry.replace("network: 4711", "network: 4712")
    ));
    let _verifier = site.serve();
    for n in 1..=8 {
        let machine = scene.launch(Vm::new(n).with(|vm| vm.is_in_network = n <= 4));
        machine.join().assert_success();
        assert_eq!(machine.status()["node"]["group"], if n <= 4 { "a" } else { "b" });
    }
}

#[test]
#[ignore = "long"]
fn only_the_record_of_a_machine_that_the_cloud_denies_by_its_id_is_collected() {
    let scene @ Scene { site, cloud, .. } =
        &Scene::with(Arc::new(DigitalOcean), "calls_per_minute: 6000", "");
    site.prepend("collection: {interval: 5s}\ncertificates: {lifetime: 2s}");
    let _verifier = site.serve();
    scene.storm(8);
    cloud.world().vm(1).unseen_for = Vm::DELETED;
    // Every list call returns nothing, and only single lookups find the instances.
    cloud.world().hides_lists = true;
    cloud.world().calls.clear();
    std::thread::sleep(Duration::from_secs(100));
    assert_eq!(site.records("collected").len(), 0);
    wait_until("one is collected", || !site.records("collected").is_empty());
    wait_until("each was asked for", || {
        (2..=8).all(|n| cloud.world().calls.contains(&format!("/v2/droplets/{n}")))
    });
    assert_eq!(
        site.records("collected").iter().map(|record| &record["instance"]).collect::<Vec<_>>(),
        ["digitalocean/1"]
    );
}

#[test]
fn the_firmware_picks_the_provider_and_anything_else_is_the_inventory() {
    let scene @ Scene { site, .. } = &Scene::new(Arc::new(Hetzner));
    let (_verifier, mut machine) = (site.serve(), scene.launch(Vm::new(1)));
    site.list("worker-2", &machine.host);
    machine.claim = machine.claim.replace("--provider hetzner", "");
    let on = |vendor: &str, machine: &Machine| {
        let agent = machine.agent(&format!("join {} --timeout 0", machine.join_flags()));
        let script = format!(
            "mount -t tmpfs none /sys/class && mkdir -p /sys/class/dmi/id && echo {vendor} > /sys/class/dmi/id/sys_vendor && hostname worker-2.lab.example && exec \"$@\""
        );
        machine
            .host
            .command("unshare")
            .words("--mount --uts sh -c")
            .arg(script)
            .arg("sh")
            .arg(agent.get_program())
            .args(agent.get_args())
            .run()
    };
    on("QEMU", &machine).fails(2, "name it with --provider");
    on("Hetzner", &machine).assert_success();
    on("QEMU", &Machine::new(site, &machine.host, "")).assert_success();
    assert_eq!(
        site.records("joined").iter().map(|record| &record["instance"]).collect::<Vec<_>>(),
        ["hetzner/1", "inventory/worker-2"]
    );
}

#[test]
fn an_ecs_instance_is_attached_by_kubeadm_with_its_labels_and_no_shared_token() {
    let mut world = Enforced::new("ledger: cluster, unadopted_nodes: deny,");
    let (site, cloud) = (&world.site, FakeCloud::start(Arc::new(Alibaba::default())));
    let entry = cloud.entry(site, &cloud.install_credentials(site, "credentials"));
    site.configure(&format!("  - {{name: ecs, cloud: ack, match: {{tags: {{role: worker}}}}, allowed_labels: 'workload=.*'}}\nclouds: {{ack: {entry}}}\n"));
    world.issue_by("token", "");
    world.install();
    world.cluster.start_controllers("");
    let (host, _verifier) = (world.host(11), world.serve());
    let vm = Vm::new(1).with(|vm| (vm.address, vm.metadata) = (host.address, HUB.into()));
    let (mut worker, [_, name, _]) =
        (cloud.launch(&world.site, vm.clone()), cloud.vendor.identity(&vm));
    worker.host = host;
    worker.claim += " --kubeadm --label workload=gpu";

    let mut booted = worker.boot();
    booted.wait_for("lab: kubeadm joined");
    let node = world.cluster.wait_for_node(&name, &mut booted);
    assert_eq!(
        [&node["metadata"]["name"], &node["spec"]["providerID"]],
        ["cn-beijing.i-2zexq000000000000001"; 2]
    );
    wait_until("it has its label", || {
        world.cluster.get(&format!("node {name}"))["metadata"]["labels"]["workload"] == "gpu"
    });
    let token = world.site.records("joined")[0]["token_id"].take();
    let secret = format!("-n kube-system get secret bootstrap-token-{}", token.as_str().unwrap());
    wait_until("its token is gone", || world.cluster.kubectl(&secret).stderr.contains("NotFound"));
}

#[test]
fn a_proxy_in_the_environment_is_used_for_a_cloud_s_api() {
    let (mut scene, (variables, seen)) = (Scene::new(Arc::new(Hetzner)), crate::proxies::proxy());
    scene.site.environment = variables;
    let _verifier = scene.site.serve();
    scene.launch(Vm::new(1)).join().assert_success();
    assert!(seen.lock().unwrap()[0].starts_with("GET http://"));
}
