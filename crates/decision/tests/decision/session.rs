//! Tests one session of continuous attestation: who may open it, and what its quotes change.

use nodeproof_decision::HealthState::{Bad, Good};
use nodeproof_decision::continuous::{Closed, Context, Evidence, Round, Session};
use nodeproof_decision::*;
use nodeproof_protocol::attestation::{Answer, Challenge, Open};
use nodeproof_protocol::{Binding, Bytes, Fingerprint};
use nodeproof_tpm::{Counters, Sha256, ima};
use rcgen::SigningKey;

use crate::chip::*;
use crate::world::*;

/// A machine with an open session, and the replica that hears it.
struct Resident {
    machine: Attesting,
    session: Session,
    ima_list: Vec<u8>,
    rules: Fingerprint,
    replica: &'static str,
    heard: Option<Counters>,
    /// The evidence of the latest change.
    evidence: Option<Evidence>,
}

/// What a verifier does about a quote.
#[derive(Debug, PartialEq)]
enum Outcome {
    Nothing,
    AsksForEvidence,
    Records(HealthState),
}

use Outcome::*;

fn binding(World { session, .. }: &World, open: &Open) -> Binding {
    Binding::of_attestation(&open.cluster, &open.node, &open.identity, &session.exporter)
}

fn opening(world: &World) -> Open {
    let (cluster, node) = (world.session.cluster.clone(), "node-a".parse().unwrap());
    let open = Open { cluster, node, identity: world.keys().identity, signature: Bytes(vec![]) };
    let signature = world.identity.sign(binding(world, &open).as_bytes()).unwrap();
    Open { signature: Bytes(signature), ..open }
}

fn owner(world: &World) -> Owner {
    Owner { instance: claim(ME), record: world.record.clone() }
}

fn open(world: &World, open: &Open) -> Result<Session, Closed> {
    Session::open(open, &world.session.exporter, &world.policy, Some(&owner(world)))
}

fn allowing(program: &str) -> Option<ima::Policy> {
    let digests = [Sha256::of(program.as_bytes()).into()].into();
    Some(ima::Rules { digests, ..Default::default() }.try_into().unwrap())
}

impl Resident {
    /// The machine is good, and its group has a boot policy.
    fn new() -> Self {
        Self::under(continuous_rules())
    }

    fn under(rules: ContinuousRules) -> Self {
        let mut machine = Attesting::joined();
        (machine.rules().policy, machine.rules().continuous) = (boot_policy(1), Some(rules));
        machine.chip.clock = 1000;
        let session = open(&machine.world, &opening(&machine.world)).unwrap();
        let rules = Fingerprint::of(b"rules");
        let mut new = Self {
            machine,
            session,
            ima_list: vec![],
            rules,
            replica: "a",
            heard: None,
            evidence: None,
        };
        new.measure("boot_aggregate", &[1; 320]);
        new.run("agent");
        assert_eq!(new.attest(), Records(Good));
        new
    }

    fn run(&mut self, program: &str) {
        self.measure(program, program.as_bytes());
    }

    fn measure(&mut self, path: &str, content: &[u8]) {
        let field = |bytes: &[u8]| [&(bytes.len() as u32).to_le_bytes(), bytes].concat();
        let digest = [b"sha256:\0", &Sha256::of(content).0[..]].concat();
        let data = [field(&digest), field(path.as_bytes())].concat();
        self.ima_list
            .extend([vec![10, 0, 0, 0], vec![1; 20], field(b"ima-ng"), field(&data)].concat());
    }

    fn with_context<T>(&mut self, step: impl FnOnce(&mut Session, &Context) -> T) -> T {
        let World { policy, now, .. } = &self.machine.world;
        let owner = &owner(&self.machine.world);
        step(
            &mut self.session,
            &Context { policy, owner, rules: self.rules, replica: self.replica, now: *now },
        )
    }

    fn challenge(&mut self) -> Result<Challenge, Closed> {
        let heard = self.heard;
        self.with_context(|session, context| session.challenge(context, heard))
    }

