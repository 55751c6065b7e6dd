use super::*;

const W: &str = "{name: w}";
const KEY: &str = "sha256:abababababababababababababababababababababababababababababababab";

fn addresses(machines: &Machines, name: &str) -> String {
    let Instance { primary_addresses, other_addresses, .. } = machine(machines, name);
    format!("{primary_addresses:?} {other_addresses:?}")
}

#[test]
fn a_template_that_only_names_variables_is_evaluated() {
    let vars = "net: {base: 198.18, ends: [7, 8]}\nalias: '{{ net }}'\nby_host: {n.dc: 198.18.0.7}\nid: 7\n";
    for template in [
        "198.18.0.{{id}}",
        "{{ net.base }}.0.{{ net.ends[0] }}",
        "{{ alias['base'] }}.0.{{ alias.ends.0 }}",
        "{{ by_host[inventory_hostname] }}",
        "198.18.0.{{ hostvars[inventory_hostname]['id'] }}",
        "198.18.0.{{ id | default(9) }}",
    ] {
        let vars =
            format!("{vars}ip: \"{template}\"\nhostname: 'k-{{{{ inventory_hostname_short }}}}'");
        let read =
            read_tree(W, "hosts", &[("hosts", "[w]\nn.dc"), ("group_vars/w.yml", &vars)]).unwrap();
        assert_eq!(read.problems().next(), None);
        assert_eq!(addresses(&read, "n.dc"), "[198.18.0.7] []", "{template}");
        assert_eq!(machine(&read, "n.dc").fact("short_hostname"), Some("k-n"));
    }
}

#[test]
fn what_cannot_be_evaluated_keeps_that_host_out_and_no_other() {
    for (file, words) in [
        ("ip: '{{ ansible_default_ipv4.address }}'", "ansible_default_ipv4 is not set"),
        ("ip: '{{ fact | default(\"198.18.0.9\") }}'", "fact is not set"),
        ("ip: '{{ x | ipaddr }}'\nx: 198.18.0.9", "does more than name"),
        ("ip: '{% if a %}198.18.0.9{% endif %}'", "does more than name"),
        ("ip: '{{ a }}'\na: '{{ ip }}'", "without end"),
        ("ip: '{{ hostvars[\"good\"].ip }}'", "other hosts'"),
        ("ip: [198.18.0.9]", "not one value"),
        ("ansible_host: bad.example", "has no IP address"),
        ("endorsement_key: !vault |\n  $ANSIBLE_VAULT;1.1;AES256\n  3031", "encrypted"),
        ("$ANSIBLE_VAULT;1.1;AES256\n3031", "encrypted"),
        ("endorsement_key:", "is empty"),
        ("endorsement_key: '{{ tpm }}'", "tpm is not set"),
        ("endorsment_key: sha256:00", "Write endorsement_key"),
        ("kube_override_hostname: '{{ ansible_fqdn }}'", "ansible_fqdn is not set"),
        ("ipv4_stack: false", "Give it `ip6`"),
    ] {
        let hosts = "[w]\ngood ip=198.18.0.1\nbad ansible_host=198.18.0.2";
        let read =
            read_tree(W, "hosts", &[("hosts", hosts), ("host_vars/bad.yml", file)]).expect(file);
        let problem = read.problem_of(&"bad".parse().unwrap()).expect(file).to_string();
        assert!(problem.contains(words), "{problem}");
        assert!(
            read.len() == 1
                && described(&read, "good").is_some()
                && read.has(&"bad".parse().unwrap())
        );
    }
}

#[test]
fn a_variable_that_is_not_used_may_be_anything() {
    let tree = [
        (
            "hosts.ini",
            "[w]\nn ip=198.18.0.1 ansible_host='{{ lookup(1) }}' hostname={{x}}\n[other]\nbastion",
        ),
        ("group_vars/all/vault.yml", "$ANSIBLE_VAULT;1.1;AES256\n3031"),
        (
            "group_vars/all/main.yml",
            "---\na: !unsafe '{{'\nb: {1: .inf, 2: [~]}\nb: 2001-01-01\nc: !custom [x]",
        ),
        ("group_vars/all/empty.yml", "---\n# nothing\n"),
        ("group_vars/all/README.md", ": not YAML ["),
        ("host_vars/bastion.yml", ": not YAML ["),
    ];
    let read = read_tree(W, "hosts.ini", &tree).unwrap();
    assert_eq!(addresses(&read, "n"), "[198.18.0.1] []");
    assert!(read.notes[0].contains("vault.yml:1: this is encrypted"));
    let named = read_tree("{name: w, node_name: short_hostname}", "hosts.ini", &tree).unwrap();
    assert!(named.problems().next().unwrap().to_string().contains("the hostname of n"));
}

