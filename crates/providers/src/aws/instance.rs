//! Converts EC2's description of an instance into the facts that the `decision` crate evaluates.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use jiff::Timestamp;
use nodeproof_decision::Instance;
use nodeproof_protocol::CloudInstance;

use super::Arn;
use crate::CallError;
use crate::lookup::Server;

/// The result of asking IAM for the role in an instance profile.
pub(super) type Role = Result<Option<String>, CallError>;

/// The names of an instance's facts. They are also the keys of a group in the config.
pub mod fact {
    pub const ACCOUNT: &str = "account";
    pub const VPC: &str = "vpc";
    pub const IMAGE: &str = "image";
    pub const INSTANCE_PROFILE: &str = "instance_profile";
    pub const ROLE: &str = nodeproof_decision::Instance::ROLE;
    pub const INSTANCE_ID: &str = "instance_id";
    pub const PRIVATE_DNS_NAME: &str = "private_dns_name";
    /// This is the host name that EC2 derives from the instance's IPv4 address, whatever the
    /// subnet's settings. kOps can use it as the node name.
    pub const IP_NAME: &str = "ip_name";
    /// Users cannot write a tag that starts with `aws:`.
    pub const AUTO_SCALING_GROUP: &str = "tag:aws:autoscaling:groupName";

    pub fn tag(key: &str) -> String {
        format!("tag:{key}")
    }
}

/// One instance in a DescribeInstances reply. A string that EC2 left out is empty.
#[derive(Debug, Clone, Default)]
pub struct Ec2Instance {
    pub id: String,
    pub owner: String,
    pub state: String,
    pub launch_time: Option<Timestamp>,
    pub zone: String,
    pub instance_type: String,
    pub vpc: String,
    pub image: String,
    pub profile_arn: String,
    pub private_dns_name: String,
    pub public_dns_name: String,
    pub public_address: Option<IpAddr>,
    pub tags: Vec<(String, String)>,
    pub interfaces: Vec<Interface>,
}

/// A network interface with its own addresses. Secondary IPv4 addresses and prefixes belong to
/// pods, and are never read.
#[derive(Debug, Clone, Default)]
pub struct Interface {
    pub device_index: Option<i32>,
    pub network_card_index: Option<i32>,
    pub attached_at: Option<Timestamp>,
    pub primary_ipv4: Option<Ipv4Addr>,
    /// Each address is paired with its `isPrimaryIpv6` flag.
    pub ipv6: Vec<(Ipv6Addr, bool)>,
}

impl Ec2Instance {
    /// Returns the name of the instance profile, if the profile is in the instance's own account.
    pub(super) fn profile(&self) -> Option<&str> {
        Arn::parse(&self.profile_arn)
            .filter(|arn| arn.account == self.owner)?
            .name_of("instance-profile")
    }

    pub(super) fn describe(&self, id: CloudInstance, role: &Role) -> Server {
        let mut facts = self.facts(role.as_ref().ok().and_then(Option::as_deref));
        if let (Some(IpAddr::V4(address)), [_, _, region, _]) =
            (self.primary_addresses().first(), &id.parts()[..])
        {
            let domain =
                if *region == "us-east-1" { "ec2".into() } else { format!("{region}.compute") };
            facts.insert(
                fact::IP_NAME.into(),
                format!("ip-{}.{domain}.internal", address.to_string().replace('.', "-")),
            );
        }
        let names = [&self.private_dns_name, &self.public_dns_name];
        Server {
            id,
            state: self.state.clone(),
            is_running: self.state == "running",
            is_deleted: self.state == "terminated",
            started: self.launch_time,
            // The first interface can never be detached, so its attach time is the first launch.
            // That time is not used in an auto scaling group, whose warm pool may keep an instance
            // stopped.
            launched: self
                .first_interface()
                .and_then(|nic| nic.attached_at)
                .filter(|_| !facts.contains_key(fact::AUTO_SCALING_GROUP)),
            private: self.primary_addresses(),
            public: self.public_address.into_iter().collect(),
            dns_names: names.into_iter().filter(|name| !name.is_empty()).cloned().collect(),
            provider_id: format!("aws:///{}/{}", self.zone, self.id),
            facts,
            unknown_facts: role
                .as_ref()
                .err()
                .map(|cause| (fact::ROLE.into(), cause.to_string()))
                .into_iter()
                .collect(),
        }
    }

