mod ansible;
mod following;
mod formats;
mod limits;

use std::net::IpAddr;

use nodeproof_config::Config;
use nodeproof_config::inventory::{GROUP, NAMES};
use nodeproof_config::yaml::Source;
use nodeproof_decision::Instance;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::*;

/// Writes each `(path, text)` of `tree` to a temporary directory, and reads `main` as the
/// inventory.
fn read_tree(groups: &str, main: &str, tree: &[(&str, &str)]) -> Result<Machines, String> {
    let dir = tempfile::tempdir().unwrap();
    for (name, text) in tree {
        let path = dir.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    read_at(&dir.path().join(main), &rules(groups)).map_err(|error| error.to_string())
}

fn read_at(path: &std::path::Path, rules: &Rules) -> Result<Machines, nodeproof_system::Error> {
    format::read(Some(path), rules, &mut Files::default())
}

const CLEAN: &str = "\
nodes:
  - name: worker-1
    address: 198.18.0.11
  - name: gpu-1.rack-2
    address: [198.18.0.12, 'fd00::12']
    group: gpus
";

fn rules(groups: &str) -> Rules {
    let config = format!("cluster: c\napi: {{servers: 198.18.0.1}}\ngroups: [{groups}]");
    Rules::new(&Config::parse(&Source::new("c.yaml".as_ref(), config)).unwrap())
}

const GROUPS: &str = "{name: workers}, {name: gpus}";

fn parse_with(groups: &str, text: impl AsRef<[u8]>) -> Result<Machines, String> {
    let source = files::decode("i.yaml".as_ref(), text.as_ref());
    format::parse(&source, &rules(groups), &mut Files::default()).map_err(|e| e.to_string())
}

fn parse(text: &str) -> Result<Machines, String> {
    parse_with(GROUPS, text)
}

#[track_caller]
fn machine(machines: &Machines, name: &str) -> nodeproof_decision::Instance {
    described(machines, name).expect(name)
}

fn described(machines: &Machines, name: &str) -> Option<Instance> {
    machines.describe(&name.parse().unwrap(), &format!("inventory/{name}").parse().unwrap())
}

#[track_caller]
fn assert_broken(text: &str, line: u32, words: &str) {
    let message = parse(text).unwrap_err();
    assert!(
        message.starts_with(&format!("i.yaml:{line}: ")) && message.contains(words),
        "{message}"
    );
}

#[track_caller]
fn assert_refused(entry: &str, line: u32, words: &str) {
    assert_broken(&format!("{CLEAN}{entry}"), line, words);
}

#[test]
fn a_machine_with_no_group_is_in_the_default_one_or_else_the_first() {
    for (groups, expected) in [(GROUPS, "workers"), ("{name: gpus}, {name: b, default: true}", "b")]
    {
        let machines = parse_with(groups, CLEAN).unwrap();
        assert_eq!(machine(&machines, "worker-1").fact(GROUP), Some(expected));
        assert_eq!(machine(&machines, "gpu-1.rack-2").fact(GROUP), Some("gpus"));
    }
}

#[test]
fn a_machine_is_found_by_any_name_that_is_its_alone() {
    let machines = parse(
        "name,hostname,ip
        n1,srv17.dc.example,198.18.0.1
        n2,,198.18.0.2
        twin.a.example,,198.18.0.3
        twin.b.example,,198.18.0.4
        srv17,,198.18.0.5
        198.18.0.6,,198.18.0.6",
    )
    .unwrap();
    for (claimed, listed) in [
        ("n1", Some("n1")),
        ("srv17.dc.example", Some("n1")),
        ("srv17", Some("srv17")),
        ("n2.any.example", Some("n2")),
        ("n1.other.example", None),
        ("twin", None),
        ("198.18.0.7", None),
    ] {
        assert_eq!(
            machines.find(&claimed.parse().unwrap()),
            listed.map(|name| name.parse().unwrap()),
            "{claimed}"
        );
    }
    let n1 = machine(&machines, "n1");
    assert_eq!(NAMES.map(|fact| n1.fact(fact).unwrap()), ["n1", "srv17", "srv17.dc.example"]);
}

#[test]
fn a_naming_rule_that_gives_no_name_or_one_twice_is_refused() {
    let twins = "name,ip\ntwin.a.example,198.18.0.1\ntwin.b.example,198.18.0.2\nplain,198.18.0.3";
    let error = |rule| parse_with(&format!("{{name: w, node_name: {rule}}}"), twins).unwrap_err();
    assert!(
        error("short_hostname")
            .contains(":3: twin.b.example would be the node twin, as would the machine on line 2")
    );
    assert!(error("fqdn").contains(":4: group w names nodes by their fqdn"));
}

#[test]
fn a_name_or_an_address_is_in_it_once_however_it_is_spelled() {
    assert_refused("  - name: WORKER-1\n    address: 198.18.0.13\n", 7, "also on line 2");
    for address in ["198.18.0.11", "::ffff:198.18.0.11", "FD00:0::12"] {
        assert_refused(&format!("  - name: w\n    address: {address}\n"), 8, "also on line");
    }
    let extra = "  - name: w\n    address: 198.18.0.13\n    extra_addresses: 198.18.0.11\n";
    assert_refused(extra, 9, "also on line 3");
}

#[test]
fn what_cannot_be_one_machine_s_address_is_refused() {
    for (address, words) in [
        ("127.0.0.11", "allow_loopback"),
        ("169.254.169.254", "link-local"),
        ("0.0.0.0", "unspecified"),
        ("198.18.0.13/24", "prefix length"),
        ("worker-3.example", "host name"),
        ("[198.18.0.13, 198.18.0.14]", "one of each family"),
        ("[]", "one address"),
    ] {
        assert_refused(&format!("  - name: w\n    address: {address}\n"), 8, words);
    }
}

#[test]
fn unknown_keys_groups_and_bad_names_are_refused() {
    assert_refused("    adress: 198.18.0.13\n", 7, "adress");
    assert_refused("  - name: w\n    address: 198.18.0.13\n    group: x\n", 9, "workers, gpus");
    assert_refused("  - name: w_1\n    address: 198.18.0.13\n", 7, "not a valid node name");
}

#[test]
fn a_slip_that_is_hard_to_see_is_named() {
    assert_refused("  - name:\u{a0}w\n", 7, "no-break space");
    assert_refused("  - name:w\n", 7, "a space after the colon");
    assert_refused("  - name:\n    address: 198.18.0.13\n", 7, "Give this key a value");
    assert!(parse("\n").unwrap_err().contains("The file is empty"));
}

#[test]
fn an_emptied_file_is_broken_but_an_empty_list_is_not() {
    assert!(parse("").is_err() && parse("# nothing\n").is_err());
    assert_eq!(parse("nodes:\n").unwrap().len() + parse("nodes: []").unwrap().len(), 0);
}

#[test]
fn a_name_that_yaml_could_take_for_something_else_stays_a_name() {
    for name in ["007", "no", "1e3", "0x10", "1.10"] {
        let machines = parse(&format!("nodes:\n- name: {name}\n  address: 198.18.0.1\n")).unwrap();
        assert_eq!(machine(&machines, name).id.id(), name);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_editor_s_habits_read_like_the_clean_file(
        bom in "\u{feff}?",
        upper: bool,
        ends in prop::collection::vec("[ \t]{0,3}(\r?\n *){0,2}\r?\n", 6),
    ) {
        let text = if upper { CLEAN.replace("worker-1", "Worker-1").replace("gpu-1", "GPU-1") } else { CLEAN.into() };
        let lines: String = text.lines().zip(ends).map(|(line, end)| format!("{line}{end}")).collect();
        prop_assert_eq!(parse(&format!("{bom}{lines}")), Ok(parse(CLEAN).unwrap()));
    }
}
