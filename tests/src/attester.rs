//! A machine that attests with a key in software, one message at a time. It stands in for a TPM where a test
//! must forge a message or set a clock, and where a benchmark needs thousands of machines.

use std::sync::Arc;

use nodeproof_agent::connection::{dial, secure};
use nodeproof_agent::keys::PrivateKey;
use nodeproof_config::Config;
use nodeproof_decision::{Record, TpmRegistration, Trust};
use nodeproof_ledger::{Ledger, plan};
use nodeproof_protocol::attestation::{ALPN, Answer, Challenge, MAX_SMALL_BYTES, Open, Reply};
use nodeproof_protocol::tpm::Attested;
use nodeproof_protocol::{Binding, Bytes, Claim, Fingerprint, NodeName};
use nodeproof_system::frames;
use nodeproof_tpm::{Counters, Sha256};
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;

use crate::Site;
use crate::firmware::{Firmware, ImaList};

pub struct Attester {
    pub node: NodeName,
    pub identity: PrivateKey,
    pub key: EcdsaKeyPair,
    pub counters: Counters,
    pub booted: Arc<Booted>,
}

/// What a machine has measured.
pub struct Booted {
    pub pcrs: Vec<Sha256>,
    pub event_log: Vec<u8>,
    pub ima: Vec<u8>,
}

pub struct Session {
    pub tls: TlsStream<TcpStream>,
    binding: Binding,
}

impl Booted {
    pub fn new(boot: &Firmware, ima: &ImaList) -> Arc<Self> {
        let mut pcrs = boot.pcrs();
        pcrs.insert(10, ima.pcr());
        Self { pcrs: pcrs.into_values().collect(), event_log: boot.log(), ima: ima.bytes() }.into()
    }
}

impl Attester {
    pub fn new(node: &str, identity: PrivateKey, booted: Arc<Booted>) -> Self {
        let (scheme, random) = (&ECDSA_P256_SHA256_FIXED_SIGNING, SystemRandom::new());
        let key = EcdsaKeyPair::from_pkcs8(
            scheme,
            EcdsaKeyPair::generate_pkcs8(scheme, &random).unwrap().as_ref(),
            &random,
        )
        .unwrap();
        Self {
            node: node.parse().unwrap(),
            identity,
            key,
            counters: Counters { reset_count: 5, restart_count: 0, clock: 1000 },
            booted,
        }
    }

    /// Writes into the ledger what a join with this TPM would. The machine has joined with no TPM.
    pub async fn register(&self, ledger: &dyn Ledger, attestation_key: Option<Bytes>) {
        let tpm = TpmRegistration {
            endorsement_key: Fingerprint::of(&self.public().0),
            trust: Trust::FirstUse,
            attestation_key,
            reset_count: self.counters.reset_count,
            holds_identity: false,
            boot: None,
            trial_failure: None,
        };
        let edit = |mut record: Record| {
            record.registration.as_mut()?.tpm = Some(tpm.clone());
            Some(record)
        };
        plan::edit(ledger, &Claim::Inventory { name: self.node.clone() }, edit)
            .await
            .unwrap()
            .unwrap();
    }

    /// Returns the TPMT_PUBLIC of a restricted P-256 signing key.
    pub fn public(&self) -> Bytes {
        let point = hex::encode(&self.key.public_key().as_ref()[1..]);
        Bytes(
            hex::decode(format!(
                "0023000b00050472000000100018000b000300100020{}0020{}",
                &point[..64],
                &point[64..]
            ))
            .unwrap(),
        )
    }

