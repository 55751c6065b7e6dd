use std::path::Path;

use super::*;

const CSV: &str = "\
name,address,group
worker-1,198.18.0.11,
gpu-1.rack-2,198.18.0.12 fd00::12,gpus
";
const INI: &str = "\
; Comments come in two kinds.
bastion ansible_host=bastion.example
[all]
worker-1 ansible_host=198.19.0.11 ip=198.18.0.11 ansible_ssh_common_args='-o A=b'  # trailing
gpu-1.rack-2:2222 ansible_host=198.18.0.99 access_ip=198.18.0.12 ip6=fd00::12
[rack_1]
worker-1
[workers:children]
rack_1
[gpus]
gpu-1.rack-2
[all:vars]
ansible_user = core
";
const ANSIBLE_YAML: &str = "\
---
all:
  vars:
    ip: '{{ ansible_host }}'
    password: !vault |
      $ANSIBLE_VAULT;1.1;AES256
    ports: [1, {a: 2}]
  hosts:
    bastion:
    worker-1: {ansible_host: 198.18.0.11}
  children:
    workers:
      children:
        rack_1:
          hosts:
            worker-1:
gpus:
  hosts:
    gpu-1.rack-2: {ip: 198.18.0.12, ip6: 'fd00::12'}
calico_rr:
  hosts: {}
";

fn same_machines(read: Result<Machines, String>) -> bool {
    let mut read = read.unwrap();
    read.notes.clear();
    read == parse(CLEAN).unwrap()
}

#[test]
fn every_format_gives_the_same_machines() {
    assert!([CSV, INI, ANSIBLE_YAML].into_iter().all(|text| same_machines(parse(text))));
    assert_eq!(parse(INI).unwrap().to_string(), "machines: 2; 1 in gpus; 1 in workers");
}

#[test]
fn what_may_surprise_is_noted() {
    let note = |groups, text| parse_with(groups, text).unwrap().notes.concat();
    let hosts = "[bastion]\njump ip=198.18.0.1\n[kube_node]\nn1 ip=198.18.0.2";
    assert!(
        note("{name: kube-node}", hosts)
            .ends_with("left out: jump, n1. The file's groups: all, bastion, kube_node")
    );
    assert!(
        note("{name: kube_node, default: true}", hosts)
            .contains("only because kube_node has `default: true`: jump.")
    );
    assert_eq!(
        note(GROUPS, "#,Server Name,IP,Provider,Role\n1,w,198.18.0.1"),
        "columns that are not read: #, Provider, Role"
    );
    assert_eq!(note(GROUPS, CSV), "");
}

#[test]
fn ansible_s_variables_and_groups_mean_what_they_do_there() {
    let hosts = "a ansible_host=198.18.0.1 ip6=fd00::1\n[db]\na\n[all]\nb ansible_host=localhost\n[ungrouped:vars]\nip=198.18.0.2\n[db:vars]\nhostname=srv";
    let machines =
        parse_with("{name: ungrouped, node_name: short_hostname}, {name: db}", hosts).unwrap();
    let facts = |name| {
        let found = machine(&machines, name);
        format!(
            "{} {} {:?}",
            found.facts[GROUP], found.facts["short_hostname"], found.primary_addresses
        )
    };
    assert_eq!(
        [facts("a"), facts("b")],
        ["db srv [198.18.0.1, fd00::1]", "ungrouped b [198.18.0.2]"]
    );
}

#[test]
fn a_spreadsheet_may_have_a_title_its_own_headings_and_its_own_columns() {
    let sheet = "sep=;\nNodes: rack 2, row 4;;;;\n\n\"Host Name\" ; Notes;IP-Address;IPv6; GROUP\n\
                 worker-1;\"two\nlines; and \"\"quotes\"\"\";198.18.0.11\n;;;;\n# retired;;198.18.0.11\n\
                 gpu-1.rack-2;19\" wide; \"198.18.0.12\";fd00::12;gpus;;\n";
    assert!(same_machines(parse(sheet)));
    assert_broken(&format!("{sheet}\n\nw;;198.18.0"), 12, "not a valid IP address");
    assert!(same_machines(parse_with(
        GROUPS,
        [CSV.replace("group", "group,note").as_bytes(), b"# \"caf\xe9"].concat()
    )));
}

