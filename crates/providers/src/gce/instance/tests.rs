use serde_json::{Map, Value, json};

use super::*;
use crate::recorded::{Recorded, summary_of_server};

const PROJECT: &str = "cloud-custodian";

#[test]
fn a_recorded_instance_is_described() {
    let Some(gce) = Recorded::of("gce") else { return };
    assert_eq!(
        summary_of_server(gce.json::<Instance>("instance.json").describe(PROJECT)),
        json!({
            "id": "gce/cloud-custodian/us-central1-a/6898528043909006062",
            "state": "running",
            "started": "2023-08-26T13:21:32.726Z",
            "launched": "2023-08-26T13:20:01.777Z",
            "primary": ["10.2.0.2"],
            "other": ["34.121.168.185"],
            "names": [],
            "provider_id": "gce://cloud-custodian/us-central1-a/pro-narwhal",
            "facts": {
                "address": "10.2.0.2",
                "cloud": "own",
                "instance_id": "6898528043909006062",
                "name": "pro-narwhal",
                "network": "pro-narwhal-vpc",
                (fact::ZONE): "us-central1-a",
                (fact::TYPE): "e2-medium",
            },
        })
    );
}

#[test]
fn the_fields_that_a_list_asks_for_describe_a_recorded_instance_as_fully() {
    let Some(gce) = Recorded::of("gce") else { return };
    let (_, fields) = Instance::LIST_FIELDS.trim_end_matches(')').split_once('(').unwrap();
    let mut listed: Map<String, Value> = gce.json("instance.json");
    listed.retain(|key, _| fields.split(',').any(|field| field == key));
    assert_eq!(
        summary_of_server(Instance::deserialize(Value::from(listed)).unwrap().describe(PROJECT)),
        summary_of_server(gce.json::<Instance>("instance.json").describe(PROJECT))
    );
}