#[test]
fn kubespray_s_directory_is_read_with_the_groups_that_it_makes_as_it_runs() {
    let tpm = format!("endorsement_key: '{{{{ my_endorsement }}}}'\nmy_endorsement: {KEY}");
    let tree = [
        ("inv/10-hosts.ini", "node1 ip=198.18.0.1 ip6=fd00::1 access_ip6=fd00::2\n[kube-node]\n"),
        ("inv/20-groups.yml", "kube-node: {hosts: {node1: }}"),
        ("inv/hosts.ini.bak", "[broken"),
        ("inv/credentials/key.creds", "0123abcd"),
        (
            "inv/group_vars/k8s_cluster/a.yml",
            "ipv6_stack: true\nkube_override_hostname: 'k-{{ inventory_hostname }}'",
        ),
        ("inv/host_vars/node1/tpm", &tpm),
    ];
    let read = read_tree("{name: kube_node}", "inv", &tree).unwrap();
    let node = machine(&read, "node1");
    assert_eq!(addresses(&read, "node1"), "[198.18.0.1, fd00::1] [fd00::2]");
    let facts =
        ["name", Instance::DUAL_STACK, Instance::ENDORSEMENT_KEY].map(|fact| node.fact(fact));
    assert_eq!(facts, [Some("k-node1"), Some("true"), Some(KEY)]);
    assert_eq!(
        (read.find(&"k-node1".parse().unwrap()), &read.notes),
        ("node1".parse().ok(), &vec![])
    );
}

#[test]
fn kubespray_s_variables_pick_the_address_families() {
    for (variables, expected) in [
        ("ip=198.18.0.1 access_ip6=fd00::1", "[198.18.0.1, fd00::1] []"),
        ("ip=198.18.0.1 ip6=fd00::1 ipv4_stack=False", "[fd00::1] [198.18.0.1]"),
        ("ansible_host=fd00::1 ipv4_stack=false", "[fd00::1] []"),
        (
            "ip=198.18.0.1 ip6=fd00::1 kubelet_address='{{ ip6 }},198.18.0.2'",
            "[fd00::1, 198.18.0.2] [198.18.0.1]",
        ),
    ] {
        assert_eq!(
            addresses(&parse_with(W, format!("[w]\nn {variables}")).unwrap(), "n"),
            expected
        );
    }
    let lacking =
        parse_with("{name: w, ip_families: [ipv4, ipv6]}", "[w]\nn ip=198.18.0.1").unwrap();
    assert!(lacking.problems().next().unwrap().to_string().contains(":2: n has no Ipv6 address"));
}

#[test]
fn the_json_of_ansible_inventory_and_of_scripts_is_read() {
    for json in [
        r#"{"_meta": {"hostvars": {"n": {"ip": {"__ansible_unsafe": "198.18.0.1"}}}, "profile": "inventory_legacy"},
            "all": {"children": ["ungrouped", "w"]}, "w": {"hosts": [{"__ansible_unsafe": "n"}]}}"#,
        r#"{"w": ["n"], "_meta": {"hostvars": {"n": {"ip": "198.18.0.1"}, "stranger": {}}}}"#,
        r#"{"w": {"children": ["rack"], "vars": {"ip": "198.18.0.1"}}, "rack": {"hosts": ["n"]}}"#,
    ] {
        let read = parse_with(W, json).unwrap();
        assert_eq!(
            (addresses(&read, "n").as_str(), read.notes.len()),
            ("[198.18.0.1] []", 0),
            "{json}"
        );
    }
}

#[test]
fn what_only_ansible_could_run_is_refused_with_the_way_round() {
    for text in [
        "#!/bin/sh\necho {}",
        "---\nplugin: netbox.netbox.nb_inventory\n",
        "$ANSIBLE_VAULT;1.1\n30",
    ] {
        assert_broken(text, 1, "ansible-inventory --list");
    }
    assert!(
        read_tree(W, "inv", &[("inv/README.md", "")]).unwrap_err().contains("no inventory file")
    );
    let broken =
        read_tree(W, "hosts", &[("hosts", "[w]\nn ip=198.18.0.1"), ("host_vars/n", "a: 1\nb: [")]);
    assert!(broken.unwrap_err().contains("host_vars/n:"));
}

#[test]
fn only_an_entry_with_no_name_is_found_by_its_address() {
    let read = parse_with(W, "[w]\nnamed ip=198.18.0.1\n198.18.0.2").unwrap();
    let find = |last: &[u8]| {
        read.find_unnamed(&Vec::from_iter(last.iter().map(|n| [198, 18, 0, *n].into())))
    };
    assert_eq!((find(&[1]), find(&[9, 1, 2])), (None, "198.18.0.2".parse().ok()));
}

#[test]
fn host_vars_that_cannot_be_reached_is_an_error_and_is_not_taken_for_absent() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("hosts"), "[workers]\nw ansible_host=198.18.0.1\n").unwrap();
    std::os::unix::fs::symlink("../unmounted", dir.path().join("host_vars")).unwrap();
    let error = read_at(&dir.path().join("hosts"), &rules(W)).unwrap_err().to_string();
    assert!(error.contains("host_vars: this, or what it links to, cannot be reached"), "{error}");
}