    fn answer(&self, challenge: &Challenge) -> Answer {
        let Attesting { world, chip, .. } = &self.machine;
        let mut pcrs = chip.pcrs();
        if challenge.pcrs.contains(&ima::PCR) {
            let value = ima::Position::START.values(&self.ima_list).last().unwrap();
            pcrs.insert(ima::PCR.into(), Bytes(value.0.into()));
        }
        let nonce =
            binding(world, &opening(world)).for_quote(challenge.nonce.0[..].try_into().unwrap());
        let ima =
            challenge.ima.as_ref().map(|from| Bytes(self.ima_list[from.bytes as usize..].into()));
        Answer { quote: chip.quote_of(&pcrs, nonce.as_bytes()), pcrs, event_log: None, ima }
    }

    fn check(&mut self, answer: Answer) -> Result<Outcome, Closed> {
        Ok(match self.with_context(|session, context| session.check(answer, context))? {
            Round::Unchanged(counters) => {
                self.heard = Some(counters);
                Nothing
            }
            Round::NeedsEvidence => AsksForEvidence,
            Round::Changed(change) => {
                let (health, evidence) = *change;
                (self.heard, self.evidence) = (None, Some(evidence));
                Records(self.machine.world.record.health.insert(health).state)
            }
        })
    }

    fn attest(&mut self) -> Outcome {
        let challenge = self.challenge().unwrap();
        self.check(self.answer(&challenge)).unwrap()
    }

    /// A change is recorded only after the whole evidence has been asked for.
    #[track_caller]
    fn assert_becomes(&mut self, state: HealthState) {
        assert_eq!([(); 3].map(|()| self.attest()), [AsksForEvidence, Records(state), Nothing]);
    }

    fn reconnect(&mut self) {
        self.session = open(&self.machine.world, &opening(&self.machine.world)).unwrap();
    }

    fn health(&mut self) -> &mut Health {
        self.machine.world.record.health.as_mut().unwrap()
    }

    #[track_caller]
    fn assert_problem(&mut self, words: &str) {
        let problem = self.health().problem.clone().unwrap();
        assert!(problem.contains(words), "{problem}");
    }
}

#[test]
fn only_the_registered_key_opens_a_session_and_only_in_its_own_tls_session() {
    let mut world = Attesting::joined().world;
    let honest = opening(&world);
    let elsewhere = Open { cluster: "other".parse().unwrap(), ..opening(&world) };
    assert!(matches!(open(&world, &elsewhere), Err(Closed::Refused(Refusal::WrongCluster { .. }))));
    let renamed = Open { node: "node-b".parse().unwrap(), ..opening(&world) };
    assert!(matches!(open(&world, &renamed), Err(Closed::NotAdmitted)));
    world.session.exporter = [2; 32].into();
    assert!(matches!(open(&world, &honest), Err(Closed::Refused(Refusal::BadSignature))));
    world.identity = new_key();
    assert!(matches!(open(&world, &opening(&world)), Err(Closed::NotAdmitted)));
}

#[test]
fn a_session_ends_when_its_machine_may_no_longer_attest() {
    let after = |change: fn(&mut Attesting, &mut Registration)| {
        let mut resident = Resident::new();
        let mut registration = resident.machine.world.record.registration.take().unwrap();
        change(&mut resident.machine, &mut registration);
        resident.machine.world.record.registration = Some(registration);
        format!("{:?}", resident.challenge().unwrap_err())
    };
    assert_eq!(
        after(|Attesting { world, .. }, _| world.record.revocation = Some(world.revocation())),
        "NotAdmitted"
    );
    assert_eq!(after(|_, own| own.identity_key = Fingerprint::of(b"new")), "NotAdmitted");
    assert_eq!(after(|machine, _| machine.rules().continuous = None), "NotWanted");
    assert_eq!(after(|_, own| own.tpm = None), "NotWanted");
    assert_eq!(after(|_, own| own.tpm.as_mut().unwrap().attestation_key = None), "MustRejoin");
}

