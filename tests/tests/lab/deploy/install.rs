//! These tests run `docs/quickstart.md` on whole kubeadm clusters, from `install` to `uninstall`.

use std::process::Command;
use std::time::{Duration, Instant};

use nodeproof_tests::lab::release::{blocks, first_release};
use nodeproof_tests::lab::{Booted, Kubeadm, Kubernetes};
use nodeproof_tests::{Finished, Host, Machine, Run, binary, wait_until};
use serde_json::Value;

use super::kubeadm::{ask, join_worker, list_worker, wait_for_check, wait_for_ready};

const MANIFESTS: &str = "cat /etc/kubernetes/manifests/*.yaml";
const AUTHORIZATION_DIR: &str = "/etc/kubernetes/nodeproof";
const RATE: &str = "kube-api-qps";
const OUR_OBJECTS: &str = "get crd,clusterroles,validatingadmissionpolicies,validatingwebhookconfigurations,\
    mutatingwebhookconfigurations,secrets,configmaps,pods -A -o name";

fn quick_start(heading: &str) -> String {
    blocks("quickstart.md", heading).concat()
}

/// Returns all that the command printed, on both streams.
#[track_caller]
fn failure_of(host: &Booted, command: &str) -> String {
    host.administer(&format!("{command} 2>&1 && exit 1 || true"))
}

fn pin_in(printed: &str) -> String {
    printed.split_whitespace().rfind(|word| word.starts_with("sha256:")).unwrap().into()
}

/// Returns when each node last changed between Ready and not Ready.
fn ready_since(control: &Booted, nodes: &str) -> String {
    control.administer(&format!(
        r#"kubectl get nodes {nodes} -o json | jq -r '(.items // [.])[] | .metadata.name + " " +
        (.status.conditions[] | select(.type == "Ready") | .status + " " + .lastTransitionTime)'"#
    ))
}

fn boot_control_plane_host(world: &Kubeadm, first: &Booted) -> (Machine, Booted) {
    let (machine, copy) = (world.machine(6), world.site.path("copy.tar").display().to_string());
    let booted = world.boot(&machine, "second");
    first.script(&format!("cd /etc/kubernetes; cp admin.conf copied.conf; tar -cf {copy} copied.conf pki/{{ca,sa,front-proxy-ca}}.*"));
    booted.script(&format!("tar -C /etc/kubernetes -xf {copy}; systemctl enable kubelet"));
    (machine, booted)
}

/// Joins with kubeadm's own token.
fn kubeadm_join(control: &Booted, (name, machine): (&str, &Booted), flags: &str) {
    let join = control.administer("kubeadm token create --print-join-command 2>/dev/null");
    machine.administer(&format!(
        "systemctl enable kubelet; {} {flags} --skip-phases preflight",
        join.trim()
    ));
    wait_for_ready(control, name, "True");
}

/// A host that has nothing of the cluster but a kubeconfig.
struct Laptop<'a>(Host, &'a Kubeadm);

impl Laptop<'_> {
    /// The laptop resolves no name, so it asks the second API server.
    fn log_in(&self, control: &Booted, command: &str) {
        self.1.site.write(
            "laptop.conf",
            &control.administer(command).replace(Kubeadm::ENDPOINT, "198.18.0.6:6443"),
        );
    }

    fn run(&self, words: &str) -> Finished {
        let mut kubectl: Command = self.0.command("kubectl");
        let (home, site) = (self.1.site.path("home"), &self.1.site);
        std::fs::create_dir_all(&home).unwrap();
        let _exists =
            std::os::unix::fs::symlink(binary("nodeproof"), home.join("kubectl-nodeproof"));
        kubectl.env("PATH", format!("{}:{}", home.display(), std::env::var("PATH").unwrap()));
        kubectl
            .env("HOME", home)
            .env("KUBECONFIG", site.path("laptop.conf"))
            .words(&format!("nodeproof {words}"))
            .run()
    }

    #[track_caller]
    fn wait_for_protection(&self, hosts: usize) -> Value {
        let (began, is_whole) = (Instant::now(), |status: &Value| {
            status["protected"] == true
                && status["api_servers"]["servers"].as_object().unwrap().len() == hosts
        });
        loop {
            let finished = self.run("status --json");
            match serde_json::from_str(&finished.stdout) {
                Ok(status) if is_whole(&status) => return status,
                _ => assert!(began.elapsed() < Duration::from_secs(90), "{finished:?}"),
            }
            std::thread::sleep(Duration::from_secs(1));
        }
    }
}