    /// Signs a TPMS_ATTEST over these PCRs. Each quote advances the clock.
    pub fn quote(&mut self, nonce: &[u8], pcrs: &[(u8, Sha256)]) -> Attested {
        self.counters.clock += 1;
        let Counters { reset_count, restart_count, clock } = self.counters;
        let selected = pcrs.iter().fold(0_u32, |bits, (index, _)| bits | 1 << index).to_le_bytes();
        let digest = Sha256::of(&Vec::from_iter(pcrs.iter().flat_map(|(_, value)| value.0)));
        let message = [
            &b"\xffTCG\x80\x18\0\0"[..],
            &(nonce.len() as u16).to_be_bytes(),
            nonce,
            &clock.to_be_bytes(),
            &reset_count.to_be_bytes(),
            &restart_count.to_be_bytes(),
            &[1; 9],
            &[0, 0, 0, 1, 0, 0x0b, 3],
            &selected[..3],
            &[0, 32],
            &digest.0,
        ]
        .concat();
        let pair = self.key.sign(&SystemRandom::new(), &message).unwrap();
        let signature =
            [&[0, 0x18, 0, 0x0b, 0, 32], &pair.as_ref()[..32], &[0, 32], &pair.as_ref()[32..]]
                .concat();
        Attested { message: Bytes(message), signature: Bytes(signature) }
    }

    pub fn answer(&mut self, session: &Session, challenge: &Challenge) -> Answer {
        let booted = self.booted.clone();
        let pcrs = Vec::from_iter(
            challenge.pcrs.iter().map(|&index| (index, booted.pcrs[usize::from(index)])),
        );
        Answer {
            quote: self.quote(session.binding.for_quote(&challenge.nonce.0).as_bytes(), &pcrs),
            pcrs: pcrs.iter().map(|(_, value)| Bytes(value.0.into())).collect(),
            event_log: challenge.wants_event_log.then(|| Bytes(booted.event_log.clone())),
            ima: challenge.ima.as_ref().map(|from| {
                Bytes(booted.ima.get(from.bytes as usize..).unwrap_or_default().into())
            }),
        }
    }

    pub async fn open(&self, site: &Site) -> Session {
        self.open_with(site, |_| {}).await
    }

    pub async fn open_with(&self, site: &Site, edit: impl FnOnce(&mut Open)) -> Session {
        let (settings, identity) = (site.settings(), self.identity.public());
        let (mut tls, exporter) =
            secure(dial(site.server).await.unwrap(), site.server, &settings, Some(ALPN))
                .await
                .unwrap();
        let binding = Binding::of_attestation(&settings.cluster, &self.node, &identity, &exporter);
        let mut open = Open {
            cluster: settings.cluster,
            node: self.node.clone(),
            identity,
            signature: self.identity.sign(binding),
        };
        edit(&mut open);
        frames::write(&mut tls, &open).await.unwrap();
        Session { tls, binding }
    }

    /// Answers challenges until the verifier asks for a quote that should change nothing, and returns that one.
    pub async fn settle(&mut self, session: &mut Session) -> Challenge {
        loop {
            let challenge = session.next().await.unwrap();
            if !challenge.wants_event_log {
                return challenge;
            }
            let answer = self.answer(session, &challenge);
            session.send(&answer).await;
        }
    }
}

impl Session {
    /// The error is the reason why the verifier ended the session.
    pub async fn next(&mut self) -> Result<Challenge, String> {
        match frames::read(&mut self.tls, MAX_SMALL_BYTES)
            .await
            .map_err(|cause| cause.to_string())?
        {
            Reply::Challenge(challenge) => Ok(challenge),
            Reply::Declined(declined) => Err(declined.message),
        }
    }

    pub async fn send(&mut self, answer: &Answer) {
        frames::write(&mut self.tls, answer).await.unwrap();
    }
}

impl Site {
    pub fn open_ledger(&self) -> Arc<dyn Ledger> {
        nodeproof_ledger::open(&Config::load(&self.path("nodeproof.yaml")).unwrap(), None).unwrap()
    }

    /// Returns the machine's health in the ledger, with `null` for one that has none.
    pub fn health(&self, node: &str) -> serde_json::Value {
        self.run(&format!("nodes show {node} --json")).json()["health"].take()
    }

    /// Waits for this state, and returns the problem.
    #[track_caller]
    pub fn wait_for_health(&self, node: &str, state: &str) -> String {
        crate::wait_until(&format!("{node} is {state}"), || self.health(node)["state"] == state);
        self.health(node)["problem"].as_str().unwrap_or_default().into()
    }
}
