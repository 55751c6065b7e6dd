//! Converts the config's groups into the conditions that the `decision` crate matches.

use nodeproof_decision::{
    Condition, EvidenceKind, Family, Group, LabelRules, Membership, TpmRules,
};
use nodeproof_protocol::{Claim, GroupName};
use nodeproof_providers::aws::{Arn, Scope, fact};
use nodeproof_providers::kops::KopsEvidence;
use nodeproof_providers::lookup::{self, Configured};
use nodeproof_system::Error;

use crate::cluster_api;
use crate::file::{self, AwsGroup, AwsNodeName};
use crate::yaml::{Source, Spanned, Texts, line_of};
use crate::{DAY, HOUR, SECOND, YEAR, clouds, inventory, labels, tpm};

/// This is twice the number of nodes that Kubernetes supports.
const MAX_GROUPS: usize = 10_000;

pub fn groups(
    source: &Source,
    file: &file::File,
    scopes: &[Scope],
    clouds: &[Configured],
    files: tpm::Files,
) -> Result<Vec<Group>, Error> {
    let typed = file.groups();
    if typed.is_empty() && !file.has_resources() {
        let problem = "with no group, nobody can join. Add `- name: workers` under `groups`";
        return Err(source.error_on(file.groups.as_ref().map_or(1, line_of), problem));
    }
    if let Some(group) = typed.get(MAX_GROUPS) {
        return Err(source.error(&group.name, "this is over the limit of 10,000 groups"));
    }
    let group = |(index, group): (usize, &file::Group)| {
        let name = &group.name;
        if let Some(first) = typed[..index].iter().find(|g| g.name.value == name.value) {
            let first = line_of(&first.name);
            let problem = format!("group {} is also on line {first}. Rename one", name.value);
            return Err(source.error(name, problem));
        }
        let labels = labels::rules(source, group, file.kubernetes.as_ref())?;
        check_keys_apply(source, group)?;
        let cloud = group
            .cloud
            .as_ref()
            .and_then(|name| clouds.iter().find(|cloud| cloud.name == name.value));
        let cloud_has_keys =
            group.aws.is_some() || cloud.is_some_and(|cloud| cloud.kind.has_endorsement_keys);
        let tpm = tpm::rules(source, group, file.kubernetes.is_some(), cloud_has_keys, files)?;
        if let Some(wanted) = &group.machine_labels {
            let conditions = cluster_api::conditions(&wanted.value, file.is_agentless());
            let scope = Claim::CLUSTER_API.into();
            return group_with_no_evidence(
                source,
                group,
                scope,
                conditions,
                cluster_api::NAMES,
                labels,
                tpm,
            );
        }
        match (&group.aws, cloud) {
            (Some(aws), _) => aws_group(source, group, aws, scopes, labels, tpm),
            (None, Some(cloud)) => cloud_group(source, group, cloud, labels, tpm),
            // The group accepts no kind of evidence, because only the kOps listener serves a Host.
            (None, None) if group.uses_kops_hosts() => {
                let listed = inventory_group(source, group, labels, tpm)?;
                Ok(Group {
                    scope: KopsEvidence::HOSTS.into(),
                    conditions: Vec::new(),
                    evidence_kinds: Vec::new(),
                    listing_window: None,
                    ..listed
                })
            }
            (None, None) => inventory_group(source, group, labels, tpm),
        }
    };
    let with_object = |(index, typed): (usize, &file::Group)| {
        let object = typed.object.as_ref();
        let (priority, is_closed) =
            (object.map(|own| own.priority), object.is_some_and(|own| own.is_deleting));
        Ok(Group { priority, is_closed, ..group((index, typed))? })
    };
    typed.iter().enumerate().map(with_object).collect()
}

/// Returns the inventory group that has `default: true`, if any.
pub fn default_group(source: &Source, file: &file::File) -> Result<Option<GroupName>, Error> {
    let mut defaults =
        file.groups().iter().filter(|group| group.default.as_ref().is_some_and(|is| is.value));
    match (defaults.next(), defaults.next()) {
        (Some(first), Some(second)) => Err(source.error(
            &second.name,
            format!("{} is the default group already. Keep one", first.name.value),
        )),
        (first, _) => Ok(first.map(|group| group.name.value.clone())),
    }
}

