//! Tests that a Node that existed before its record can be adopted only with its kubelet's key.

use nodeproof_decision::{KopsRegistration, *};
use nodeproof_protocol::message::{Adoption, Finish};
use nodeproof_protocol::{Bytes, Fingerprint};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    SigningKey,
};

use crate::world::*;

fn ca() -> CertifiedIssuer<'static, KeyPair> {
    let mut parameters = parameters("CN=kubernetes", &[]);
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(parameters, new_key()).unwrap()
}

/// Returns an instance that has been a Node for a year.
fn live_node() -> (World, CertifiedIssuer<'static, KeyPair>) {
    let (mut world, ca) = (World::new(), ca());
    (world.has_node, world.cluster_ca) = (true, vec![ca.der().clone()]);
    world.wait(365 * 86_400);
    (world, ca)
}

fn proof(world: &World, parameters: CertificateParams, ca: &CertifiedIssuer<KeyPair>) -> Adoption {
    let key = new_key();
    let signature = Bytes(key.sign(&world.session.bind(&world.keys()).for_adoption()).unwrap());
    Adoption {
        certificates: vec![Bytes(parameters.signed_by(&key, ca).unwrap().der().to_vec())],
        signature,
    }
}

fn join(world: &World, adoption: Adoption) -> Result<Admitted, Refusal> {
    world.admit(Finish { adoption: Some(adoption), ..world.finish() })
}

#[test]
fn the_kubelet_s_key_adopts_its_node_however_old_and_its_certificate_stays_valid() {
    let (world, ca) = live_node();
    let adoption = proof(&world, parameters(SUBJECT, &[]), &ca);
    let fingerprint = Fingerprint::of(&adoption.certificates[0].0);
    let admitted = join(&world, adoption).unwrap();
    assert!(admitted.keeps_certificate() && admitted.replaces().is_none());
    assert_eq!(admitted.adopted().unwrap().fingerprint, fingerprint);
    assert!(admitted.next_record(&[], None).allows_certificate(Usage::Client, fingerprint));
}

#[test]
fn nothing_else_does() {
    let (mut world, own_ca) = live_node();
    let with = |change: fn(&mut CertificateParams)| {
        let mut changed = parameters(SUBJECT, &[]);
        change(&mut changed);
        proof(&world, changed, &own_ca)
    };
    let named = |subject| proof(&world, parameters(subject, &[]), &own_ca);
    for (adoption, words) in [
        (proof(&world, parameters(SUBJECT, &[]), &ca()), "not a client certificate of this"),
        (
            with(|p| p.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth]),
            "not a client certificate",
        ),
        (with(|p| p.not_after = rcgen::date_time_ymd(2030, 6, 1)), "expired"),
        (named("O=system:nodes/CN=system:node:node-b"), "not that Node's"),
        (named("O=tenants/CN=system:node:node-a"), "not that Node's"),
        (proof(&World::new(), parameters(SUBJECT, &[]), &own_ca), "did not sign this session"),
        (Adoption { certificates: vec![], signature: Bytes(vec![]) }, "cannot be read"),
    ] {
        let refused = refusal(join(&world, adoption));
        assert!(
            matches!(&refused, Refusal::AdoptionRequired { why, .. } if why.contains(words)),
            "{refused}"
        );
    }

    // The kubelet's key is needed even if the window is open, or an interrupted join has taken the
    // name.
    world.record = Record::default().enrolled(world.now);
    for owner in [None, Some(ME), Some(OTHER)] {
        world.owner =
            owner.map(|instance| Owner { instance: claim(instance), record: Record::default() });
        assert!(matches!(refusal(world.join()), Refusal::AdoptionRequired { .. }));
    }
}

#[test]
fn a_certificate_is_listed_only_by_an_adoption_that_was_needed() {
    let (mut world, ca) = live_node();
    world.record = world.owner_as(ME).record.forgotten(world.now);
    let admitted = join(&world, proof(&world, parameters(SUBJECT, &[]), &ca)).unwrap();
    assert!(!admitted.keeps_certificate());
    assert_eq!(admitted.next_record(&[], None).certificates, []);
}

#[test]
fn a_kops_node_takes_an_identity_key_only_with_a_certificate_that_it_was_given() {
    let (mut world, ca) = live_node();
    let given = proof(&world, parameters(SUBJECT, &[]), &ca);
    let listed = Certificate::from_der(Usage::Client, &given.certificates[0].0).unwrap();
    world.record = world.owner_as(ME).record.listing(&[listed], world.now);
    world.record.registration.as_mut().unwrap().kops = Some(KopsRegistration {
        started: None,
        seed: Fingerprint::of(b"seed"),
        has_registered: true,
        opened: world.now,
    });
    world.owner = Some(Owner { instance: claim(ME), record: world.record.clone() });

    let another = proof(&world, parameters(SUBJECT, &[]), &ca);
    for result in [world.join(), join(&world, another)] {
        assert!(matches!(refusal(result), Refusal::AdoptionRequired { .. }));
    }
    assert!(join(&world, given).unwrap().has_new_key());
}

#[test]
fn a_join_lists_a_certificate_that_the_ledger_missed_but_none_that_was_taken_away() {
    let (mut world, ca) = live_node();
    let copy = |Adoption { certificates, signature }: &Adoption| Adoption {
        certificates: certificates.clone(),
        signature: signature.clone(),
    };
    let listed = |world: &World, adoption: &Adoption| {
        let next = join(world, copy(adoption)).unwrap().next_record(&[], None);
        next.allows_certificate(Usage::Client, Fingerprint::of(&adoption.certificates[0].0))
    };
    let [first, missed] = [(); 2].map(|()| proof(&world, parameters(SUBJECT, &[]), &ca));
    world.record = join(&world, copy(&first)).unwrap().next_record(&[], None);
    world.owner = Some(Owner { instance: claim(ME), record: world.record.clone() });
    assert!(listed(&world, &missed));
    world.record = world.record.decertified();
    assert!(!listed(&world, &first));
}