#[test]
fn only_the_first_challenge_asks_for_the_event_log_and_at_once() {
    let mut resident = Resident::new();
    let Challenge { wait_ms, wants_event_log, ima, pcrs, .. } = resident.challenge().unwrap();
    assert_eq!((wait_ms, wants_event_log, ima.is_some(), pcrs.len()), (1000, false, false, 15));
    resident.reconnect();
    let Challenge { wait_ms, wants_event_log, .. } = resident.challenge().unwrap();
    assert_eq!((wait_ms, wants_event_log), (0, true));
    assert_eq!(resident.attest(), Nothing);
}

#[test]
fn a_quote_that_is_old_unasked_or_another_tpm_s_is_refused() {
    let mut resident = Resident::new();
    let is_refused = |result| matches!(result, Err(Closed::Refused(_)));
    let challenge = resident.challenge().unwrap();
    let answer = resident.answer(&challenge);
    assert_eq!(resident.check(answer.clone()).unwrap(), Nothing);
    assert!(is_refused(resident.check(answer.clone())));
    resident.challenge().unwrap();
    assert!(is_refused(resident.check(answer)));
    resident.machine.chip = Chip::new(0);
    let challenge = resident.challenge().unwrap();
    assert!(is_refused(resident.check(resident.answer(&challenge))));
}

#[test]
fn a_quote_that_leaves_out_ima_s_pcr_is_refused() {
    let mut resident =
        Resident::under(ContinuousRules { ima_policy: allowing("agent"), ..continuous_rules() });
    let challenge = resident.challenge().unwrap();
    let without =
        resident.answer(&Challenge { pcrs: Evidence::indices(false), ..challenge.clone() });
    let answer = Answer { quote: without.quote, ..resident.answer(&challenge) };
    assert!(matches!(resident.check(answer), Err(Closed::Refused(_))));
}

#[test]
fn another_boot_is_judged_on_the_whole_evidence_which_can_be_judged_again() {
    let mut resident = Resident::new();
    let judged = |resident: &mut Resident| {
        resident.evidence.as_ref().unwrap().problem(resident.machine.rules())
    };
    assert_eq!(judged(&mut resident), Ok(None));
    resident.machine.chip.booted = 2;
    resident.assert_becomes(Bad);
    assert_eq!(judged(&mut resident), Ok(resident.health().problem.clone()));
}

#[test]
fn new_rules_are_applied_to_the_whole_evidence_even_between_a_challenge_and_its_answer() {
    let mut resident = Resident::new();
    let challenge = resident.challenge().unwrap();
    (resident.machine.rules().policy, resident.rules) = (boot_policy(2), Fingerprint::of(b"2"));
    assert_eq!(resident.check(resident.answer(&challenge)).unwrap(), AsksForEvidence);
    assert_eq!(resident.attest(), Records(Bad));
    (resident.machine.rules().policy, resident.rules) = (boot_policy(1), Fingerprint::of(b"1"));
    assert_eq!(resident.attest(), Records(Good));
}

#[test]
fn the_ima_list_is_sent_once_and_an_unknown_program_in_it_makes_the_machine_bad() {
    let mut resident =
        Resident::under(ContinuousRules { ima_policy: allowing("agent"), ..continuous_rules() });
    resident.run("agent");
    assert_eq!(resident.attest(), Nothing);
    assert_eq!(resident.challenge().unwrap().ima.unwrap().bytes, resident.ima_list.len() as u64);
    let challenge = resident.challenge().unwrap();
    assert_eq!(
        resident.check(Answer { ima: None, ..resident.answer(&challenge) }).unwrap(),
        Nothing
    );
    resident.run("miner");
    resident.assert_becomes(Bad);
    resident.assert_problem("miner");
}

#[test]
fn a_machine_that_withholds_entries_is_bad_and_is_asked_again_only_once_its_pcr_moves() {
    let mut resident =
        Resident::under(ContinuousRules { ima_policy: allowing("agent"), ..continuous_rules() });
    resident.run("miner");
    for outcome in [AsksForEvidence, Records(Bad), Nothing] {
        let challenge = resident.challenge().unwrap();
        assert_eq!(
            resident.check(Answer { ima: None, ..resident.answer(&challenge) }).unwrap(),
            outcome
        );
    }
    resident.assert_problem("does not lead to the quoted PCR 10");
    resident.run("agent");
    resident.assert_becomes(Bad);
    resident.assert_problem("miner");
}

