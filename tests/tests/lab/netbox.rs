//! This test takes the inventory from a real NetBox, through Ansible's plug-in.

use std::process::Command;

use nodeproof_tests::lab::Lab;
use nodeproof_tests::{Run, Site, wait_until};

const CONFIGURATION: &str = "
ALLOWED_HOSTS = ['*']
DATABASES = {'default': {'ENGINE': 'django.db.backends.postgresql', 'NAME': 'postgres', 'USER': 'netbox', 'HOST': '127.0.0.1'}}
REDIS = {name: {'HOST': '127.0.0.1', 'DATABASE': number} for number, name in enumerate(['tasks', 'caching'])}
SECRET_KEY = 'lab' * 20
API_TOKEN_PEPPERS = {1: SECRET_KEY}
EXEMPT_VIEW_PERMISSIONS = ['*']
LOGIN_REQUIRED = False
ISOLATED_DEPLOYMENT = True
";

const MACHINE: &str = "
from dcim.models import *; from ipam.models import IPAddress
named = lambda model, name: model.objects.create(name=name, slug=name)
kind = DeviceType.objects.create(manufacturer=named(Manufacturer, 'lab'), model='lab', slug='lab')
device = Device.objects.create(name='worker-1', site=named(Site, 'lab'), role=named(DeviceRole, 'workers'), device_type=kind)
port = Interface.objects.create(device=device, name='eth0', type='1000base-t')
device.primary_ip4 = IPAddress.objects.create(address='198.18.0.11/16', assigned_object=port)
device.save()
";

#[test]
#[ignore = "long"]
fn a_device_in_netbox_joins_and_an_outage_of_netbox_removes_nobody() {
    let lab = Lab::new();
    let mut site = Site::init(&lab.host("198.18.0.5"), "");
    let programs = format!(
        "{}/bin",
        std::env::var("NODEPROOF_NETBOX").expect("NetBox needs tests/run --long")
    );
    site.environment.push(("LC_ALL", "C.UTF-8".into()));
    let command = |words: &str| -> Command {
        // PostgreSQL refuses to run as root.
        let mut command = site.host.command("unshare");
        command
            .words(&format!("--map-user 65534 {programs}/{words}"))
            .env("NETBOX_ROOT", site.path(""))
            .current_dir(site.path(""));
        command
    };
    std::fs::create_dir(site.path("conf")).unwrap();
    site.write("conf/configuration.py", CONFIGURATION);
    command("initdb -D db -U netbox -E UTF8 --no-sync").run().assert_success();
    let _stores = [
        command("postgres -D db -F -k .").start(),
        command("redis-server --bind 127.0.0.1").start(),
    ];
    wait_until("PostgreSQL listens", || command("pg_isready -h 127.0.0.1").run().code == Some(0));
    command("netbox migrate").run().assert_success();
    command("netbox shell -c").arg(MACHINE).run().assert_success();
    let netbox = command("netbox runserver 127.0.0.1:8000 --noreload").start();
    wait_until("NetBox listens", || {
        site.host.command("curl").words("-sf http://127.0.0.1:8000/api/status/").run().code
            == Some(0)
    });

    site.write("netbox.yml", "plugin: netbox.netbox.nb_inventory\napi_endpoint: http://127.0.0.1:8000\ngroup_by: [device_roles]\ngroup_names_raw: true\n");
    site.prepend(&format!("inventory: {{command: [{programs}/ansible-inventory, --list, -i, netbox.yml], interval: 10s, timeout: 5m}}"));
    let checked = site.run("check").stdout;
    assert!(checked.contains("machines: 1; 1 in workers"), "{checked}");
    let (_verifier, worker) = (site.serve(), site.claimant("worker-1", &lab.host("198.18.0.11")));
    worker.join().assert_success();
    drop(netbox);
    site.wait_for_record("inventory_rejected", serde_json::json!({}));
    worker.renew().assert_success();
}
