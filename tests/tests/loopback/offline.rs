//! A pipeline has the files that people write, and no key, no secret and no cluster.

use nodeproof_tests::{Finished, Site};

use crate::World;

const OBJECTS: &str = "\
apiVersion: v1
kind: Namespace
metadata: {name: another-program-s}
---
apiVersion: nodeproof.io/v1
kind: NodeGroup
metadata: {name: gpus}
spec: {labels: {tier: gpu}}
---
apiVersion: nodeproof.io/v1
kind: InventoryMachine
metadata: {name: gpu-1}
spec: {group: gpus, address: 198.18.0.21}
";

fn lint(site: &Site, objects: &str) -> Finished {
    site.write("objects.yaml", objects);
    site.offline(&format!("lint -f {}", site.path("objects.yaml").display()))
}

#[test]
fn lint_accepts_objects_as_people_save_them_and_names_each_mistake() {
    let World { site, .. } = &World::start();
    for text in [
        OBJECTS.into(),
        format!("\u{feff}{}", OBJECTS.replace('\n', "\r\n")),
        format!("---\n{OBJECTS}---\n# The end.\n"),
    ] {
        assert!(
            lint(site, &text).assert_success().contains("Groups: 1. Machines in the inventory: 1.")
        );
    }
    let twin = "---\n{apiVersion: nodeproof.io/v1, kind: InventoryMachine, metadata: {name: gpu-2}, spec: {group: gpus, address: 198.18.0.21}}";
    for (text, words) in [
        (OBJECTS.replace("labels", "lables"), "NodeGroup gpus: "),
        (OBJECTS.replace("group: gpus", "group: gpu"), "InventoryMachine gpu-1: "),
        (OBJECTS.replace("0.21", "0.321"), "198.18.0.321"),
        (OBJECTS.replace("NodeGroup", "Nodegroup"), "one of the kinds"),
        (format!("{OBJECTS}{twin}"), "InventoryMachine gpu-2: "),
        (format!("{OBJECTS}{}", twin.replace("gpu-2", "gpu-1")), "given twice"),
        (String::new(), "it has no object"),
    ] {
        let finished = lint(site, &text);
        assert!(
            finished.code == Some(2)
                && format!("{}{}", finished.stdout, finished.stderr).contains(words),
            "{words}: {finished:?}"
        );
    }
}

#[test]
fn lint_manifests_and_userdata_need_no_private_key() {
    let World { site, .. } = &World::start();
    let copy = site.replica(&site.host);
    copy.prepend("kubernetes: {kubeconfig: absent.conf, webhooks: {}}");
    copy.run("lint").assert_success();
    copy.write("join-ca.crt", &site.read("join-ca.crt"));
    let userdata =
        format!("userdata --agent-url https://example.com/agent --agent-sha256 {}", "0".repeat(64));
    let [manifests, printed] =
        ["manifests", &userdata].map(|words| copy.run(words).assert_success());
    assert!(manifests.contains("caBundle") && printed.contains(&site.pin.to_string()));

    copy.prepend("join_ca: {secret: nodeproof-join-ca}");
    let given = format!("--ca-cert {}", site.path("join-ca.crt").display());
    assert!(copy.run(&format!("manifests {given}")).assert_success().contains("caBundle"));
    assert_eq!(copy.run(&format!("{userdata} {given}")).assert_success(), printed);
    copy.configure("colour: blue\n");
    copy.run("lint").fails(2, "colour");
}