/// Rejects keys that belong to another kind of group. They would be ignored, so the group would not
/// mean what it appears to.
fn check_keys_apply(source: &Source, group: &file::Group) -> Result<(), Error> {
    let (has_cloud, has_aws) = (group.cloud.is_some(), group.aws.is_some());
    let misplaced = [
        (
            group.kops_hosts.as_ref().map(line_of),
            has_aws || has_cloud,
            "kops_hosts is for a group with no `aws` and no `cloud`",
        ),
        (
            group.machine_labels.as_ref().map(line_of),
            has_aws || has_cloud || group.uses_kops_hosts(),
            "machine_labels is for a group with no `aws`, `cloud` or `kops_hosts`",
        ),
        (group.cloud.as_ref().map(line_of), has_aws, "a group has `aws` or `cloud`, not both"),
        (group.r#match.as_ref().map(line_of), !has_cloud, "`match` is for a group with `cloud`"),
        (
            group.every_instance_in_network.as_ref().map(line_of),
            !has_cloud,
            "this key is for a group with `cloud`",
        ),
        (
            group.node_name.as_ref().map(line_of),
            has_aws,
            "put node_name in the group's `aws` section",
        ),
        (
            group.default.as_ref().map(line_of),
            !group.uses_inventory(),
            "only an inventory group can be the default",
        ),
    ];
    let first = misplaced
        .into_iter()
        .find_map(|(line, is_misplaced, problem)| Some((line.filter(|_| is_misplaced)?, problem)));
    first.map_or(Ok(()), |(line, problem)| Err(source.error_on(line, problem)))
}

fn cloud_group(
    source: &Source,
    group: &file::Group,
    cloud: &Configured,
    labels: LabelRules,
    tpm: TpmRules,
) -> Result<Group, Error> {
    let (scope, conditions) = (cloud.scope.clone(), clouds::conditions(source, group, cloud)?);
    let kind = if cloud.kind.has_evidence { EvidenceKind::Document } else { EvidenceKind::Nobody };
    Ok(Group {
        evidence_kinds: vec![kind],
        ..group_with_no_evidence(
            source,
            group,
            scope,
            conditions,
            lookup::fact::NAMES,
            labels,
            tpm,
        )?
    })
}

/// Returns a group of the machines in `scope` that meet the conditions.
fn group_with_no_evidence(
    source: &Source,
    group: &file::Group,
    scope: String,
    conditions: Vec<Condition>,
    name_facts: [&str; 3],
    labels: LabelRules,
    tpm: TpmRules,
) -> Result<Group, Error> {
    Ok(Group {
        name: group.name.value.clone(),
        scope,
        conditions,
        evidence_kinds: vec![EvidenceKind::Nobody],
        membership: matched(source, group)?,
        name_from: name_from(source, group, name_facts)?,
        families: families(source, group)?,
        labels,
        tpm: tpm.into(),
        listing_window: None,
        has_controller_manager: group.cloud_provider.is_some(),
        priority: None,
        is_closed: false,
    })
}

fn matched(source: &Source, group: &file::Group) -> Result<Membership, Error> {
    let join_window = source.duration("join_window", &group.join_window, SECOND..=YEAR)?;
    Ok(Membership::Matched { join_window: join_window.unwrap_or(HOUR) })
}

/// Returns the fact from which node names are taken. The first of `facts` is the default.
fn name_from(source: &Source, group: &file::Group, facts: [&str; 3]) -> Result<String, Error> {
    match &group.node_name {
        None => Ok(facts[0].into()),
        Some(given) if facts.contains(&given.value.as_str()) => Ok(given.value.clone()),
        Some(given) => {
            Err(source.error(given, format!("here node_name takes one of {}", facts.join(", "))))
        }
    }
}

fn inventory_group(
    source: &Source,
    group: &file::Group,
    labels: LabelRules,
    tpm: TpmRules,
) -> Result<Group, Error> {
    if let Some(window) = group.join_window.as_ref().filter(|_| group.uses_kops_hosts()) {
        return Err(
            source.error(window, "a Host has a key of its own, and so no join_window. Remove it")
        );
    }
    let window = source.duration("join_window", &group.join_window, SECOND..=YEAR)?;
    let name = group.name.value.clone();
    Ok(Group {
        scope: inventory::SCOPE.into(),
        conditions: vec![Condition {
            fact: inventory::GROUP.into(),
            any_of: vec![name.to_string()],
        }],
        evidence_kinds: vec![EvidenceKind::Nobody],
        membership: Membership::Listed,
        name_from: name_from(source, group, inventory::NAMES)?,
        families: families(source, group)?,
        labels,
        tpm: tpm.into(),
        name,
        listing_window: Some(window.unwrap_or(DAY)),
        has_controller_manager: group.cloud_provider.is_some(),
        priority: None,
        is_closed: false,
    })
}

fn aws_group(
    source: &Source,
    group: &file::Group,
    aws: &AwsGroup,
    scopes: &[Scope],
    labels: LabelRules,
    tpm: TpmRules,
) -> Result<Group, Error> {
    let scope = scopes.iter().find(|s| (&s.account, &s.region) == (&aws.account, &aws.region));
    let scope = scope.expect("there is a scope for every group");
    let narrowing = narrowing_conditions(source, aws, scope)?;
    if narrowing.is_empty() && aws.every_instance_in_vpc != Some(true) {
        let problem = format!(
            "group {} would admit every instance in its VPC. Add instance_profile, role, \
             auto_scaling_group, tags or image; or say `every_instance_in_vpc: true`",
            group.name.value
        );
        return Err(source.error(&group.name, problem));
    }

    let mut evidence_kinds = vec![EvidenceKind::Instance];
    if let Some(accept) = aws.accept_role_credentials.as_ref().filter(|accept| accept.value) {
        let roles = narrowing.iter().find(|condition| condition.fact == fact::ROLE);
        let roles = roles.ok_or_else(|| {
            source.error(
                accept,
                "accept_role_credentials needs `role`, which names the role to accept",
            )
        })?;
        evidence_kinds.extend(roles.any_of.iter().cloned().map(EvidenceKind::Role));
    }

    let account = Condition { fact: fact::ACCOUNT.into(), any_of: vec![aws.account.to_string()] };
    let vpc = condition(source, fact::VPC, &aws.vpc, |text| prefixed("vpc-", text))?;
    Ok(Group {
        name: group.name.value.clone(),
        scope: Claim::aws_scope(&aws.account, &aws.region),
        conditions: [account, vpc].into_iter().chain(narrowing).collect(),
        evidence_kinds,
        membership: matched(source, group)?,
        name_from: match aws.node_name {
            None | Some(AwsNodeName::InstanceId) => fact::INSTANCE_ID.into(),
            Some(AwsNodeName::PrivateDnsName) => fact::PRIVATE_DNS_NAME.into(),
            Some(AwsNodeName::IpName) => fact::IP_NAME.into(),
        },
        families: families(source, group)?,
        labels,
        tpm: tpm.into(),
        listing_window: None,
        has_controller_manager: group.cloud_provider.is_some(),
        priority: None,
        is_closed: false,
    })
}

/// Returns the conditions that select some of a VPC's instances.
fn narrowing_conditions(
    source: &Source,
    aws: &AwsGroup,
    scope: &Scope,
) -> Result<Vec<Condition>, Error> {
    type Convert<'a> = &'a dyn Fn(&str) -> Result<String, String>;
    let listed: [(_, _, Convert); 4] = [
        (fact::INSTANCE_PROFILE, &aws.instance_profile, &|t| {
            iam_name("instance-profile", t, scope)
        }),
        (fact::ROLE, &aws.role, &|text| iam_name("role", text, scope)),
        (fact::AUTO_SCALING_GROUP, &aws.auto_scaling_group, &|text| Ok(text.into())),
        (fact::IMAGE, &aws.image, &|text| prefixed("ami-", text)),
    ];
    let mut conditions = Vec::new();
    for (fact, texts, convert) in listed {
        if let Some(texts) = texts {
            conditions.push(condition(source, fact, texts, convert)?);
        }
    }
    if let Some(tags) = &aws.tags {
        if tags.value.is_empty() {
            return Err(source.error(tags, "tags is empty. Give `KEY: VALUE`, or remove the key"));
        }
        for (key, value) in &tags.value {
            conditions.push(Condition { fact: fact::tag(key), any_of: vec![value.clone()] });
        }
    }
    Ok(conditions)
}

fn condition(
    source: &Source,
    fact: &str,
    texts: &Spanned<Texts>,
    convert: impl Fn(&str) -> Result<String, String>,
) -> Result<Condition, Error> {
    let any_of = source.each(texts, convert)?;
    if any_of.is_empty() || any_of.iter().any(|value| value.is_empty() || value.contains('*')) {
        let problem = format!("{fact} needs a value or a list of values, with no wildcard");
        return Err(source.error(texts, problem));
    }
    Ok(Condition { fact: fact.into(), any_of })
}

fn prefixed(prefix: &str, text: &str) -> Result<String, String> {
    let id = text.starts_with(prefix).then(|| text.to_owned());
    id.ok_or_else(|| format!("{text:?} is not an ID: it must start with {prefix}"))
}

/// Returns the IAM name in a name, a path or an ARN. The path can be dropped because a name is
/// unique in its account.
fn iam_name(kind: &str, text: &str, scope: &Scope) -> Result<String, String> {
    if !text.starts_with("arn:") {
        return Ok(text.rsplit('/').next().unwrap_or(text).to_owned());
    }
    let (partition, account) = (scope.partition.as_str(), scope.account.as_str());
    Arn::parse(text)
        .filter(|arn| (arn.partition, arn.service, arn.account) == (partition, "iam", account))
        .and_then(|arn| arn.name_of(kind).map(String::from))
        .ok_or_else(|| format!("{text:?} must start with arn:{partition}:iam::{account}:{kind}/"))
}

fn families(source: &Source, group: &file::Group) -> Result<Vec<Family>, Error> {
    let Some(families) = &group.ip_families else { return Ok(Vec::new()) };
    if !Family::are_valid_for_node(&families.value) {
        return Err(source.error(families, "ip_families takes ipv4, ipv6 or each of them once"));
    }
    Ok(families.value.clone())
}
