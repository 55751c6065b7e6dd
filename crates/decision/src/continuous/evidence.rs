//! Judges a quote with all that explains it: the event log and the whole IMA list.

use nodeproof_protocol::Bytes;
use nodeproof_protocol::tpm::Attested;
use nodeproof_tpm::ima::{self, Entry, Findings, Position};
use nodeproof_tpm::{Boot, Hash, Policy, Public, QUOTED_PCRS, Quoted, Sha256};

use crate::join::tpm::{quote, untrusted, values};
use crate::policy::tpm::TpmRules;
use crate::refusal::Refusal;

/// All that is needed to verify one quote, and to judge it again.
pub struct Evidence {
    pub attestation_key: Bytes,
    pub quote: Attested,
    pub nonce: Vec<u8>,
    /// The values of the quoted PCRs, in ascending order.
    pub pcrs: Vec<Bytes>,
    pub event_log: Vec<u8>,
    /// PCR 10 was quoted only if this is present.
    pub ima: Option<Vec<u8>>,
}

/// What the enforced policies and the trial policies make of one boot so far.
pub(super) struct Judgement {
    boot: [Option<String>; 2],
    /// An error says why the list is of no use.
    ima: Option<Result<Replayed, String>>,
}

struct Replayed {
    position: Position,
    findings: [Findings; 2],
}

impl Evidence {
    /// Returns what these rules find wrong, if anything.
    pub fn problem(&self, rules: &TpmRules) -> Result<Option<String>, Refusal> {
        let [problem, _in_trial] = self.judge(&self.verify()?, rules).problems(rules);
        Ok(problem)
    }

    pub fn indices(has_ima: bool) -> Vec<u8> {
        (0..16).filter(|index| QUOTED_PCRS.contains(index) || has_ima).collect()
    }

    /// The join has shown that this key is restricted and is in the machine's TPM.
    pub(super) fn verify(&self) -> Result<Quoted, Refusal> {
        let wanted = values(&Self::indices(self.ima.is_some()), &self.pcrs)?;
        let quoted = Public::parse(&self.attestation_key.0)
            .and_then(|public| public.key.check_quote(quote(&self.quote), &self.nonce, &wanted))
            .map_err(untrusted)?;
        if *quoted.pcrs() == wanted {
            Ok(quoted)
        } else {
            Err(untrusted("the quote leaves out PCRs that were asked for"))
        }
    }

    pub(super) fn judge(&self, quoted: &Quoted, rules: &TpmRules) -> Judgement {
        let boot = Boot::quoted(quoted, &self.event_log);
        let failure = |policy: &Option<Policy>| {
            policy.as_ref()?.check(&boot).err().map(|why| why.to_string())
        };
        let replay = |list: &Vec<u8>| {
            let (position, entries) = Position::START.advance(list, ima_value(quoted))?;
            let mut replayed = Replayed { position, findings: Default::default() };
            replayed.add(ima::after_boot_aggregate(&entries, &boot)?, rules);
            Ok(replayed)
        };
        Judgement {
            boot: [&rules.policy, &rules.trial_policy].map(failure),
            ima: self
                .ima
                .as_ref()
                .map(|list| replay(list).map_err(|why: nodeproof_tpm::Error| why.to_string())),
        }
    }
}

impl Judgement {
    /// Returns what is wrong by the enforced policies, and what by the trial policies.
    pub fn problems(&self, rules: &TpmRules) -> [Option<String>; 2] {
        [0, 1].map(|which| {
            let ima = self.ima.as_ref().filter(|_| ima_policies(rules)[which].is_some()).and_then(
                |ima| match ima {
                    Ok(replayed) => {
                        replayed.findings[which].verdict().err().map(|why| why.to_string())
                    }
                    Err(why) => Some(why.clone()),
                },
            );
            self.boot[which].clone().or(ima)
        })
    }

    /// Returns `None` unless the list has been replayed.
    pub fn position(&self) -> Option<Position> {
        Some(self.ima.as_ref()?.as_ref().ok()?.position)
    }

    /// Takes in the entries since the last quote. Returns false if they do not lead to this one.
    #[must_use]
    pub fn advance(&mut self, quoted: &Quoted, more: &[u8], rules: &TpmRules) -> bool {
        let Some(Ok(replayed)) = &mut self.ima else { return false };
        let Ok((position, entries)) = replayed.position.advance(more, ima_value(quoted)) else {
            return false;
        };
        replayed.position = position;
        replayed.add(&entries, rules);
        true
    }
}

impl Replayed {
    fn add(&mut self, entries: &[Entry], rules: &TpmRules) {
        for (policy, findings) in ima_policies(rules).into_iter().zip(&mut self.findings) {
            if let Some(policy) = policy {
                policy.check(entries, findings);
            }
        }
    }
}

fn ima_policies(rules: &TpmRules) -> [Option<&ima::Policy>; 2] {
    rules
        .continuous
        .as_ref()
        .map_or([None; 2], |own| [own.ima_policy.as_ref(), own.ima_trial_policy.as_ref()])
}

pub(super) fn ima_value(quoted: &Quoted) -> Sha256 {
    let value = quoted.pcrs().get(&Hash::Sha256).and_then(|bank| bank.get(&ima::PCR));
    value.and_then(|value| Sha256::from_slice(value)).unwrap_or(Sha256::ZERO)
}
