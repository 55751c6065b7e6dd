//! Tests the strings that are stored, or that Kubernetes or an operator relies on.

use std::sync::Arc;

use nodeproof_decision::kops::KopsProof;
use nodeproof_decision::*;
use serde_json::json;

use crate::world::*;

#[test]
fn names_are_the_same_in_text_as_in_storage() {
    for usage in [Usage::Client, Usage::Serving] {
        assert_eq!(json!(usage), usage.as_str());
    }
    for trust in [Trust::Listed, Trust::Cloud, Trust::Manufacturer, Trust::FirstUse] {
        assert_eq!(json!(trust), trust.as_str());
    }
    for state in [HealthState::Good, HealthState::Stale, HealthState::Bad] {
        assert_eq!(json!(state), state.as_str());
    }
    assert_eq!(KopsProof::SourceAddress.as_str(), "source_address");
    assert_eq!([Usage::Client, Usage::Serving].map(Usage::purpose), ["client auth", "server auth"]);
    assert_eq!(EvidenceKind::Role("a\nb".into()).to_string(), r#"credentials of role "a\nb""#);
    for pattern in ["control-*", "control-1"] {
        assert_eq!(pattern.parse::<NamePattern>().unwrap().to_string(), pattern);
    }
}

/// The audit log keeps each policy, so that joins can be replayed under it.
#[test]
fn a_stored_policy_keeps_its_patterns_and_its_need_of_a_tpm() {
    let mut group = group("web", "web");
    group.labels.allowed = vec![LabelRules::pattern("team=a").unwrap()];
    group.tpm = Arc::new(TpmRules { need: TpmNeed::Required, ..TpmRules::default() });
    let stored = json!(group);
    assert_eq!(json!(serde_json::from_value::<Group>(stored.clone()).unwrap()), stored);
}

#[test]
fn a_refusal_that_the_operator_can_fix_says_how() {
    let (instance, name) = (|| claim(ME), || "node-a".parse().unwrap());
    for (refusal, words) in [
        (Refusal::NotListed { instance: instance() }, format!("The claim was {ME}")),
        (
            Refusal::WindowClosed { instance: instance(), opened: Default::default() },
            format!("nodeproof nodes enroll {ME}"),
        ),
        (Refusal::AdoptionRequired { name: name(), why: "why".into() }, "Cause: why.".into()),
        (Refusal::NodeLingers { name: name(), owner: instance() }, "is being deleted".into()),
        (
            Refusal::SameMachine {
                instance: instance(),
                by: "address",
                cause: Refusal::BadSignature.into(),
            },
            format!("has the address of {ME}"),
        ),
    ] {
        assert!(refusal.message().contains(&words), "{}", refusal.message());
    }
}

#[test]
fn no_policy_can_fix_a_failed_proof() {
    assert!(Check::Group.depends_on_policy() && Check::Boot.depends_on_policy());
    assert!(!Check::Callback.depends_on_policy() && !Check::Revocation.depends_on_policy());
    assert!(Check::Callback.meaning().contains("primary address"));
}

#[test]
fn a_node_has_one_or_both_families_and_none_twice() {
    use Family::*;
    assert!(Family::are_valid_for_node(&[Ipv6]) && Family::are_valid_for_node(&[Ipv6, Ipv4]));
    assert!(!Family::are_valid_for_node(&[]) && !Family::are_valid_for_node(&[Ipv4, Ipv4]));
}

#[test]
fn an_action_or_a_departure_is_read_back_from_its_name_in_the_audit_log() {
    let (key, until) = (Some(nodeproof_protocol::Fingerprint::of(b"key")), World::new().now);
    for (action, name) in [
        (Action::Enroll(key), "enroll"),
        (Action::Revoke { evict: false }, "revoke"),
        (Action::Revoke { evict: true }, "revoke_and_evict"),
        (Action::Forget { enrolled_key: false }, "forget"),
        (Action::Forget { enrolled_key: true }, "forget_with_enrolled_key"),
        (Action::Reimage { until }, "reimage"),
        (Action::Reinstate, "reinstate"),
        (Action::Remove, "remove"),
    ] {
        assert_eq!(Action::named(name, key, Some(until)), Some(action));
        assert_eq!(action.denies_machine(), name.starts_with("revoke") || name == "remove");
    }
    let departures = [Departure::Removed, Departure::Held, Departure::Returned];
    assert_eq!(["removed", "held", "returned"].map(Departure::named), departures.map(Some));
}

#[test]
fn credentials_that_are_too_new_are_worth_a_retry_and_forged_ones_are_not() {
    let refusals = [
        Refusal::LostRace,
        Refusal::UnknownCredentials("why".into()),
        Refusal::BadEvidence("why".into()),
    ];
    assert_eq!(refusals.map(|refusal| refusal.is_retryable()), [true, true, false]);
}
