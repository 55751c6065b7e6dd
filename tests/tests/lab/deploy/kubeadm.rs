//! These tests follow a kubeadm cluster through its life, using the manual's commands verbatim.

use std::time::{Duration, Instant};

use nodeproof_tests::lab::release::blocks;
use nodeproof_tests::lab::{Booted, Kubeadm, Kubernetes};
use nodeproof_tests::{Machine, Run, wait_until};
use serde_json::Value;

fn by_hand(heading: &str) -> String {
    blocks("by-hand.md", heading).concat()
}

/// Returns kubectl's output, which is empty while the cluster does not answer.
pub fn ask(control: &Booted, words: &str) -> String {
    control.administer(&format!("kubectl --request-timeout 10s {words} 2>/dev/null || true"))
}

#[track_caller]
pub fn wait_for_ready(control: &Booted, node: &str, status: &str) {
    let condition = format!(
        r#"get node {node} -o 'jsonpath={{.status.conditions[?(@.type=="Ready")].status}}'"#
    );
    wait_until(&format!("{node} has Ready={status}"), || ask(control, &condition) == status);
}

#[track_caller]
pub fn wait_for_check(control: &Booted, servers: usize) {
    let (mut printed, began) = (String::new(), Instant::now());
    // `check` takes a moment to notice an API server that has just started or left.
    while !printed.contains("PASSED") && began.elapsed() < Duration::from_secs(90) {
        printed = control.administer("nodeproof check && echo PASSED || true");
    }
    assert!(printed.contains("PASSED"), "{printed}");
    assert_eq!(
        printed.matches("enforces the deny list without a verifier").count(),
        servers,
        "{printed}"
    );
}

/// Boots a machine, and runs the quick start's commands on it.
pub fn join_worker(
    world: &Kubeadm,
    control: &Booted,
    (cluster, pin): (&str, &str),
    n: u8,
) -> (Machine, Booted) {
    let joining = blocks("quickstart.md", "Bare metal")[1]
        .replace("sha256:HEX", pin)
        .replace("kubernetes", cluster);
    let (name, machine) = (format!("worker-{n}"), world.machine(10 + n));
    let booted = world.boot(&machine, &name);
    booted.script(&format!("systemctl enable kubelet; cd /run/release\n{joining}"));
    wait_for_ready(control, &name, "True");
    (machine, booted)
}

/// Lists the machine as `page` does.
pub fn list_worker(control: &Booted, page: &str, n: u8) {
    control.administer(
        &blocks(page, "Bare metal")[0]
            .replace("worker-1", &format!("worker-{n}"))
            .replace(".11", &format!(".1{n}")),
    );
}

fn add_worker(world: &Kubeadm, control: &Booted, pin: &str, n: u8) -> (Machine, Booted) {
    list_worker(control, "by-hand.md", n);
    join_worker(world, control, ("prod", pin), n)
}

/// Adds a host that joins with kubeadm's own token, and whose name matches no pattern.
fn add_control_plane_host(
    world: &Kubeadm,
    (disk, first): (&Machine, &Booted),
) -> (Machine, Booted) {
    let machine = world.machine(6);
    let booted = world.boot(&machine, "second");
    let copy = world.site.path("copy.tar").display().to_string();
    first.script(&format!(
        "cd /etc; tar -cf {copy} nodeproof kubernetes/pki/{{ca,sa,front-proxy-ca}}.*"
    ));
    assert!(disk.on_disk("etc/kubernetes/nodeproof/authorization.yaml").exists());
    booted.script(&format!("tar -C /etc -xf {copy}; systemctl enable kubelet"));
    booted.administer(&blocks("rollout.md", "Control-plane hosts")[0]);
    let join = first.administer("kubeadm token create --print-join-command 2>/dev/null");
    booted.administer(&format!("{} --control-plane --skip-phases preflight", join.trim()));
    world.balance_to(&machine.host);
    wait_for_ready(first, "second", "True");
    (machine, booted)
}