#[track_caller]
fn assert_runs_a_pod(world: &Kubeadm, control: &Booted, node: &str) {
    world.site.write("pod.json", &Kubernetes::pod(node, node).to_string());
    control.administer(&format!("kubectl apply -f {}", world.site.path("pod.json").display()));
    wait_until(&format!("a pod runs on {node}"), || {
        ["Running", "Succeeded"].contains(
            &ask(control, &format!("get pod {node} -o jsonpath={{.status.phase}}")).as_str(),
        )
    });
    control.administer(&format!("kubectl delete pod {node} --force 2>/dev/null"));
}

#[test]
#[ignore = "long"]
fn a_cluster_is_protected_changed_and_left_as_it_was_and_no_honest_node_stops_being_ready() {
    let world = Kubeadm::new();
    let (first_disk, old_disk) = (world.machine(5), world.machine(11));
    let (first, old) = (world.init(&first_disk, "first"), world.boot(&old_disk, "worker-1"));
    let (second_disk, second) = boot_control_plane_host(&world, &first);
    kubeadm_join(&first, ("second", &second), "--control-plane");
    world.balance_to(&second_disk.host);
    kubeadm_join(&first, ("worker-1", &old), "");
    let honest = "first second worker-1";
    let (ready, stock_objects) = (ready_since(&first, honest), ask(&first, OUR_OBJECTS));
    assert_eq!(ready.matches(" True ").count(), 3, "{ready}");

    let pin = pin_in(&first.administer(&quick_start("Install")));
    let laptop = Laptop(world.lab.host("198.18.0.66"), &world);
    laptop.log_in(&first, "cat /etc/kubernetes/admin.conf");
    let refusal = laptop.run("enforce");
    assert!(
        refusal.code == Some(1)
            && refusal.stdout.contains("worker-1 would be shut out: it is not adopted"),
        "{refusal:?}"
    );
    assert_eq!(pin_in(&second.administer(&quick_start("Install"))), pin);
    let again = first.administer("nodeproof install 2>&1");
    assert!(!again.contains("RESTART") && pin_in(&again) == pin, "{again}");

    let kubelet = "systemctl show kubelet -p MainPID";
    let before = old.script(kubelet);
    let printed = first.administer(&quick_start("Adopt your nodes"));
    assert!(printed.contains("The cluster kubernetes is protected."), "{printed}");
    assert_eq!(old.script(kubelet), before);
    assert!(!ask(&first, "get pods -A -o name").contains("nodeproof"));
    wait_for_check(&second, 2);

    first.administer(r#"kubectl patch nodegroup workers --type merge -p '{"spec": {"labels": {"pool": "blue"}}}'"#);
    wait_until("the node has its group's label", || {
        ask(&first, "get node worker-1 --show-labels").contains("pool=blue")
    });
    list_worker(&first, "quickstart.md", 2);
    wait_until("it is listed", || {
        laptop
            .run("nodes list")
            .stdout
            .lines()
            .any(|row| row.starts_with("worker-2") && row.contains("listed"))
    });
    let (_stolen_disk, stolen) = join_worker(&world, &first, ("kubernetes", &pin), 2);
    laptop.run("nodes revoke worker-2 --note stolen").assert_success();
    // A raw request skips discovery, whose refusal kubectl prints with no reason.
    let as_kubelet = "kubectl --kubeconfig /etc/kubernetes/kubelet.conf get --raw /api/v1/services";
    // The revocation closes connections, so the first failure may give no reason.
    wait_until("the node is told why", || failure_of(&stolen, as_kubelet).contains("nodeproof"));
    drop(stolen);
    wait_until("the other replica's host knows why", || {
        second.administer("nodeproof audit explain worker-2").contains("stolen")
    });

    let announced = laptop.run("ca rotate --json").json();
    assert_eq!(announced["lacking"].as_array().unwrap().len(), 0, "{announced:#}");
    laptop.run("ca rotate --finish").assert_success();
    assert_ne!(announced["new_ca_hash"].as_str().unwrap(), pin);
    // The verifiers now show only the new CA, so a renewal proves that the agent trusts it.
    old.script("/opt/bin/nodeproof-agent renew --force");

    first.administer(&format!(
        "kubeadm upgrade apply {} --force --skip-phases preflight,addon",
        world.version
    ));
    for host in [&first, &second] {
        assert!(
            host.script("cat /etc/kubernetes/manifests/kube-controller-manager.yaml")
                .contains(RATE)
        );
    }
    laptop.log_in(&first, "kubectl -n kube-system get configmap kubeadm-config -o 'jsonpath={.data.ClusterConfiguration}' |
        kubeadm kubeconfig user --config /dev/stdin --client-name auditor --org nodeproof:viewers");
    let status = laptop.wait_for_protection(2);
    assert_eq!(
        (&status["nodes"]["by_state"]["joined"], &status["nodes"]["by_state"]["revoked"]),
        (&1.into(), &1.into())
    );
    assert!(laptop.run("audit explain worker-2").assert_success().contains("stolen"));
    assert_ne!(laptop.run("nodes revoke worker-1").code, Some(0));

    assert!(
        failure_of(&second, "nodeproof uninstall")
            .contains("would get their access back: worker-2")
    );
    for host in [&second, &first] {
        host.administer(&quick_start("Uninstall").replace('\n', " --force"));
        let manifests = host.script(MANIFESTS);
        assert!(!manifests.contains(AUTHORIZATION_DIR) && !manifests.contains(RATE), "{manifests}");
    }
    let added = |objects: &str| {
        Vec::from_iter(objects.lines().filter(|one| one.contains("nodeproof")).map(String::from))
    };
    assert_eq!(added(&ask(&first, OUR_OBJECTS)), added(&stock_objects));
    let kubeadm = ask(&first, "-n kube-system get configmap kubeadm-config -o jsonpath={.data}");
    assert!(!kubeadm.contains(AUTHORIZATION_DIR) && !kubeadm.contains(RATE), "{kubeadm}");
    assert_runs_a_pod(&world, &first, "worker-1");
    assert_eq!(ready_since(&first, honest), ready);
    let new_disk = world.machine(13);
    kubeadm_join(&first, ("worker-3", &world.boot(&new_disk, "worker-3")), "");
}

#[test]
#[ignore = "long"]
fn install_puts_everything_back_if_the_api_server_does_not_return() {
    let world = Kubeadm::new();
    let disk = world.machine(5);
    let first = world.init(&disk, "first");
    let state = || {
        let objects = ask(&first, OUR_OBJECTS)
            + &ask(&first, "-n kube-system get configmap kubeadm-config -o jsonpath={.data}");
        objects + &first.script(&format!(
            "{MANIFESTS}; cat /etc/kubernetes/nodeproof/*; find /etc/kubernetes /etc/nodeproof /var/lib/nodeproof-verifier -type f 2>/dev/null | sort || true
            systemctl is-enabled nodeproof nodeproof-follow nodeproof-revoker || true"
        ))
    };
    // `install` keeps an operator's own authorizers, and the API server cannot start with this one.
    first.administer("dpkg -i nodeproof_*.deb; mkdir /etc/kubernetes/nodeproof
        echo 'authorizers: [{type: Node, name: node}, {type: RBAC, name: rbac}, {type: Guess, name: own}]' > /etc/kubernetes/nodeproof/authorization.yaml");
    wait_until("the static pods are listed", || {
        ask(&first, OUR_OBJECTS).matches("pod/").count() == 3
    });
    let before = state();
    assert!(
        first.administer("nodeproof install --dry-run").contains("RESTART this host's API server")
    );
    assert_eq!(state(), before);

    let printed = failure_of(&first, "nodeproof install --timeout 20s");
    assert!(
        printed.contains("did not return within 20s")
            && printed.contains("The changes were put back"),
        "{printed}"
    );
    let began = Instant::now();
    while state() != before && began.elapsed() < Duration::from_secs(30) {
        std::thread::sleep(Duration::from_secs(1));
    }
    assert_eq!(state(), before);

    first.administer("rm -r /etc/kubernetes/nodeproof; nodeproof install");
    assert!(first.administer("nodeproof enforce").contains("is protected"));

    first.administer(
        "echo AWS_EC2_METADATA_DISABLED=true > /etc/default/nodeproof; systemctl restart nodeproof",
    );
    let user_data = first.administer(
        &(quick_start("AWS")
            + "kubectl wait --for condition=Accepted nodegroup ec2-workers; cat user-data.yaml"),
    );
    assert!(user_data.contains("--provider aws"), "{user_data}");
}

#[test]
#[ignore = "long"]
fn a_cluster_of_the_first_release_is_taken_over_with_its_agents_as_they_are() {
    let world = Kubeadm::new();
    let (first_disk, old_disk) = (world.machine(5), world.machine(11));
    let (first, old) = (world.init(&first_disk, "first"), world.boot(&old_disk, "worker-1"));
    let old_page = first_release().join("source/docs/quickstart.md");
    let then = |heading: &str, block: usize| {
        format!(
            "cd {}\n{}",
            first_release().join("dist").display(),
            blocks(old_page.to_str().unwrap(), heading)[block]
        )
    };
    let pin = pin_in(&first.administer(&then("The control plane", 0)));
    first.administer(&then("Bare metal", 0));
    old.script(&format!(
        "systemctl enable kubelet; {}",
        then("Bare metal", 1).replace("sha256:HEX", &pin)
    ));
    wait_for_ready(&first, "worker-1", "True");
    first.administer(&format!(
        "export NODEPROOF_CONFIG=/etc/nodeproof/nodeproof.yaml; {}",
        then("Closing the gate", 0)
    ));
    let agent =
        "sha256sum /usr/bin/nodeproof-agent; systemctl show nodeproof-resident kubelet -p MainPID";
    let (ready, agent_before) = (ready_since(&first, "first worker-1"), old.script(agent));

    assert_eq!(pin_in(&first.administer(&quick_start("Install"))), pin);
    assert!(first.administer("nodeproof enforce").contains("is protected"));
    old.script("nodeproof-agent renew --force");
    first.administer("nodeproof audit verify");

    let (second_disk, second) = boot_control_plane_host(&world, &first);
    second.administer("dpkg -i nodeproof_*.deb");
    let install = "nodeproof install --kubeconfig /etc/kubernetes/copied.conf";
    assert!(failure_of(&second, install).contains("inventory.yaml, which this host lacks"));
    second.script(&format!(
        "mkdir /etc/nodeproof; echo '{}' > /etc/nodeproof/inventory.yaml",
        first.script("tr -d \\' < /etc/nodeproof/inventory.yaml")
    ));
    second.administer(install);
    kubeadm_join(&first, ("second", &second), "--control-plane");
    world.balance_to(&second_disk.host);
    let laptop = Laptop(world.lab.host("198.18.0.66"), &world);
    laptop.log_in(&first, "cat /etc/kubernetes/admin.conf");
    laptop.wait_for_protection(2);

    let refusal = laptop.run("ca rotate --wait 0s").assert_success();
    assert!(refusal.contains("- worker-1"), "{refusal}");
    laptop.run("ca rotate --finish --wait 0s").fails(1, "some nodes lack");
    laptop.run("ca rotate --finish --renew").assert_success();
    old.script("nodeproof-agent renew --force");
    assert_runs_a_pod(&world, &first, "worker-1");
    assert_eq!((ready_since(&first, "first worker-1"), old.script(agent)), (ready, agent_before));
}
