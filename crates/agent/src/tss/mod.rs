//! Accesses the TPM through libtss2. The keys are primary keys that are recreated for each join, so
//! nothing is stored in the TPM, and dropping the context flushes them.

mod device;
mod endorsement;
mod logs;
mod templates;

use std::sync::{Mutex, MutexGuard, PoisonError};

use der::Encode;
use der::asn1::UintRef;
use nodeproof_agent::Error;
use nodeproof_agent::tpm::{Tpm, TpmSettings};
use nodeproof_protocol::attestation::{Answer, Challenge};
use nodeproof_protocol::tpm::{Attested, CertifiedKey, TpmChallenge, TpmOffer, TpmProof};
use nodeproof_protocol::{Binding, Bytes, Fingerprint, PublicKey};
use nodeproof_tpm::Sha256;
use nodeproof_tpm::ima::{self, Position};
use tss_esapi::constants::tss::{TPM2_RH_NULL, TPM2_ST_HASHCHECK};
use tss_esapi::structures::{Attest, Signature, SignatureScheme};
use tss_esapi::traits::Marshall;
use tss_esapi::tss2_esys::TPMT_TK_HASHCHECK;

use self::device::{Device, Loaded, failed};
use self::endorsement::Endorsement;

/// Services extend PCRs while a machine boots, so a quote may need retries until the values settle.
const QUOTE_TRIES: usize = 10;

struct Tss {
    device: Mutex<Device>,
    endorsement: Endorsement,
    attestation: Loaded,
    identity: Option<Loaded>,
    settings: TpmSettings,
}

pub fn open(settings: &TpmSettings, seed: Option<[u8; 32]>) -> Result<Box<dyn Tpm>, Error> {
    let mut device = Device::open(settings)?;
    let endorsement = Endorsement::find(&mut device, settings.endorsement_key)?;
    let attestation = device.create(templates::attestation_key()?)?;
    let identity = seed.map(|seed| device.create(templates::identity_key(&seed)?)).transpose()?;
    Ok(Box::new(Tss {
        device: device.into(),
        endorsement,
        attestation,
        identity,
        settings: settings.clone(),
    }))
}

pub fn attest(
    settings: &TpmSettings,
    challenge: &Challenge,
    binding: Binding,
) -> Result<Answer, Error> {
    let mut device = Device::open(settings)?;
    let key = device.create(templates::attestation_key()?)?;
    let from = challenge.ima.as_ref().and_then(|from| {
        Some(Position { bytes: from.bytes, value: Sha256::from_slice(&from.value.0)? })
    });
    let logged = || {
        from.map_or(Ok(Vec::new()), |from| {
            Ok(from.values(&logs::ima_list(settings, from.bytes)?).collect())
        })
    };
    let (quote, pcrs) = quote(&mut device, &key, &challenge.pcrs, binding.as_bytes(), logged)?;
    // The list is read after the quote, so it has all that the quote covers.
    let has_moved = |from: &Position| {
        challenge
            .pcrs
            .iter()
            .zip(&pcrs)
            .any(|(index, value)| *index == ima::PCR && value.0 != from.value.0)
    };
    let ima =
        from.filter(has_moved).map(|from| logs::ima_list(settings, from.bytes)).transpose()?;
    let event_log = challenge.wants_event_log.then(|| logs::event_log(settings)).transpose()?;
    Ok(Answer { quote, pcrs, event_log: event_log.map(Bytes), ima: ima.map(Bytes) })
}

/// Returns the details of this TPM that an inventory entry needs.
pub fn describe(settings: &TpmSettings) -> Result<serde_json::Value, Error> {
    let found = Endorsement::find(&mut Device::open(settings)?, settings.endorsement_key)?;
    let key = found.loaded.key()?;
    let certificate =
        match found.certificate.as_ref().map(|stored| nodeproof_tpm::certified_key(&stored.0)) {
            None => "none",
            Some(Ok(certified)) if certified == key => "matches",
            Some(Ok(_)) => "for another key",
            Some(Err(_)) => "unreadable",
        };
    let fingerprint = key.fingerprint().map_err(failed("reading its key"))?;
    Ok(
        serde_json::json!({ "endorsement_key": fingerprint, "kind": key.kind(), "certificate": certificate }),
    )
}