#[test]
fn an_export_loads_as_it_is() {
    for sheet in [
        "Rack,Name,IP,Group\n#N/A,worker-1,198.18.0.11\n#BEZUG!,gpu-1.rack-2,198.18.0.12 fd00::12,gpus",
        "Rack,Name,IP,Group\n\"#1\",worker-1,198.18.0.11\n# a \"comment\n#todo\n,gpu-1.rack-2,198.18.0.12 fd00::12,gpus",
        "Name,IP,Group,\"Note\n(free)\"\nworker-1,198.18.0.11,,\"todo:\n# fix disk\"\n#old,198.18.0.9\n\
         gpu-1.rack-2,198.18.0.12 fd00::12,gpus,\"ok\"",
        "Name,IP Address,IPv4 Address,IPv6 Address,Group\nworker-1,198.18.0.11/24,198.18.0.11/24,\u{2014}\nPDU 1,,,,\n,,,,x\n\
         gpu-1.rack-2,fd00::12/64,198.18.0.12/32,fd00::12/64,gpus",
    ] {
        let (read, clean) = (parse(sheet).expect(sheet), parse(CLEAN).unwrap());
        assert_eq!(read.len(), 2, "{sheet}");
        for name in ["worker-1", "gpu-1.rack-2"] {
            assert_eq!(machine(&read, name), machine(&clean, name), "{sheet}");
        }
    }
    let blank = parse("name,ip\nspare,\n").unwrap();
    assert!(
        blank.has(&"spare".parse().unwrap())
            && blank.is_empty()
            && blank.notes[0].ends_with("cannot join: spare")
    );
    assert!(
        parse_with(GROUPS, b"name;ip\nw\xa0;198.18.0.1")
            .unwrap_err()
            .contains(":2: a value here is not UTF-8")
    );
}

#[test]
fn the_shared_exports_are_read_whole() {
    let shared = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared");
    if !shared.exists() {
        return eprintln!("skipped: there is no shared directory");
    }
    for (file, rows) in [
        ("excel-hash-note", 3),
        ("excel-hashNA", 3),
        ("excel-multiline-head2", 1),
        ("netbox-all-data", 1),
        ("netbox-current-view", 2),
        ("netbox-primary-ip", 1),
    ] {
        let machines =
            read_at(&shared.join(format!("cases/files/{file}.csv")), &rules(GROUPS)).expect(file);
        assert_eq!(machines.len(), rows, "{file}");
        assert_eq!(
            machine(&machines, "worker-1").primary_addresses,
            [IpAddr::from([198, 18, 0, 11])]
        );
    }
}

#[test]
fn a_spreadsheet_that_could_be_misread_is_refused_with_its_line() {
    for (text, line, words) in [
        ("name,node,ip\n", 1, "name, node mean the same"),
        ("name,ip,address\nw,198.18.0.1,198.18.0.2", 2, "ip, address have different addresses"),
        ("name,ip\nw,198.18.0.0/24", 2, "prefix length"),
        ("name,ip\n#N/A,198.18.0.1", 2, "not a valid node name"),
        ("rack,name,ip\n#R1,w,198.18.0.1\n", 2, "a row or a comment"),
        ("rack,name,ip\n#R1/U4,w,198.18.0.1\n", 2, "a row or a comment"),
        ("title\nname,ip,endorsment_key\n", 2, "nearly \"endorsement_key\""),
        ("name,ip,gruop\n", 1, "nearly \"group\""),
        ("name,adress\nw,198.18.0.1\n", 1, "`address` heading"),
        ("name,ip,note\nw,198.18.0.1,\"open\nx,198.18.0.2,\n", 2, "never closed"),
        ("name,ip\nw,198.18.0.1,gpus\n", 2, "more values"),
        ("name,ip\n,198.18.0.1\n", 2, "no name"),
        ("rack,name,ip\n#1,w,198.18.0.1\n", 2, "a row or a comment"),
        (
            &format!("name,ip,EK\nw,198.18.0.1,sha256:{}", "0".repeat(64)),
            2,
            "name that column endorsement_key",
        ),
        (
            "name,ip,provider_id\na,198.18.0.1,m://1\nb,198.18.0.2,m://1",
            3,
            "provider_id of the machine on line 2",
        ),
        ("name,ip\nw\n", 2, "ends before its address"),
        ("name,ip,group\nw,198.18.0.1,gpu\n", 2, "no inventory group"),
    ] {
        assert_broken(text, line, words);
    }
    assert!(parse_with(GROUPS, b"PK\x03\x04").unwrap_err().contains("save it as CSV"));
}

#[test]
fn an_ansible_host_is_in_the_first_group_that_the_config_names_or_the_default_or_in_none() {
    let hosts = "lone ip=198.18.0.1\nlocalhost ansible_connection=local\n[db]\n198.18.0.[2:3]\n[gpus]\nboth ip=198.18.0.4\n\
                 [workers]\nboth\n[workers:children]\nloop\n[loop:children]\nworkers\n";
    let groups = |config| {
        let machines = parse_with(config, hosts).unwrap();
        ["lone", "198.18.0.3", "both"].map(|name| {
            let found = described(&machines, name);
            found.map_or("-".into(), |machine| machine.facts[GROUP].clone())
        })
    };
    assert_eq!(groups(GROUPS), ["-", "-", "workers"]);
    assert_eq!(groups("{name: rest, default: true}, {name: gpus}"), ["rest", "rest", "gpus"]);
    assert_eq!(groups("{name: db}, {name: all}"), ["all", "db", "all"]);
}

