use serde_json::{Value, json};

use super::*;
use crate::lookup::fact;
use crate::recorded::{Recorded, summary_of_server};

/// The recorder put this in place of every UUID.
const ZERO: &str = "00000000-0000-0000-0000-000000000000";

fn one<T: DeserializeOwned>(azure: &Recorded, file: &str) -> T {
    json_unless_not_found(azure.reply(200, file)).unwrap().unwrap()
}

fn only<T: DeserializeOwned>(azure: &Recorded, file: &str) -> T {
    let List { mut value, next_link } = one(azure, file);
    assert_eq!((value.len(), next_link), (1, None));
    value.remove(0)
}

#[test]
fn a_recorded_plain_vm_is_described_and_is_not_running_without_its_instance_view() {
    let Some(azure) = Recorded::of("azure") else { return };
    let vm: Vm = one(&azure, "plain-vm.json");
    // The recorded interface is not this VM's, so it must give no address.
    let nics = [one(&azure, "nic.json")];
    assert_eq!(
        summary_of_server(vm.describe(&nics, &[])),
        json!({
            "id": format!("azure/{ZERO}/aks-cit-virtualmachine/testresource/{ZERO}"),
            "state": "not running: of unknown power",
            "started": "2001-02-03T04:05:06Z",
            "launched": null,
            "primary": [],
            "other": [],
            "names": [],
            "provider_id": format!(
                "azure:///subscriptions/{ZERO}/resourceGroups/aks-cit-virtualmachine/providers/\
                 Microsoft.Compute/virtualMachines/testResource"
            ),
            "facts": {
                "cloud": "own",
                "instance_id": ZERO,
                "name": "testresource",
                "resource_group": "aks-cit-virtualmachine",
                (fact::ZONE): "eastus2",
                (fact::TYPE): "Standard_D2s_v3",
            },
        })
    );
}

#[test]
fn a_recorded_uniform_vm_is_described_alike_by_single_reads_and_by_lists() {
    let Some(azure) = Recorded::of("azure") else { return };
    let read: [(Vm, Nic); 2] = [
        (one(&azure, "uniform-vm.json"), one(&azure, "nic.json")),
        (only(&azure, "uniform-vm-list.json"), only(&azure, "nic-list.json")),
    ];
    for (mut vm, mut nic) in read {
        // The VM, its interface and its instance view were recorded separately, so they are linked
        // here.
        vm.properties.instance_view = Some(one(&azure, "instance-view.json"));
        nic.id = vm.candidate_nics()[0].into();
        assert_eq!(
            summary_of_server(vm.describe(&[nic], &[])),
            json!({
                "id": format!("azure/{ZERO}/aks-cit-virtualmachinescalesetvm/testparentresource/0/{ZERO}"),
                "state": "running",
                "started": "2001-02-03T04:05:06Z",
                "launched": null,
                "primary": ["10.0.0.4"],
                "other": [],
                "names": [],
                "provider_id": format!(
                    "azure:///subscriptions/{ZERO}/resourceGroups/aks-cit-virtualmachinescalesetvm/providers/\
                     Microsoft.Compute/virtualMachineScaleSets/testParentResource/virtualMachines/0"
                ),
                "facts": {
                    "address": "10.0.0.4",
                    "cloud": "own",
                    "instance_id": ZERO,
                    "name": "vmss000000",
                    "network": "aks-cit-interface/testvnet",
                    "resource_group": "aks-cit-virtualmachinescalesetvm",
                    "scale_set": "testparentresource",
                    (fact::ZONE): "eastus2",
                    (fact::TYPE): "Standard_D2s_v3",
                },
            })
        );
    }
}

#[test]
fn a_recorded_vm_leads_to_the_list_that_has_its_interface() {
    let Some(azure) = Recorded::of("azure") else { return };
    for (file, list) in [
        ("plain-vm.json", "aks-cit-virtualmachine/providers/microsoft.network/networkinterfaces"),
        (
            "uniform-vm.json",
            "aks-cit-virtualmachinescalesetvm/providers/microsoft.compute/\
             virtualmachinescalesets/testparentresource/networkInterfaces",
        ),
    ] {
        let vm: Vm = one(&azure, file);
        let lists = vm
            .candidate_nics()
            .into_iter()
            .filter_map(|id| list_containing(id, "networkInterfaces"));
        assert_eq!(Vec::from_iter(lists), [format!("/subscriptions/{ZERO}/resourcegroups/{list}")]);
    }
}

#[test]
fn the_recorded_errors_for_a_vm_and_for_a_group_mean_gone_only_in_a_404() {
    let Some(azure) = Recorded::of("azure") else { return };
    for file in ["vm-not-found.json", "group-not-found.json"] {
        assert_eq!(json_unless_not_found::<Value>(azure.reply(404, file)), Ok(None), "{file}");
        assert!(json_unless_not_found::<Value>(azure.reply(500, file)).is_err(), "{file}");
    }
}

#[test]
fn a_404_for_the_subscription_or_from_a_proxy_is_an_error() {
    for (body, words) in [
        (r#"{"error":{"code":"SubscriptionNotFound"}}"#, "SubscriptionNotFound"),
        ("<html>ResourceNotFound</html>", ""),
        ("", ""),
    ] {
        let failure = CallError::Failed(format!("u answered 404 Not Found ({words})"));
        assert_eq!(json_unless_not_found::<Value>(Reply::of(404, body)), Err(failure));
    }
}

#[test]
fn only_a_forbidden_read_of_a_public_address_is_taken_for_none() {
    let read = |status| unless_forbidden(Reply::of(status, "{}").json::<Vec<u8>>());
    assert_eq!(read(403), Ok(Vec::new()));
    assert!(matches!(read(500), Err(CallError::Failed(_))));
}
