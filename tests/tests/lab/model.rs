//! These tests compare a real verifier with a small model, over seeded interleavings of joins,
//! renewals, admin actions and replacements. A join has two steps, and anything can happen between
//! them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use nodeproof_protocol::message::Node;
use nodeproof_tests::lab::fleet::{Fleet, Member};
use nodeproof_tests::lab::{FakeAws, Lab};
use nodeproof_tests::{Caller, Site};

const NAMES: u32 = 2;
const STEPS: u32 = 400;

struct Machine {
    name: u32,
    /// Two callers may claim the machine, each with its own key.
    claimants: [Member; 2],
    state: &'static str,
    pinned: Option<usize>,
    is_revoked: bool,
}

#[derive(Default)]
struct Model(Vec<Machine>);

impl Model {
    fn claim(&self, machine: usize) -> &'static str {
        if self.0[machine].state == "running" { "passes" } else { "instance_not_running" }
    }

    fn finish(&mut self, machine: usize, key: usize) -> &'static str {
        let Machine { name, pinned, is_revoked, .. } = self.0[machine];
        let owner = (0..self.0.len()).find(|other| {
            *other != machine && self.0[*other].name == name && self.0[*other].pinned.is_some()
        });
        match (pinned, owner) {
            _ if is_revoked => return "revoked",
            (Some(pinned), _) if pinned != key => return "identity_conflict",
            (_, Some(owner)) if self.0[owner].state != "terminated" => return "name_taken",
            (_, Some(owner)) => self.0[owner].pinned = None,
            (_, None) => {}
        }
        self.0[machine].pinned = Some(key);
        "passes"
    }

    /// Returns each machine's key and whether it is revoked, as `nodes list` should report them.
    fn ledger(&self) -> BTreeMap<String, (Option<String>, bool)> {
        let entry = |machine: &Machine| {
            let key = machine.pinned.map(|key| machine.claimants[key].identity_key().to_string());
            (machine.claimants[0].claim(), (key, machine.is_revoked))
        };
        self.0.iter().map(entry).filter(|(_, entry)| *entry != (None, false)).collect()
    }
}

fn ledger_of(site: &Site) -> BTreeMap<String, (Option<String>, bool)> {
    let entry = |node: &serde_json::Value| {
        (
            node["instance"].as_str().unwrap().into(),
            (node["pin"]["identity_key"].as_str().map(String::from), node["state"] == "revoked"),
        )
    };
    site.ledger()
        .as_array()
        .unwrap()
        .iter()
        .map(entry)
        .filter(|(_, entry)| *entry != (None, false))
        .collect()
}

fn verdict<T>(result: &Result<T, nodeproof_agent::Error>) -> String {
    result.as_ref().map_or_else(
        |error| error.refusal().map_or(error.to_string(), |refused| refused.reason.clone()),
        |_| "passes".into(),
    )
}

#[tokio::test]
async fn every_verdict_and_the_ledger_are_the_model_s() {
    let (lab, aws) = (Lab::new(), FakeAws::start());
    let mut site = Site::init(&lab.host("198.18.0.5"), "");
    aws.serve_site(&mut site, "node_name: private_dns_name");
    let (fleet, _verifier) = (Fleet::of(&[&site]), site.serve());
    let mut random = fastrand::Rng::with_seed(
        std::env::var("NODEPROOF_SEED").map_or(1, |seed| seed.parse().unwrap()),
    );
    let (mut model, mut seen) = (Model::default(), BTreeSet::new());
    let mut under_way = VecDeque::<(u32, usize, usize, Caller, Node)>::new();

    for step in 0..STEPS {
        // The choice favors the newest machines, because the older ones are soon gone.
        let machine = model.0.len().saturating_sub(1 + random.usize(..4));
        // A started join must finish before the verifier times it out.
        let is_due = under_way.front().is_some_and(|(began, ..)| step - began > 5);
        match random.u32(..100) {
            roll if is_due || roll < 25 && !under_way.is_empty() => {
                let at = if is_due { 0 } else { random.usize(..under_way.len()) };
                let (_, machine, key, mut caller, node) = under_way.remove(at).unwrap();
                let expected = model.finish(machine, key);
                assert_eq!(verdict(&caller.finish(&node).await), expected, "step {step}");
                seen.insert(expected);
            }
            roll if model.0.is_empty() || roll >= 94 => {
                let (number, name) = (model.0.len() as u32, random.u32(..NAMES));
                let claimants = [Member::launch(&aws, number, name), Member::claiming(number)];
                model.0.push(Machine {
                    name,
                    claimants,
                    state: "running",
                    pinned: None,
                    is_revoked: false,
                });
            }
            0..70 => {
                let key = usize::from(random.u32(..4) == 0);
                let result = fleet.claim(&model.0[machine].claimants[key], site.server).await;
                assert_eq!(verdict(&result), model.claim(machine), "step {step}");
                seen.insert(model.claim(machine));
                under_way.extend(result.map(|(caller, node)| (step, machine, key, caller, node)));
            }
            70..82 => {
                let (machine, order) = (
                    &mut model.0[machine],
                    ["revoke", "reinstate", "reinstate", "forget"][random.usize(..4)],
                );
                site.run(&format!("nodes {order} {}", machine.claimants[0].claim()))
                    .assert_success();
                match order {
                    "forget" => machine.pinned = None,
                    _ => machine.is_revoked = order == "revoke",
                }
                assert_eq!(ledger_of(&site), model.ledger(), "step {step}");
            }
            _ => {
                let oldest = model.0.iter().position(|machine| machine.state != "terminated");
                let (state, machine) = [
                    ("terminated", oldest),
                    ("stopped", Some(machine)),
                    ("running", Some(machine)),
                ][random.usize(..3)];
                if let Some(number) =
                    machine.filter(|machine| model.0[*machine].state != "terminated")
                {
                    model.0[number].state = state;
                    aws.state()
                        .instances
                        .get_mut(&FakeAws::identity(number as u32).0)
                        .unwrap()
                        .state = state;
                }
            }
        }
    }
    assert_eq!(ledger_of(&site), model.ledger());
    assert_eq!(
        Vec::from_iter(seen),
        ["identity_conflict", "instance_not_running", "name_taken", "passes", "revoked"]
    );
    assert!(
        site.records("admitted").iter().any(|record| record["replaces"].is_string()),
        "no name passed on"
    );
    site.run("audit replay").assert_success();
}
