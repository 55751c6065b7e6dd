//! Notes the TPM of a machine that is not in the inventory, so that an operator can approve it. The queue is in
//! the audit log, where every replica's commands find it.

use std::net::SocketAddr;

use nodeproof_audit::{Event, PendingTpm};
use nodeproof_protocol::tpm::TpmOffer;
use nodeproof_protocol::{NodeName, printable};
use nodeproof_tpm::{Endorsement, certified_key, claimed_issuer};

use crate::verifier::Verifier;

const MAX_MAKER_CHARS: usize = 100;

pub async fn note(verifier: &Verifier, claimed: &NodeName, offer: &TpmOffer, source: SocketAddr) {
    let Ok(endorsement) = Endorsement::parse(&offer.endorsement_key.0) else { return };
    if verifier.audit_writer.is_disk_low()
        || !verifier.limits.may_queue(endorsement.fingerprint, claimed, source.ip())
    {
        return;
    }
    let certificate = offer
        .certificate
        .as_ref()
        .filter(|stored| certified_key(&stored.0).is_ok_and(|key| key == *endorsement.key()));
    let maker = certificate
        .and_then(|stored| claimed_issuer(&stored.0).ok())
        .map(|issuer| printable(&String::from_iter(issuer.chars().take(MAX_MAKER_CHARS))));
    verifier
        .audit_writer
        .note(Event::TpmPending(PendingTpm {
            endorsement_key: endorsement.fingerprint,
            maker,
            source,
            claimed: claimed.clone(),
        }))
        .await;
}
