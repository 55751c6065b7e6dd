//! These tests compare how the verifier and the real `ansible-inventory` read seeded inventories.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use fastrand::Rng;
use nodeproof_tests::lab::Lab;
use nodeproof_tests::{Run, Site, wait_until};
use serde_json::{Value, json};

const GROUPS: [&str; 6] = ["a", "b", "c", "d", "e", "f"];
const HOSTS: u8 = 10;

/// Every place that can set a variable sometimes sets `rack` to a unique number, so a host's
/// address shows which place took precedence.
struct Maker {
    random: Rng,
    racks: u8,
    files: BTreeMap<String, String>,
}

impl Maker {
    fn rack(&mut self, one_in: u8) -> Option<u8> {
        self.racks += 1;
        (self.random.u8(..one_in) == 0).then_some(self.racks)
    }

    fn write(&mut self, file: &str, text: &str) {
        *self.files.entry(file.into()).or_default() += text;
    }

    fn make(seed: u64) -> BTreeMap<String, String> {
        let mut maker = Self { random: Rng::with_seed(seed), racks: 0, files: BTreeMap::new() };
        maker.write("1-base", "[all:vars]\nrack=0\nip=198.19.{{ rack }}.{{ slot }}\n");
        GROUPS.iter().for_each(|group| maker.write("1-base", &format!("[{group}]\n")));
        let mut order = GROUPS;
        maker.random.shuffle(&mut order);
        let mut yaml = json!({});
        for (at, group) in order.iter().enumerate() {
            for child in &order[at + 1..] {
                match maker.random.u8(..8) {
                    0 => maker.write("3-more", &format!("[{group}:children]\n{child}\n")),
                    1 => yaml[group]["children"][child] = Value::Null,
                    _ => {}
                }
            }
            if maker.random.u8(..3) == 0 {
                let priority = maker.random.u8(..4);
                maker.write(
                    "3-more",
                    &format!("[{group}:vars]\nansible_group_priority={priority}\n"),
                );
            }
            if let Some(rack) = maker.rack(2) {
                yaml[group]["vars"] = json!({ "rack": rack });
            }
            if let Some(rack) = maker.rack(4) {
                maker.write("3-more", &format!("[{group}:vars]\nrack = '{rack}' # a note\n"));
            }
            maker.variable_files(&format!("group_vars/{group}"), 12);
        }
        maker.variable_files("group_vars/all", 30);
        for slot in 1..=HOSTS {
            let [first, second] = [(); 2].map(|()| GROUPS[maker.random.usize(..GROUPS.len())]);
            let own = maker.rack(8).map_or(String::new(), |rack| format!(" rack=\"{rack}\""));
            maker.write("1-base", &format!("[{first}]\nh[{slot}:{slot}] slot={slot}{own}\n"));
            yaml[second]["hosts"][format!("h{slot}")] =
                maker.rack(8).map(|rack| json!({ "rack": rack })).into();
            maker.variable_files(&format!("host_vars/h{slot}"), 30);
        }
        maker.write("2-groups.yml", &format!("{yaml:#}\n"));
        maker.files
    }

    fn variable_files(&mut self, stem: &str, one_in: u8) {
        for ending in [".yml", ".yaml", ".json", "/a.yml", "/b/c", "/z.txt"] {
            if let Some(rack) = self.rack(one_in) {
                let key = format!("sha256:{}", format!("{rack:02x}").repeat(32));
                self.write(
                    &format!("{stem}{ending}"),
                    &format!("{}\n", json!({ "rack": rack, "endorsement_key": key })),
                );
            }
        }
    }
}

fn is_in(listed: &Value, group: &str, host: &str) -> bool {
    let names = |key| {
        listed[group][key].as_array().into_iter().flatten().map(|name| name.as_str().unwrap())
    };
    names("hosts").any(|own| own == host)
        || names("children").any(|child| is_in(listed, child, host))
}

