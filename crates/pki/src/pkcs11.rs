//! A CA key in a PKCS#11 token.

use std::sync::{Mutex, PoisonError};

use cryptoki::context::{CInitializeArgs, CInitializeFlags, Pkcs11 as Module};
use cryptoki::error::RvError;
use cryptoki::mechanism::Mechanism;
use cryptoki::object::{Attribute, ObjectClass, ObjectHandle};
use cryptoki::session::{Session, UserType};
use cryptoki::types::AuthPin;
use der::Encode;
use der::asn1::UintRef;
use nodeproof_config::Pkcs11;
use nodeproof_system::Error;
use ring::digest::{SHA256, SHA384, digest};

use crate::key::{Device, Scheme};

pub struct Token {
    module: Module,
    place: Pkcs11,
    state: Mutex<State>,
}

struct State {
    /// The PIN is dropped once the token has rejected it, because tokens lock after a few wrong
    /// tries.
    pin: Option<AuthPin>,
    /// The session is dropped after any failure, so that the next call reconnects to a token that
    /// was restarted.
    session: Option<(Session, ObjectHandle)>,
}

impl Token {
    pub fn open(place: &Pkcs11) -> Result<Self, Error> {
        let pin = nodeproof_system::text::read(&place.pin_file)
            .map_err(|cause| Error::file(&place.pin_file, cause))?;
        let pin = pin.trim_end_matches(['\r', '\n']);
        let load = || {
            let module = Module::new(&place.module)?;
            module
                .initialize(CInitializeArgs::new(CInitializeFlags::OS_LOCKING_OK))
                .map(|()| module)
        };
        let module = load().map_err(|cause| {
            Error::file(&place.module, format!("this PKCS#11 module does not load: {cause}"))
        })?;
        let token =
            Self { module, place: place.clone(), state: State { pin: None, session: None }.into() };
        let mut pin = Some(pin.into());
        let session = token
            .log_in(&mut pin)
            .map_err(|problem| Error::Usage(format!("cluster_ca.pkcs11: {problem}")))?;
        Ok(Self { state: State { pin, session: Some(session) }.into(), ..token })
    }

    fn log_in(&self, pin: &mut Option<AuthPin>) -> Result<(Session, ObjectHandle), String> {
        let Pkcs11 { token, key, .. } = &self.place;
        let has_label =
            |slot: &_| self.module.get_token_info(*slot).is_ok_and(|info| info.label() == token);
        let slot = self.module.get_slots_with_token().map_err(text)?.into_iter().find(has_label);
        let slot = slot.ok_or_else(|| format!("no token has the label {token:?}"))?;
        let session = self.module.open_ro_session(slot).map_err(text)?;

        let wrong = "the token refused the PIN; correct pin_file, and start again";
        match session.login(UserType::User, Some(pin.as_ref().ok_or(wrong)?)) {
            Ok(()) | Err(cryptoki::error::Error::Pkcs11(RvError::UserAlreadyLoggedIn, _)) => {}
            Err(cryptoki::error::Error::Pkcs11(RvError::PinIncorrect, _)) => {
                *pin = None;
                return Err(wrong.into());
            }
            Err(error) => return Err(text(error)),
        }
        let wanted =
            [Attribute::Class(ObjectClass::PRIVATE_KEY), Attribute::Label(key.clone().into())];
        match session.find_objects(&wanted).map_err(text)?[..] {
            [handle] => Ok((session, handle)),
            ref found => Err(format!(
                "{} private keys have the label {key:?}; there must be one",
                found.len()
            )),
        }
    }
}

impl Device for Token {
    fn name(&self) -> String {
        format!("the key {:?} in the token {:?}", self.place.key, self.place.token)
    }

    fn sign(&self, scheme: Scheme, message: &[u8]) -> Result<Vec<u8>, String> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let (session, key) = match state.session.take() {
            Some(open) => open,
            None => self.log_in(&mut state.pin)?,
        };
        // The message is hashed here, because many tokens support ECDSA only on a ready-made
        // digest.
        let ecdsa = |hash| {
            to_asn1(
                &session
                    .sign(&Mechanism::Ecdsa, key, digest(hash, message).as_ref())
                    .map_err(text)?,
            )
        };
        let signature = match scheme {
            Scheme::P256 => ecdsa(&SHA256)?,
            Scheme::P384 => ecdsa(&SHA384)?,
            Scheme::Rsa => session.sign(&Mechanism::Sha256RsaPkcs, key, message).map_err(text)?,
        };
        state.session = Some((session, key));
        Ok(signature)
    }
}

/// Converts an ECDSA signature from PKCS#11's form, r followed by s, to ASN.1.
fn to_asn1(signature: &[u8]) -> Result<Vec<u8>, String> {
    let (r, s) = signature.split_at(signature.len() / 2);
    [UintRef::new(r).map_err(text)?, UintRef::new(s).map_err(text)?].to_der().map_err(text)
}

fn text(error: impl ToString) -> String {
    error.to_string()
}

#[cfg(test)]
mod tests {
    #[test]
    fn r_and_s_become_the_shortest_positive_integers() {
        assert_eq!(super::to_asn1(&[0, 1, 0x80, 0]).unwrap(), [0x30, 8, 2, 1, 1, 2, 3, 0, 0x80, 0]);
    }
}
