//! These tests check the alerts and the dashboard.

use std::process::Command;

use nodeproof_tests::lab::Lab;
use nodeproof_tests::lab::release::source;
use nodeproof_tests::{Host, Run, Site};
use serde_json::{Value, json};

fn read(file: &str) -> String {
    std::fs::read_to_string(source("deploy/monitoring").join(file)).unwrap()
}

#[test]
fn every_alert_has_a_test_that_passes() {
    Command::new("promtool")
        .words("test rules")
        .arg(source("deploy/monitoring/alerts-test.yaml"))
        .run()
        .assert_success();
    let (alerts, tests) = (read("alerts.yaml"), read("alerts-test.yaml"));
    for name in alerts.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(tests.contains(&format!("- alertname: {name}\n")), "{name}");
    }
}

#[test]
fn every_query_parses_and_names_only_metrics_and_values_that_a_verifier_has() {
    let _lab = Lab::new();
    let site = Site::init(&Host::here([127, 0, 0, 1].into()), "");
    site.configure("monitoring: {listen: 127.0.0.1}\n");
    let (worker, _verifier) =
        (site.list("worker-1", &Host::here([127, 0, 0, 11].into())), site.serve());
    worker.join().assert_success();

    let dashboard: Value = serde_json::from_str(&read("dashboard.json")).unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    let rule = |target: &Value| json!({ "record": "panel", "expr": target["expr"].as_str().unwrap().replace("$__rate_interval", "5m") });
    site.write(
        "rules.json",
        &json!({ "groups": [{ "name": "a", "rules": Value::from_iter(targets.map(rule)) }] })
            .to_string(),
    );
    Command::new("promtool")
        .words("check rules --lint none")
        .arg(site.path("rules.json"))
        .run()
        .assert_success();

    let (queries, scrape) = (site.read("rules.json") + &read("alerts.yaml"), || {
        site.host.command("curl").words("-sf http://127.0.0.1:3989/metrics").run().assert_success()
    });
    let words = queries.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let metrics: Vec<_> = words.filter(|word| word.starts_with("nodeproof_")).collect();
    assert!(metrics.len() > 20);
    // The skipped metric needs a cluster, so `deny_list.rs` covers it.
    for name in metrics.into_iter().filter(|name| *name != "nodeproof_protection_ok") {
        let is_there = || [" ", "{"].iter().any(|end| scrape().contains(&format!("\n{name}{end}")));
        nodeproof_tests::wait_until(name, is_there);
    }
    let selectors = queries.split("{reason=").skip(1).map(|rest| rest.split('"').nth(1).unwrap());
    for reason in selectors.flat_map(|selector| selector.split('|')) {
        assert!(scrape().contains(&format!("{{reason=\"{reason}\"}}")), "{reason}");
    }
}
