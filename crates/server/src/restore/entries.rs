//! Converts an audit record to the change in the ledger that it describes.

use std::time::Duration;

use jiff::Timestamp;
use nodeproof_audit::{IssuedCertificate, Record};
use nodeproof_decision::history::{Change, Entry, Join};
use nodeproof_decision::{
    Action, Certificate, Command, Departure, LabelRules, Pin, Policy, Presence, Profile, Refusal,
    StockPin, TpmPin, Usage,
};
use nodeproof_kops::Kind;
use nodeproof_protocol::{Claim, DnsName, Fingerprint, NodeName, random};

pub const EVENTS: &[&str] =
    &["joined", "issued", "refused", "collected", "listing_changed", "operator"];
/// A record that is dated more than this far in the future was written under a wrong clock.
pub const CLOCK_SKEW: Duration = Duration::from_secs(3600);

/// `date` replaces the record's own time. Returns `None` for a record that changed nothing.
pub fn of(
    record: &Record,
    date: Option<Timestamp>,
    policy: &Policy,
    has_cluster: bool,
) -> Option<Entry> {
    let instance = record.instance.as_ref()?.parse().ok()?;
    // The join's own time is preferred, because a join is logged after its ledger write, and so
    // perhaps after an admin action that came later.
    let at = date.or(record.pinned.as_ref().map(|pinned| pinned.at)).unwrap_or(record.time);
    let change = match record.event.as_str() {
        "joined" => Change::Joined(join(record, &instance, at, policy)?.into()),
        "issued" => Change::Issued(certificate(record.certificate.as_ref()?)?),
        "refused" if record.proven && record.reason.as_ref()?.starts_with("tpm_") => {
            record.detail.ends_with(Refusal::DECERTIFIED).then_some(Change::Decertified)?
        }
        "collected" => Change::Collected,
        "listing_changed" => Change::Departed(Departure::named(&record.action)?),
        "operator" => Change::Ordered(Command {
            action: Action::named(&record.action, record.endorsement_key)?,
            by: record.user.clone()?,
            note: record.note.clone(),
            address: record.address,
            has_cluster,
        }),
        _ => return None,
    };
    Some(Entry { at, instance, change })
}

fn join(record: &Record, claim: &Claim, at: Timestamp, policy: &Policy) -> Option<Join> {
    let Presence::Found(instance) = record.cloud.as_ref()?.presence(claim, policy, None) else {
        return None;
    };
    let (name, group): (NodeName, _) =
        (record.node.as_ref()?.parse().ok()?, record.group.as_ref()?.parse().ok()?);
    let mut dns_names = vec![DnsName::from(name.clone())];
    for reported in instance.dns_names.iter().filter_map(|name| name.parse().ok()) {
        if !dns_names.contains(&reported) && !policy.is_api_name(&reported) {
            dns_names.push(reported);
        }
    }
    let pinned = record.pinned.as_ref();
    let profile = Profile {
        provider_id: instance.provider_id.as_ref().and_then(|id| id.parse().ok()),
        dns_names,
        addresses: [&instance.primary_addresses[..], &instance.other_addresses].concat(),
        verified_labels: LabelRules::verified(&instance, &group, record.attestation()),
        asked_labels: pinned.map(|pinned| pinned.labels.clone()).unwrap_or_default(),
        agent_version: record.agent_version.as_ref().and_then(|version| version.parse().ok()),
    };
    let stock = record.kops.as_ref().map(|_| StockPin {
        started: instance.started,
        opened: at,
        seed: Fingerprint::of(&random::<32>()),
        has_registered: false,
    });
    let called = record.callback.map(|target| target.ip());
    let pin = Pin {
        identity_key: record.identity_key?,
        name,
        group,
        address: called
            .or(instance.primary_addresses.first().copied())
            .unwrap_or(record.source?.ip()),
        joined_at: at,
        renewed_at: at,
        profile,
        tpm: tpm(record),
        stock,
        join_by: pinned.and_then(|pinned| pinned.join_by),
    };
    let adopted = pinned.and_then(|pinned| pinned.adopted.as_ref());
    Some(Join {
        labelled: policy.labels_for(&pin).into_keys().collect(),
        pin,
        listed_as: instance.listed_as(),
        certificates: adopted
            .into_iter()
            .chain(&record.certificates)
            .filter_map(certificate)
            .collect(),
        token_id: record.token_id.clone(),
        keeps: pinned.and_then(|pinned| pinned.keeps),
    })
}

fn tpm(record: &Record) -> Option<TpmPin> {
    let tpm = record.tpm.as_ref()?;
    let values = hex::decode(String::from_iter(tpm.pcrs.values().cloned())).ok();
    Some(TpmPin {
        endorsement_key: tpm.endorsement_key,
        trust: tpm.trust?,
        reset_count: tpm.reset_count?,
        holds_identity: tpm.holds_identity,
        boot: values.map(|values| Fingerprint::of(&values)),
        trial_failure: None,
    })
}

/// Returns `None` for a certificate that is not the kubelet's, such as kube-proxy's on kOps.
fn certificate(issued: &IssuedCertificate) -> Option<Certificate> {
    let names = [(Usage::Client, Kind::Kubelet), (Usage::Serving, Kind::KubeletServer)];
    let is_it =
        |(usage, kind): &(Usage, Kind)| [usage.as_str(), kind.name()].contains(&&*issued.usage);
    let (usage, _) = names.into_iter().find(is_it)?;
    let IssuedCertificate { serial, fingerprint, expires_at, .. } = issued.clone();
    Some(Certificate { usage, serial, fingerprint, expires_at, renewal: None })
}