#[test]
#[ignore = "long"]
fn revoked_machines_stay_out_and_honest_ones_in_through_outages_upgrades_and_a_lost_host() {
    let world = Kubeadm::new();
    let first_disk = world.machine(5);
    let first = world.init(&first_disk, "first");
    let printed = first.administer(&by_hand("The control plane"));
    let pin = printed.split_whitespace().find(|word| word.starts_with("sha256:")).unwrap();
    let (honest_disk, honest) = add_worker(&world, &first, pin, 1);
    assert!(honest.script("cat /etc/kubernetes/kubelet.conf").contains(Kubeadm::ENDPOINT));
    first.administer(&by_hand("Turning enforcement on"));
    first.administer("nodeproof check && exit 1 || true");
    first.administer(&by_hand("Revocation"));
    let (stolen_disk, stolen) = add_worker(&world, &first, pin, 2);

    let (_second_disk, second) = add_control_plane_host(&world, (&first_disk, &first));
    wait_for_check(&first, 2);
    for host in [&first, &second] {
        wait_until("its kubelet has a serving certificate", || {
            host.command("test -e /var/lib/kubelet/pki/kubelet-server-current.pem").run().code
                == Some(0)
        });
    }
    second.script("systemctl stop nodeproof");
    let printed = first.administer("nodeproof check && exit 1 || true");
    assert!(printed.contains("198.18.0.6:6443 asks no verifier"), "{printed}");

    // From here on, no verifier runs. A thief uses a copied certificate through the load balancer.
    first.script("systemctl stop nodeproof");
    world.site.write("copy.pem", &stolen.script(&format!("cat /{}", Machine::CLIENT)));
    let (thief, ca) =
        (world.lab.host("198.18.0.66"), stolen_disk.on_disk("etc/kubernetes/pki/ca.crt"));
    let curl = |path: &str| {
        let mut curl = thief.command("curl");
        curl.words(&format!(
            "-sN --resolve {0}:198.18.0.3 https://{0}{path} --cacert",
            Kubeadm::ENDPOINT
        ));
        curl.arg(&ca).arg("--cert").arg(world.site.path("copy.pem"));
        curl
    };
    let watches = [(); 4].map(|()| {
        let mut watch =
            curl("/api/v1/services?watch=1&resourceVersion=0&timeoutSeconds=100000").start();
        watch.wait_for("ADDED");
        watch
    });
    let revoked: Value =
        serde_json::from_str(&second.administer("nodeproof nodes revoke worker-2 --json")).unwrap();
    assert_eq!(revoked["effect"]["in_effect"], true, "{revoked:#}");
    assert_eq!(revoked["effect"]["api_servers"].as_array().unwrap().len(), 2);
    for watch in watches {
        watch.wait();
    }
    let is_denied = || (0..4).all(|_| curl("/api/v1/services").run().stdout.contains("revoked"));
    assert!(is_denied());
    assert_eq!(ask(&first, "get node worker-2 -o jsonpath={.spec.unschedulable}"), "true");

    drop(honest);
    wait_for_ready(&first, "worker-1", "Unknown");
    let honest = world.boot(&honest_disk, "worker-1");
    wait_for_ready(&first, "worker-1", "True");

    for host in [&first, &second] {
        host.script("systemctl start nodeproof");
    }
    first.administer(&format!(
        "kubeadm upgrade apply {} --force --skip-phases preflight,addon",
        world.version
    ));
    wait_for_check(&first, 2);
    assert!(is_denied());

    // The config names only the first host.
    wait_until("the node knows the second verifier", || {
        honest
            .script("nodeproof-agent renew >/dev/null || true; nodeproof-agent status")
            .contains("198.18.0.6:3988")
    });
    drop(first);
    wait_until("the node joins again", || {
        honest.command("nodeproof-agent renew --force").run().code == Some(0)
    });
    world.site.write("pod.json", &Kubernetes::pod("hello", "worker-1").to_string());
    second.administer(&format!("kubectl apply -f {}", world.site.path("pod.json").display()));
    wait_until("its pod runs", || ask(&second, "logs hello") == "hello\n");
    wait_for_check(&second, 1);
    assert!(is_denied());
}