    /// Finds the first interface by its index, since EC2 lists interfaces in no fixed order.
    fn first_interface(&self) -> Option<&Interface> {
        self.interfaces
            .iter()
            .find(|nic| nic.device_index == Some(0) && nic.network_card_index.unwrap_or(0) == 0)
    }

    /// Finds the primary addresses by their flag, since EC2 lists addresses in no fixed order.
    fn primary_addresses(&self) -> Vec<IpAddr> {
        let Some(nic) = self.first_interface() else { return Vec::new() };
        // The primary flag is opt-in. If there are several addresses and none has the flag, any of
        // them could belong to a pod.
        let ipv6 = match nic.ipv6[..] {
            [(only, _)] => Some(only),
            _ => nic.ipv6.iter().find_map(|(address, primary)| primary.then_some(*address)),
        };
        nic.primary_ipv4.map(IpAddr::V4).into_iter().chain(ipv6.map(IpAddr::V6)).collect()
    }

    fn facts(&self, role: Option<&str>) -> BTreeMap<String, String> {
        let fixed = [
            (fact::ACCOUNT, self.owner.as_str()),
            (Instance::ZONE, &self.zone),
            (Instance::TYPE, &self.instance_type),
            (fact::VPC, &self.vpc),
            (fact::IMAGE, &self.image),
            (fact::INSTANCE_ID, &self.id),
            (fact::PRIVATE_DNS_NAME, &self.private_dns_name),
            (fact::INSTANCE_PROFILE, self.profile().unwrap_or_default()),
            (fact::ROLE, role.unwrap_or_default()),
        ];
        let known = fixed.into_iter().filter(|(_, value)| !value.is_empty());
        let tags = self.tags.iter().map(|(key, value)| (fact::tag(key), value.clone()));
        known.map(|(name, value)| (name.to_owned(), value.to_owned())).chain(tags).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn nic(device: i32, card: Option<i32>, ipv4: &str, ipv6: &[(&str, bool)]) -> Interface {
        Interface {
            attached_at: None,
            device_index: Some(device),
            network_card_index: card,
            primary_ipv4: ipv4.parse().ok(),
            ipv6: ipv6.iter().map(|(text, primary)| (text.parse().unwrap(), *primary)).collect(),
        }
    }

    fn primaries(interfaces: Vec<Interface>) -> Vec<String> {
        let instance = Ec2Instance { interfaces, ..Default::default() };
        instance.primary_addresses().iter().map(ToString::to_string).collect()
    }

    #[test]
    fn an_ipv6_address_is_primary_by_its_flag_or_by_being_alone() {
        let only = |ipv6| primaries(vec![nic(0, None, "", ipv6)]);
        assert_eq!(only(&[("fd00::1", false)]), ["fd00::1"]);
        assert_eq!(only(&[("fd00::1", false), ("fd00::2", true)]), ["fd00::2"]);
        assert!(only(&[("fd00::1", false), ("fd00::2", false)]).is_empty());
    }

    #[test]
    fn a_tag_cannot_pose_as_a_fixed_fact_nor_a_foreign_profile_as_ours() {
        let instance = Ec2Instance {
            owner: "123456789012".into(),
            profile_arn: "arn:aws:iam::999999999999:instance-profile/worker".into(),
            tags: vec![("vpc".into(), "vpc-1".into())],
            ..Default::default()
        };
        assert_eq!(instance.facts(None).keys().collect::<Vec<_>>(), ["account", "tag:vpc"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_primary_addresses_do_not_depend_on_the_order(interfaces in Just(vec![
            nic(0, Some(0), "198.18.0.1", &[("fd00::9", false), ("fd00::1", true)]),
            nic(1, Some(0), "198.18.0.2", &[("fd00::2", true)]),
            nic(0, Some(1), "198.18.0.3", &[]),
            Interface { device_index: None, ..nic(0, None, "198.18.0.4", &[]) },
        ]).prop_shuffle()) {
            prop_assert_eq!(primaries(interfaces), ["198.18.0.1", "fd00::1"]);
        }
    }
}

#[cfg(test)]
mod recorded_tests;
