//! An inventory in another format, and a machine that goes by several names.

use crate::World;

#[test]
fn a_kubespray_host_is_one_machine_under_each_of_its_names() {
    let World { site, net, .. } =
        &World::with(|site| site.configure("  - {name: kube_node, node_name: short_hostname}\n"));
    let host = net.host(17);
    site.write(
        "inventory.yaml",
        &format!("[kube_node]\nnode1 ansible_host=srv17.dc.example ip={}\n", host.address),
    );

    let machine = site.claimant("srv17.dc.example", &host);
    machine.join().ok();
    assert_eq!(machine.certified_names(), ["srv17".into(), host.address.to_string()]);
    assert_eq!(site.records("joined")[0]["instance"], "inventory/node1");
    machine.renew().ok();

    // No other name is a way around its pin, or its revocation.
    let names = ["node1", "srv17", "srv17.dc.example"];
    names
        .iter()
        .for_each(|name| drop(site.claimant(name, &host).join().fails(1, "identity_conflict")));
    site.run("nodes revoke srv17.dc.example").ok();
    names.iter().for_each(|name| drop(site.claimant(name, &host).join().fails(1, "revoked")));
}