#[test]
fn kubespray_s_ip_is_called_back_and_its_access_ip_only_certified() {
    let key = format!("sha256:{}", "ab".repeat(32));
    let line = format!(
        "[workers]\nw ansible_host=w.dc.example ip=198.18.0.1 access_ip=198.19.0.1 provider_id=metal://1 endorsement_key={key}"
    );
    let yaml = format!(
        "workers: {{hosts: {{w: {{ansible_host: w.dc.example, ip: 198.18.0.1, access_ip: 198.19.0.1, provider_id: 'metal://1', endorsement_key: '{key}'}}}}}}"
    );
    assert_eq!(parse(&line), parse(&yaml));
    let w = machine(&parse(&line).unwrap(), "w");
    assert_eq!(
        format!("{:?} {:?}", w.primary_addresses, w.other_addresses),
        "[198.18.0.1] [198.19.0.1]"
    );
    assert_eq!(
        (w.fact("fqdn"), w.fact("endorsement_key")),
        (Some("w.dc.example"), Some(key.as_str()))
    );
    assert_eq!(w.provider_id.unwrap(), "metal://1");
}

#[test]
fn an_ansible_inventory_that_could_be_misread_is_refused_with_its_line() {
    for (text, line, words) in [
        ("[workers]\nw[1:2] ip=198.18.0.1", 2, "also on line 2"),
        ("[workers]\nw ip = 198.18.0.1", 2, "key=value"),
        ("[workers]\nw ip='198.18.0.1", 2, "never closed"),
        ("[workers]\nip=198.18.0.1", 2, "[GROUP:vars]"),
        ("[workers]\nw ip=198.18.0.1\n[worker:vars]\na=b", 3, "no section defines"),
        ("[workers\nw", 1, "write a section"),
        ("[workers:child]\nw", 1, "write a section"),
        ("[workers:children]\nrak\n[rack]", 2, "no section defines"),
        ("[workers]\nw[0:999999999]", 2, "200,000"),
        ("workers:\n  hosts:\n    w:\n      ip: 198.18.0.300", 3, "not a valid IP"),
        ("workers:\n  hosts:\n    w_1: {ip: 198.18.0.1}", 3, "not a valid node name"),
        ("all:\n  hosts:\n  chidren:\n", 3, "chidren"),
    ] {
        assert_broken(text, line, words);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_encoding_separator_and_line_end_reads_like_the_clean_file(
        text in prop::sample::select(&[CLEAN, CSV, INI, ANSIBLE_YAML]),
        separator in "[,;\t]",
        end in "\r?\n|\r",
        bom in "\u{feff}?",
        encoding in 0..3,
    ) {
        let text = if text == CSV { CSV.replace(',', &separator).to_uppercase().replace("GPUS", "gpus") } else { text.into() };
        let text = if encoding == 0 { bom } else { "\u{feff}".into() } + &text.replace('\n', &end);
        let bytes: Vec<_> = match encoding {
            0 => text.into(),
            1 => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            _ => text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        };
        prop_assert!(same_machines(parse_with(GROUPS, bytes)));
    }

    #[test]
    fn no_edit_panics_and_every_error_has_a_line(
        text in prop::sample::select(&[CLEAN, CSV, INI, ANSIBLE_YAML]),
        edits in prop::collection::vec((any::<prop::sample::Index>(), "[\\[\\]:=,;\"'#\n\t \u{e9}\u{1}\u{feff}0a]{0,2}"), 1..5),
    ) {
        let mut bytes = text.as_bytes().to_vec();
        for (at, with) in edits {
            let at = at.index(bytes.len());
            bytes.splice(at..=at, with.into_bytes());
        }
        if let Err(message) = parse_with(GROUPS, bytes) {
            prop_assert!(message.split(':').nth(1).unwrap().parse::<u32>().is_ok(), "{}", message);
        }
    }
}

#[test]
fn the_manual_s_examples_are_read() {
    let blocks = include_str!("../../../../docs/inventory.md").split("```").skip(1).step_by(2);
    let blocks = blocks.filter(|block| !block.starts_with("console"));
    let count = |block: &str| {
        parse_with("{name: metal}, {name: kube_node}", block.split_once('\n').unwrap().1)
            .unwrap()
            .len()
    };
    assert_eq!(blocks.map(count).collect::<Vec<_>>(), [2, 2, 11]);
}

#[test]
fn a_stray_quote_does_not_swallow_the_rows_up_to_the_next_one() {
    for last in ["\"new\"", "\"new", "5\" disk"] {
        let text =
            format!("name,ip,note\na,198.18.0.1,\"old\nb,198.18.0.2,x\nc,198.18.0.3,{last}\n");
        assert_broken(&text, 2, "not closed");
    }
}

#[test]
fn a_kubernetes_manifest_in_an_inventory_directory_is_skipped_with_a_note() {
    let tree = [
        ("inv/hosts.ini", "[workers]\na ansible_host=198.18.0.1\n"),
        ("inv/patches/a.yaml", "---\napiVersion: v1\nkind: Pod\n"),
    ];
    let machines = read_tree("{name: workers}", "inv", &tree).unwrap();
    assert!(machines.len() == 1 && machines.notes.concat().contains("a.yaml"));
}