#[test]
fn a_trial_policy_s_finding_is_recorded_and_leaves_the_machine_good() {
    let mut resident = Resident::under(ContinuousRules {
        ima_trial_policy: allowing("agent"),
        ..continuous_rules()
    });
    resident.run("miner");
    resident.assert_becomes(Good);
    assert!(resident.health().trial_failure.as_ref().unwrap().contains("miner"));
}

#[test]
fn more_findings_are_recorded_after_ten_minutes_and_then_after_twice_as_long() {
    let mut resident =
        Resident::under(ContinuousRules { ima_policy: allowing("agent"), ..continuous_rules() });
    resident.run("first");
    resident.assert_becomes(Bad);
    let since = resident.health().since;
    resident.health().consequence = Consequence::Deny;
    // The wait for a new connection's whole evidence must not count as one of the doublings.
    resident.run("second");
    resident.machine.world.wait(600);
    resident.reconnect();
    assert_eq!(resident.attest(), Records(Bad));
    for (program, seconds) in [("third", 600), ("fourth", 1200)] {
        resident.run(program);
        resident.machine.world.wait(seconds - 1);
        assert_eq!(resident.attest(), Nothing);
        resident.machine.world.wait(1);
        resident.assert_becomes(Bad);
        resident.assert_problem(program);
    }
    assert_eq!(
        (resident.health().since, resident.health().consequence),
        (since, Consequence::Deny)
    );
    assert_eq!(resident.health().relapses, 1);
}

#[test]
fn a_clock_that_goes_back_makes_the_machine_bad_until_it_reboots() {
    let mut resident = Resident::new();
    resident.machine.chip.clock = 3000;
    assert_eq!(resident.attest(), Nothing);
    resident.machine.chip.clock = 2000;
    resident.assert_becomes(Bad);
    resident.assert_problem("went back");
    resident.machine.chip.clock = 9000;
    assert_eq!(resident.attest(), Nothing);
    (resident.machine.chip.reset_count, resident.machine.chip.clock) = (8, 0);
    resident.assert_becomes(Good);
}

#[test]
fn a_clock_that_goes_back_again_lowers_the_recorded_counters() {
    let mut resident = Resident::new();
    for clock in [500, 400] {
        resident.machine.chip.clock = clock;
        resident.assert_becomes(Bad);
        assert_eq!(resident.health().counters.clock, clock);
    }
}

#[test]
fn a_reset_count_below_the_join_s_is_a_snapshot_even_at_the_first_quote() {
    let mut resident = Resident::new();
    (resident.machine.world.record.health, resident.machine.chip.reset_count) = (None, 6);
    resident.reconnect();
    assert_eq!(resident.attest(), Records(Bad));
}

#[test]
fn what_a_replica_heard_counts_no_longer_after_a_move_or_a_reimage() {
    let changes: [fn(&mut Health); 2] =
        [|health| health.replica = "b".into(), |health| health.counters = Counters::default()];
    for change in changes {
        let mut resident = Resident::new();
        resident.heard = Some(Counters { clock: 9000, ..resident.health().counters });
        change(resident.health());
        resident.assert_becomes(Good);
        assert_eq!(
            (resident.health().counters.clock, resident.health().replica.clone()),
            (1000, "a".into())
        );
    }
}

#[test]
fn a_machine_that_keeps_turning_bad_stays_bad_for_longer_each_time_until_it_reboots() {
    let mut resident = Resident::new();
    let relapse = |resident: &mut Resident| {
        resident.machine.chip.booted = 2;
        resident.assert_becomes(Bad);
        resident.machine.chip.booted = 1;
    };
    for hold in [0, 0, 0, 0, 300, 600] {
        relapse(&mut resident);
        if hold > 0 {
            resident.machine.world.wait(hold - 1);
            assert_eq!([resident.attest(), resident.attest()], [AsksForEvidence, Nothing]);
            resident.machine.world.wait(1);
        }
        resident.assert_becomes(Good);
    }
    relapse(&mut resident);
    resident.machine.chip.reset_count += 1;
    resident.assert_becomes(Good);
    assert_eq!(resident.health().relapses, 0);
}
