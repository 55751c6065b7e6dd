use serde_json::json;

use super::*;
use crate::recorded::{Recorded, summary_of_server};

#[test]
fn the_vendor_s_example_of_a_droplet_is_described() {
    let Some(digitalocean) = Recorded::of("digitalocean") else { return };
    let One { droplet } = digitalocean.json("droplet.json");
    assert_eq!(
        summary_of_server(droplet.describe()),
        json!({
            "id": "digitalocean/3164444",
            "state": "running",
            "started": "2020-07-21T18:37:44Z",
            "launched": null,
            "primary": ["10.128.192.124"],
            "other": ["192.241.165.154", "2604:a880:0:1010::18a:a001"],
            "names": ["example.com"],
            "provider_id": "digitalocean://3164444",
            "facts": {
                "address": "10.128.192.124",
                "cloud": "own",
                "image": "63663980",
                "instance_id": "3164444",
                "name": "example.com",
                "network": "760e09ef-dc84-11e8-981e-3cfdfeaae000",
                "tags:env:prod": "set",
                "tags:web": "set",
                (fact::ZONE): "nyc3",
                (fact::TYPE): "s-1vcpu-1gb",
            },
        })
    );
}

#[test]
fn no_droplet_is_left_out_of_the_vendor_s_example_of_a_list() {
    let Some(digitalocean) = Recorded::of("digitalocean") else { return };
    let List { droplets, links } = digitalocean.json("droplet-list.json");
    let all = droplets.0.into_iter().map(|droplet| summary_of_server(droplet.describe()));
    assert_eq!(
        Value::from_iter(all.map(|one| json!([
            one["id"],
            one["primary"],
            one["facts"]["network"]
        ]))),
        json!([
            ["digitalocean/3164444", ["10.128.192.124"], "760e09ef-dc84-11e8-981e-3cfdfeaae000"],
            ["digitalocean/3164459", ["10.128.192.138"], "760e09ef-dc84-11e8-981e-3cfdfeaae000"],
            ["digitalocean/3164412", ["10.128.192.125"], "5a4981aa-9653-4bd1-bef5-d6bff52042e4"],
        ])
    );
    assert_eq!(links, json!({ "pages": {} }));
}
