//! Converts an audit record to the change in the ledger that it describes.

use std::time::Duration;

use jiff::Timestamp;
use nodeproof_audit::{Event, IssuedCertificate, Record, TpmEvidence};
use nodeproof_decision::history::{Change, Entry, Join};
use nodeproof_decision::{
    Certificate, Command, Departure, Instance, KopsRegistration, LabelRules, LookupResult, Policy,
    Profile, Refusal, Registration, TpmRegistration, Usage,
};
use nodeproof_kops::Kind;
use nodeproof_protocol::{Claim, DnsName, Fingerprint, random};

pub const EVENTS: &[&str] = &[
    "joined",
    "issued",
    "refused",
    "collected",
    "listing_changed",
    "attestation_changed",
    "operator",
];
/// A record that is dated more than this far in the future was written under a wrong clock.
pub const CLOCK_SKEW: Duration = Duration::from_secs(3600);

/// `date` replaces the record's own time. Returns `None` for a record that changed nothing.
pub fn of(
    record: &Record,
    date: Option<Timestamp>,
    policy: &Policy,
    has_cluster: bool,
) -> Option<Entry> {
    let instance = record.instance()?.parse().ok()?;
    // A join is recorded after its swap, and so perhaps after an admin action that came later.
    let judged_at = match &record.event {
        Event::Joined { pinned: Some(pinned), .. } => pinned.at,
        _ => record.time,
    };
    let at = date.unwrap_or(judged_at);
    let change = match &record.event {
        Event::Joined { .. } => Change::Joined(join(&record.event, &instance, at, policy)?.into()),
        Event::Issued { certificate: issued, .. } => Change::Issued(certificate(issued)?),
        Event::Refused { attempt, reason, detail }
            if attempt.proven && reason.starts_with("tpm_") =>
        {
            detail.ends_with(Refusal::DECERTIFIED).then_some(Change::Decertified)?
        }
        Event::Collected { .. } => Change::Collected,
        Event::AttestationChanged(change) => Change::Health(change.health.clone()),
        Event::ListingChanged { action, .. } => Change::Departed(Departure::named(action)?),
        Event::Operator { by, note, address, .. } => Change::AdminAction(Command {
            action: record.action()?,
            by: by.user.clone(),
            note: note.clone(),
            address: *address,
            has_cluster,
        }),
        _ => return None,
    };
    Some(Entry { at, instance, change })
}

fn join(event: &Event, claim: &Claim, at: Timestamp, policy: &Policy) -> Option<Join> {
    let Event::Joined { attempt, certificates, token_id, pinned, .. } = event else { return None };
    let LookupResult::Found(instance) = attempt.cloud.as_ref()?.lookup(claim, policy, None) else {
        return None;
    };
    let (name, group) = (attempt.node.clone()?, attempt.group.clone()?);
    let mut dns_names = vec![DnsName::from(name.clone())];
    for reported in instance.dns_names.iter().filter_map(|name| name.parse().ok()) {
        if !dns_names.contains(&reported) && !policy.is_api_name(&reported) {
            dns_names.push(reported);
        }
    }
    let pinned = pinned.as_ref();
    let profile = Profile {
        provider_id: instance.provider_id.as_ref().and_then(|id| id.parse().ok()),
        dns_names,
        addresses: if attempt.callback_waived {
            Vec::new()
        } else {
            [&instance.primary_addresses[..], &instance.other_addresses].concat()
        },
        verified_labels: LabelRules::verified(&instance, &group, attempt.attestation()),
        asked_labels: pinned.map(|pinned| pinned.labels.clone()).unwrap_or_default(),
        agent_version: attempt.agent_version.clone(),
        announced_pins: pinned.map(|pinned| pinned.announced_pins.clone()).unwrap_or_default(),
    };
    let kops = attempt.kops.as_ref().map(|_| KopsRegistration {
        started: instance.started,
        opened: at,
        seed: Fingerprint::of(&random::<32>()),
        has_registered: false,
    });
    let called = attempt
        .callback
        .map(|target| target.ip())
        .filter(|_| instance.fact(Instance::CALLBACK).is_none());
    let registration = Registration {
        identity_key: attempt.identity_key?,
        name,
        group,
        address: called
            .or(instance.primary_addresses.first().copied())
            .unwrap_or(attempt.source.ip()),
        joined_at: at,
        renewed_at: at,
        profile,
        tpm: attempt.tpm.as_deref().and_then(tpm),
        kops,
        join_by: pinned.and_then(|pinned| pinned.join_by),
    };
    let adopted = pinned.and_then(|pinned| pinned.adopted.as_ref());
    Some(Join {
        labelled: policy.labels_for(&registration).into_keys().collect(),
        registration,
        listed_as: instance.listed_as(),
        certificates: adopted.into_iter().chain(certificates).filter_map(certificate).collect(),
        token_id: token_id.clone(),
        keeps: pinned.and_then(|pinned| pinned.keeps),
    })
}

fn tpm(tpm: &TpmEvidence) -> Option<TpmRegistration> {
    let values = hex::decode(String::from_iter(tpm.pcrs.values().cloned())).ok();
    Some(TpmRegistration {
        endorsement_key: tpm.endorsement_key,
        trust: tpm.trust?,
        reset_count: tpm.reset_count?,
        holds_identity: tpm.holds_identity,
        attestation_key: Some(tpm.attestation_key.clone()),
        boot: tpm.boot.or(values.map(|values| Fingerprint::of(&values))),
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