impl Tpm for Tss {
    fn offer(&self) -> TpmOffer {
        TpmOffer {
            endorsement_key: self.endorsement.loaded.public.clone(),
            attestation_key: self.attestation.public.clone(),
            certificate: self.endorsement.certificate.clone(),
            intermediates: self.endorsement.intermediates.clone(),
        }
    }

    fn identity(&self) -> Option<PublicKey> {
        Bytes(self.identity.as_ref()?.key().ok()?.spki().ok()?).try_into().ok()
    }

    fn sign(&self, binding: Binding) -> Result<Bytes, Error> {
        let key = self
            .identity
            .as_ref()
            .ok_or_else(|| failed("signing")("it holds no identity key"))?
            .handle;
        let digest = Fingerprint::of(binding.as_bytes());
        // Only a restricted key needs a ticket.
        let none = TPMT_TK_HASHCHECK {
            tag: TPM2_ST_HASHCHECK,
            hierarchy: TPM2_RH_NULL,
            digest: Default::default(),
        };
        let signature = self.device().call("signing", 1, |tpm| {
            tpm.sign(
                key,
                digest.as_bytes()[..].try_into()?,
                SignatureScheme::Null,
                none.try_into()?,
            )
        })?;
        let Signature::EcDsa(pair) = signature else {
            return Err(failed("signing")("it did not use ECDSA"));
        };
        let der = UintRef::new(pair.signature_r())
            .and_then(|r| [r, UintRef::new(pair.signature_s())?].to_der());
        der.map(Bytes).map_err(failed("signing"))
    }

    fn prove(&self, challenge: &TpmChallenge, binding: Binding) -> Result<TpmProof, Error> {
        let (mut device, signer, nonce) =
            (self.device(), self.attestation.handle, &binding.as_bytes()[..]);
        let secret = self.endorsement.activate(&mut device, signer, challenge)?;
        let (quote, pcrs) =
            quote(&mut device, &self.attestation, &challenge.pcrs, nonce, || Ok(Vec::new()))?;
        let certify = |key: &Loaded| {
            let signed = device.call("certifying the identity key", 2, |tpm| {
                tpm.certify(key.handle.into(), signer, nonce.try_into()?, SignatureScheme::Null)
            })?;
            Ok::<_, Error>(CertifiedKey {
                public: key.public.clone(),
                certification: attested(signed)?,
            })
        };
        let identity = self.identity.as_ref().map(certify).transpose()?;
        Ok(TpmProof {
            secret,
            quote,
            pcrs,
            event_log: Bytes(logs::event_log(&self.settings)?),
            identity,
        })
    }
}

impl Tss {
    fn device(&self) -> MutexGuard<'_, Device> {
        self.device.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// On a busy machine PCR 10 may change between every read and its quote. `logged` returns the values that
/// the IMA list gives it, one of which was quoted.
fn quote(
    device: &mut Device,
    key: &Loaded,
    indices: &[u8],
    nonce: &[u8],
    logged: impl Fn() -> Result<Vec<Sha256>, Error>,
) -> Result<(Attested, Vec<Bytes>), Error> {
    for _ in 0..QUOTE_TRIES {
        let read = device.pcrs(indices)?;
        let quote = attested(device.call("quoting", 1, |tpm| {
            tpm.quote(
                key.handle,
                nonce.try_into()?,
                SignatureScheme::Null,
                device::selection(indices)?,
            )
        })?)?;
        // A quote ends with the digest of the PCR values.
        let is_quoted = |values: &Vec<Vec<u8>>| {
            quote.message.0.ends_with(Fingerprint::of(&values.concat()).as_bytes())
        };
        let with_ima = |later: Sha256| {
            Vec::from_iter(indices.iter().zip(&read).map(|(index, value)| {
                if *index == ima::PCR { later.0.into() } else { value.clone() }
            }))
        };
        let values = if is_quoted(&read) {
            Some(read.clone())
        } else {
            logged()?.into_iter().rev().map(with_ima).find(is_quoted)
        };
        if let Some(values) = values {
            return Ok((quote, values.into_iter().map(Bytes).collect()));
        }
    }
    Err(failed("quoting")("its PCRs keep changing"))
}

fn attested((message, signature): (Attest, Signature)) -> Result<Attested, Error> {
    let encode = || {
        Ok::<_, tss_esapi::Error>(Attested {
            message: Bytes(message.marshall()?),
            signature: Bytes(signature.marshall()?),
        })
    };
    encode().map_err(failed("encoding its answer"))
}
