//! The recordings hold EC2's replies as boto3 parsed them, so these tests convert them in the same
//! way as the verifier converts its SDK's replies. No recording has an IPv6 address.

use serde_json::{Value, json};

use super::*;
use crate::recorded::{Recorded, summary};

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn instance(found: &Value, owner: &Value) -> Ec2Instance {
    let index = |value: &Value| value.as_i64()?.try_into().ok();
    let interface = |nic: &Value| Interface {
        device_index: index(&nic["Attachment"]["DeviceIndex"]),
        network_card_index: index(&nic["Attachment"]["NetworkCardIndex"]),
        attached_at: text(&nic["Attachment"]["AttachTime"]).parse().ok(),
        primary_ipv4: text(&nic["PrivateIpAddress"]).parse().ok(),
        ipv6: Vec::new(),
    };
    Ec2Instance {
        id: text(&found["InstanceId"]),
        owner: text(owner),
        state: text(&found["State"]["Name"]),
        launch_time: text(&found["LaunchTime"]).parse().ok(),
        zone: text(&found["Placement"]["AvailabilityZone"]),
        instance_type: text(&found["InstanceType"]),
        vpc: text(&found["VpcId"]),
        image: text(&found["ImageId"]),
        profile_arn: text(&found["IamInstanceProfile"]["Arn"]),
        private_dns_name: text(&found["PrivateDnsName"]),
        public_dns_name: text(&found["PublicDnsName"]),
        public_address: text(&found["PublicIpAddress"]).parse().ok(),
        tags: items(&found["Tags"]).map(|tag| (text(&tag["Key"]), text(&tag["Value"]))).collect(),
        interfaces: items(&found["NetworkInterfaces"]).map(interface).collect(),
    }
}

fn summary_of_server(aws: &Recorded, case: &str) -> Vec<Value> {
    let reply: Value = aws.json(&format!("describe-instances-{case}.json"));
    let all = items(&reply["Reservations"])
        .flat_map(|one| items(&one["Instances"]).map(|found| instance(found, &one["OwnerId"])));
    let claim = |one: &Ec2Instance| format!("aws/{}/us-east-1/{}", one.owner, one.id).parse();
    all.map(|one| summary(one.describe(claim(&one).unwrap(), &Ok(None)).lookup(""))).collect()
}

#[test]
fn a_recorded_instance_of_an_auto_scaling_group_is_described() {
    let Some(aws) = Recorded::of("aws") else { return };
    assert_eq!(
        summary_of_server(&aws, "auto-scaling"),
        [json!({
            "id": "aws/123456789012/us-east-1/i-017dc2df46511d9b8",
            "state": "running",
            "started": "2023-02-23T19:55:48Z",
            "launched": null,
            "primary": ["10.0.0.247"],
            "other": ["35.173.219.217"],
            "names": ["ip-10-0-0-247.ec2.internal", "ec2-35-173-219-217.compute-1.amazonaws.com"],
            "provider_id": "aws:///us-east-1c/i-017dc2df46511d9b8",
            "facts": {
                "account": "123456789012",
                "image": "ami-0ac7415dd546fb485",
                "instance_id": "i-017dc2df46511d9b8",
                "instance_profile": "ecs-agent",
                "ip_name": "ip-10-0-0-247.ec2.internal",
                "private_dns_name": "ip-10-0-0-247.ec2.internal",
                "tag:aws:autoscaling:groupName": "c7n-ecs-test",
                "vpc": "vpc-0b5e46291a1fdd151",
                (Instance::ZONE): "us-east-1c",
                (Instance::TYPE): "t2.micro",
            },
        })]
    );
}

#[test]
fn the_primary_address_is_the_first_interface_s_though_ec2_lists_the_second_before_it() {
    let Some(aws) = Recorded::of("aws") else { return };
    let all = summary_of_server(&aws, "several-interfaces").into_iter();
    assert_eq!(
        Value::from_iter(all.map(|one| json!([
            one["provider_id"],
            one["primary"],
            one["launched"]
        ]))),
        json!([
            ["aws:///us-east-1a/i-03b80590af6c5000d", ["10.0.2.87"], "2023-10-31T10:35:07Z"],
            ["aws:///us-east-1a/i-0a3bdbed1708220a1", ["10.0.2.155"], "2023-10-31T10:35:08Z"],
            ["aws:///us-east-1a/i-0e424ef402485a38f", ["10.0.1.91"], "2023-10-31T10:35:08Z"],
        ])
    );
}

#[test]
fn recorded_instances_that_are_terminated_are_told_from_those_that_run() {
    let Some(aws) = Recorded::of("aws") else { return };
    let (gone, found): (Vec<_>, Vec<_>) =
        summary_of_server(&aws, "with-terminated").into_iter().partition(|one| one == "Terminated");
    assert_eq!(gone.len(), 10);
    assert_eq!(
        Value::from_iter(
            found.iter().map(|one| json!([one["facts"]["instance_id"], one["state"]]))
        ),
        json!([
            ["i-0dadad9a5766309d5", "running"],
            ["i-04a98c45989173c97", "running"],
            ["i-01075d2aecbb230b6", "running"],
        ])
    );
}