/// Replaces an empty inventory with `path`, and returns what the audit log records for each
/// machine.
fn as_the_verifier_reads(site: &Site, path: &Path) -> Value {
    let mut changes = Value::Null;
    for target in [&site.path("inventory.yaml"), path] {
        let loads = site.records("inventory_loaded").len();
        std::os::unix::fs::symlink(target, site.path("next")).unwrap();
        fs::rename(site.path("next"), site.path("current")).unwrap();
        wait_until("it is loaded", || {
            assert_eq!(site.records("inventory_rejected"), [] as [Value; 0]);
            site.records("inventory_loaded").len() > loads
        });
        changes = site.records("inventory_loaded").pop().unwrap()["changes"].take();
    }
    changes
}

#[test]
fn each_host_has_the_group_the_address_and_the_tpm_that_ansible_gives_it() {
    let site = Site::init(&Lab::new().host("198.18.0.5"), "");
    site.edit("nodeproof.yaml", "\ngroups:", "\ninventory: current\ngroups:");
    site.configure("  - name: c\n  - name: a\n  - name: all\n");
    site.write("current", "nodes: []\n");
    let _verifier = site.serve();
    let program = PathBuf::from(std::env::var_os("NODEPROOF_PYTHON").unwrap())
        .with_file_name("ansible-inventory");

    for seed in 0..10 {
        let directory = site.path(&format!("seed-{seed}"));
        for (file, text) in Maker::make(seed) {
            fs::create_dir_all(directory.join(&file).parent().unwrap()).unwrap();
            fs::write(directory.join(file), text).unwrap();
        }
        let mut ansible = site.host.command(&program);
        ansible
            .env("HOME", site.path(""))
            .env("LANG", "C.UTF-8")
            .env("ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED", "1");
        let json =
            ansible.stdin(Stdio::null()).words("--list -i").arg(&directory).run().assert_success();
        let listed: Value = serde_json::from_str(&json).unwrap();
        let describe = |(host, vars): (&String, &Value)| {
            let group =
                ["c", "a"].into_iter().find(|group| is_in(&listed, group, host)).unwrap_or("all");
            let tpm = vars["endorsement_key"]
                .as_str()
                .map_or(String::new(), |key| format!(", with the TPM {key}"));
            let rack = vars["rack"].to_string().replace('"', "");
            (
                host.clone(),
                Value::from(format!(
                    "was added (at [198.19.{rack}.{}], in {group}{tpm})",
                    vars["slot"]
                )),
            )
        };
        let expected =
            Value::from_iter(listed["_meta"]["hostvars"].as_object().unwrap().iter().map(describe));

        assert_eq!(as_the_verifier_reads(&site, &directory), expected, "seed {seed}");
        if seed < 3 {
            site.write(&format!("{seed}.json"), &json);
            assert_eq!(as_the_verifier_reads(&site, &site.path(&format!("{seed}.json"))), expected);
        }
    }
}

#[test]
fn the_real_ansible_inventory_lists_machines_and_fails_when_its_source_does() {
    let lab = nodeproof_tests::lab::Lab::new();
    let mut site = nodeproof_tests::Site::init(&lab.host("198.18.0.5"), "");
    let program = std::path::Path::new(&std::env::var("NODEPROOF_PYTHON").unwrap())
        .with_file_name("ansible-inventory");
    site.environment.push(("LC_ALL", "C.UTF-8".into()));
    site.prepend(&format!(
        "inventory: {{command: [{}, --list, -i, hosts.ini]}}",
        program.display()
    ));
    site.write("hosts.ini", "[workers]\nworker-1 ansible_host=198.18.0.11\n");
    let _verifier = site.serve();
    site.claimant("worker-1", &lab.host("198.18.0.11")).join().assert_success();
    std::fs::remove_file(site.path("hosts.ini")).unwrap();
    site.run("check").fails(3, "ended with exit status");
}
