//! Finds and uses the endorsement key that the manufacturer or the cloud knows.

use nodeproof_agent::Error;
use nodeproof_agent::tpm::KeyKind;
use nodeproof_protocol::Bytes;
use nodeproof_protocol::tpm::TpmChallenge;
use tss_esapi::constants::SessionType;
use tss_esapi::handles::{AuthHandle, KeyHandle, SessionHandle};
use tss_esapi::interface_types::session_handles::AuthSession;
use tss_esapi::structures::{Public, SymmetricDefinition};
use tss_esapi::traits::UnMarshall;

use super::device::{Device, Loaded, failed};
use super::templates;

const PERSISTENT: std::ops::Range<u32> = 0x8101_0000..0x8101_0100;
const INTERMEDIATES: std::ops::Range<u32> = 0x01c0_0100..0x01c0_0108;

pub struct Endorsement {
    pub loaded: Loaded,
    pub certificate: Option<Bytes>,
    pub intermediates: Option<Bytes>,
}

/// Describes where the TCG's EK Credential Profile stores one kind of key's certificate and
/// template in NV memory.
struct Slot {
    kind: KeyKind,
    certificate: u32,
    is_high: bool,
}

/// The slots are tried in this fixed order, so that a TPM always offers the same key.
const SLOTS: [Slot; 5] = [
    Slot { kind: KeyKind::Rsa, certificate: 0x01c0_0002, is_high: false },
    Slot { kind: KeyKind::P256, certificate: 0x01c0_000a, is_high: false },
    Slot { kind: KeyKind::Rsa, certificate: 0x01c0_0012, is_high: true },
    Slot { kind: KeyKind::P256, certificate: 0x01c0_0014, is_high: true },
    Slot { kind: KeyKind::P384, certificate: 0x01c0_0016, is_high: true },
];

impl Endorsement {
    pub fn find(device: &mut Device, wanted: Option<KeyKind>) -> Result<Self, Error> {
        let slots: Vec<_> =
            SLOTS.iter().filter(|slot| wanted.is_none_or(|kind| kind == slot.kind)).collect();
        let (mut slot, mut certificate) = (slots[0], None);
        for candidate in slots {
            if let Some(stored) = device.nv(candidate.certificate)? {
                (slot, certificate) = (candidate, Some(stored));
                break;
            }
        }
        let mut intermediates = Vec::new();
        for index in device.handles(INTERMEDIATES)? {
            intermediates.extend(device.nv(index)?.unwrap_or_default());
        }

        // Using a persistent key saves the seconds that creating a key takes. A persistent handle
        // may hold any key, so each is compared with the certificate.
        let mut found = None;
        if let Some(Ok(certified)) = certificate.as_deref().map(nodeproof_tpm::certified_key) {
            let mut keys = device
                .handles(PERSISTENT)?
                .into_iter()
                .filter_map(|handle| device.persistent(handle).ok());
            found = keys.find(|key| key.key().is_ok_and(|key| key == certified));
        }
        let loaded = match found {
            Some(loaded) => loaded,
            None => slot.template(device).and_then(|template| device.create(template))?,
        };
        Ok(Self {
            loaded,
            certificate: certificate.map(Bytes),
            intermediates: (!intermediates.is_empty()).then_some(Bytes(intermediates)),
        })
    }

    pub fn activate(
        &self,
        device: &mut Device,
        attestation: KeyHandle,
        challenge: &TpmChallenge,
    ) -> Result<Bytes, Error> {
        const WHAT: &str = "answering the verifier's challenge";
        let public = Public::unmarshall(&self.loaded.public.0).map_err(failed(WHAT))?;
        let activate = |device: &mut Device, session| {
            let secret = device.call(WHAT, 0, |tpm| {
                let (credential, seed) = (
                    challenge.credential.0.clone().try_into()?,
                    challenge.seed.0.clone().try_into()?,
                );
                tpm.execute_with_sessions(
                    (Some(AuthSession::Password), Some(session), None),
                    |tpm| {
                        tpm.activate_credential(attestation, self.loaded.handle, credential, seed)
                    },
                )
            });
            secret.map(|secret| Bytes(secret.to_vec()))
        };
        if public.object_attributes().user_with_auth() {
            return activate(device, AuthSession::Password);
        }

        // The key's policy requires the endorsement password. A policy session satisfies the policy
        // for one use.
        let hash = public.name_hashing_algorithm();
        let session = device.call(WHAT, 0, |tpm| {
            tpm.start_auth_session(
                None,
                None,
                None,
                SessionType::Policy,
                SymmetricDefinition::Null,
                hash,
            )
        })?;
        let session = session.ok_or_else(|| failed(WHAT)("it gave no session"))?;
        let allowed = device.call(WHAT, 1, |tpm| {
            tpm.policy_secret(
                session.try_into()?,
                AuthHandle::Endorsement,
                Default::default(),
                Default::default(),
                Default::default(),
                None,
            )
        });
        let secret = allowed.and_then(|_| activate(device, session));
        device.call(WHAT, 0, |tpm| tpm.flush_context(SessionHandle::from(session).into()))?;
        secret
    }
}

impl Slot {
    /// Returns the key's template. A manufacturer may have stored a template, or a nonce for the
    /// template, next to the certificate.
    fn template(&self, device: &mut Device) -> Result<Public, Error> {
        let (nonce, stored) = match self.is_high {
            true => (None, device.nv(self.certificate + 1)?),
            false => (device.nv(self.certificate + 1)?, device.nv(self.certificate + 2)?),
        };
        let template =
            stored.unwrap_or_else(|| templates::endorsement_key(self.kind, self.is_high));
        templates::parse(&template, nonce.as_deref())
    }
}
