//! These tests build a join's TPM proof with tpm2-tools: first an honest proof, and then proofs
//! with one thing changed.

use nodeproof_agent::Error;
use nodeproof_protocol::message::{Finish, Grant, Proof, Recognised};
use nodeproof_protocol::tpm::{Attested, CertifiedKey, TpmOffer, TpmProof};
use nodeproof_protocol::{Bytes, Evidence};
use nodeproof_tests::firmware::Firmware;
use nodeproof_tests::lab::{Lab, Swtpm};
use nodeproof_tests::{Caller, Daemon, Host, Run, Site};
use nodeproof_tpm::{Challenge, Hash, tools};

const PCRS: &str = "sha256:0,1,2,3,4,5,6,7,8,9,11,12,13,14,15";
const BOUND: &str = "fixedtpm|fixedparent|sensitivedataorigin|userwithauth|sign";

struct World {
    _verifier: Daemon,
    site: Site,
    host: Host,
    tpm: Swtpm,
}

struct Attempt {
    caller: Caller,
    reply: Recognised,
}

fn prepare(host: &Host, port: u16) -> Swtpm {
    let mut tpm = Swtpm::new(host, port, Swtpm::BLANK);
    tpm.boot(&Firmware::good());
    tpm.tool("createek -G rsa -c ek.ctx -u ek.pub");
    tpm.tool("createak -C ek.ctx -G ecc -g sha256 -s ecdsa -c ak.ctx -u ak.pub");
    tpm
}

fn area(tpm: &Swtpm, file: &str) -> Bytes {
    Bytes(tools::public_area(&tpm.read(file)).into())
}

fn signed(tpm: &Swtpm) -> Attested {
    Attested { message: Bytes(tpm.read("q.msg")), signature: Bytes(tpm.read("q.sig")) }
}

impl World {
    fn new() -> Self {
        let lab = Lab::new();
        let (site, host) = (Site::init(&lab.host("198.18.0.5"), ""), lab.host("198.18.0.11"));
        site.list("worker-1", &host);
        site.configure_workers("tpm: required");
        site.configure_workers("endorsement: {trust: [first_use]}");
        Self { _verifier: site.serve(), tpm: prepare(&host, 2321), site, host }
    }

    async fn offer(
        &self,
        endorsement_key: Bytes,
        attestation_key: Bytes,
    ) -> Result<Attempt, Error> {
        let mut caller = Caller::hello(&self.site, "inventory/worker-1").await;
        let offer =
            TpmOffer { endorsement_key, attestation_key, certificate: None, intermediates: None };
        let (proof, responder) = (
            Proof { tpm: Some(offer), ..caller.proof(Evidence::Inventory) },
            caller.listen(&self.host),
        );
        let reply = caller.connection.ask(&proof).await;
        responder.stop().await;
        Ok(Attempt { caller, reply: reply? })
    }

    async fn begin(&self) -> Attempt {
        self.offer(area(&self.tpm, "ek.pub"), area(&self.tpm, "ak.pub")).await.unwrap()
    }

    #[track_caller]
    fn assert_refused<T>(&self, result: Result<T, Error>, words: &str) {
        assert!(result.is_err(), "{words}");
        let record = self.site.records("refused").pop().unwrap();
        assert!(
            record["reason"].as_str().unwrap().starts_with("tpm_")
                && record["detail"].as_str().unwrap().contains(words),
            "{record}"
        );
        self.site.assert_nobody_joined();
    }
}

impl Attempt {
    /// Returns `None` if the TPM refuses to activate the credential.
    fn activate(&self, tpm: &Swtpm) -> Option<Bytes> {
        let challenge = self.reply.tpm.clone().unwrap();
        tpm.write(
            "credential",
            tools::credential_file(&Challenge {
                credential: challenge.credential.0,
                seed: challenge.seed.0,
            }),
        );
        tpm.tool("startauthsession --policy-session -S session");
        tpm.tool("policysecret -S session -c e");
        let ran = tpm.command("tpm2_activatecredential -c ak.ctx -C ek.ctx -i credential -o secret -P session:session").run();
        tpm.tool("flushcontext session");
        (ran.code == Some(0)).then(|| Bytes(tpm.read("secret")))
    }

    fn quote(&self, tpm: &Swtpm, secret: Bytes, flags: &str) -> TpmProof {
        tpm.tool(&format!(
            "quote -c ak.ctx -q {} -m q.msg -s q.sig -o q.pcrs {flags}",
            self.caller.binding().hex()
        ));
        let pcrs = tools::pcrs(&tpm.read("q.pcrs"))
            .unwrap()
            .remove(&Hash::Sha256)
            .unwrap()
            .into_values()
            .map(Bytes)
            .collect();
        TpmProof {
            secret,
            quote: signed(tpm),
            pcrs,
            event_log: Bytes(tpm.read("eventlog")),
            identity: None,
        }
    }

    fn prove(&self, tpm: &Swtpm) -> TpmProof {
        self.quote(tpm, self.activate(tpm).unwrap(), &format!("-l {PCRS}"))
    }

    async fn finish(mut self, tpm: Option<TpmProof>) -> Result<Grant, Error> {
        let finish = Finish { tpm, ..self.caller.requests(&self.reply.node) };
        self.caller.connection.ask(&finish).await
    }
}

#[tokio::test]
async fn every_scheme_that_tpm2_tools_quote_with_joins_and_verifies_offline() {
    let world = World::new();
    let (tpm, _visit) = (&world.tpm, world.host.visit());
    for (endorsement, key, hash, scheme) in [
        ("rsa", "rsa", "sha256", "rsassa"),
        ("ecc", "rsa", "sha256", "rsapss"),
        ("ecc", "ecc", "sha256", "ecdsa"),
        ("rsa", "ecc384", "sha384", "ecdsa"),
    ] {
        tpm.tool(&format!("createek -G {endorsement} -c ek.ctx -u ek.pub"));
        tpm.tool(&format!("createak -C ek.ctx -G {key} -g {hash} -s {scheme} -c ak.ctx -u ak.pub"));
        let attempt = world.begin().await;
        let proof = attempt.quote(
            tpm,
            attempt.activate(tpm).unwrap(),
            &format!("-l {PCRS} -g {hash} --scheme {scheme}"),
        );
        let [key, message, signature, pcrs, log] =
            ["ak.pub", "q.msg", "q.sig", "q.pcrs", "eventlog"].map(|file| tpm.path(file));
        let nonce = attempt.caller.binding().hex();
        let verify = format!(
            "tpm verify --key {key} --message {message} --signature {signature} --pcrs {pcrs} --nonce {nonce} --eventlog {log}"
        );
        assert!(attempt.finish(Some(proof)).await.unwrap().attested, "{scheme}");
        world.site.offline(&verify).assert_success();
        world.site.run("nodes forget worker-1").assert_success();
    }
    tpm.write("other", Firmware::booting("kernel 2", "/vmlinuz").log());
    let nonce = world.site.records("joined").pop().unwrap()["tpm"]["nonce"].take();
    let words = format!(
        "verify --key ak.pub --message q.msg --signature q.sig --pcrs q.pcrs --eventlog other --nonce {}",
        nonce.as_str().unwrap()
    );
    tpm.command(&format!("{} tpm {words}", nodeproof_tests::binary("nodeproof").display()))
        .run()
        .fails(1, "do not give its value");
}

#[tokio::test]
async fn a_quote_counts_only_in_its_own_session_with_its_own_values() {
    let world = World::new();
    let (tpm, _visit) = (&world.tpm, world.host.visit());

    // The test replays a whole proof, then only its quote, and then uses what another open session
    // was given.
    let recorded = world.begin().await.prove(tpm);
    world
        .assert_refused(world.begin().await.finish(Some(recorded.clone())).await, "not in the TPM");
    let attempt = world.begin().await;
    let replayed = TpmProof { secret: attempt.activate(tpm).unwrap(), ..recorded };
    world.assert_refused(attempt.finish(Some(replayed)).await, "another session");
    let (attempt, other) = (world.begin().await, world.begin().await);
    let relayed = other.quote(tpm, attempt.activate(tpm).unwrap(), &format!("-l {PCRS}"));
    world.assert_refused(attempt.finish(Some(relayed)).await, "another session");

    let attempt = world.begin().await;
    let mut changed = attempt.prove(tpm);
    changed.pcrs[4].0[0] ^= 1;
    world.assert_refused(attempt.finish(Some(changed)).await, "not those that were quoted");
    // PCR 16 can be set to anything, and could pass for the requested PCR 15.
    for (selection, words) in
        [(PCRS.replace("15", "16"), "PCR 16"), (PCRS.replace(",15", ""), "that were asked for")]
    {
        let attempt = world.begin().await;
        let proof = attempt.quote(tpm, attempt.activate(tpm).unwrap(), &format!("-l {selection}"));
        world.assert_refused(attempt.finish(Some(proof)).await, words);
    }
    world.assert_refused(world.begin().await.finish(None).await, "requires a TPM");
}

#[tokio::test]
async fn only_a_restricted_key_in_the_endorsement_key_s_own_tpm_attests() {
    let world = World::new();
    let (tpm, other, _visit) = (&world.tpm, prepare(&world.host, 2331), world.host.visit());

    // Neither TPM can answer for another machine's endorsement key combined with this machine's
    // attestation key.
    let attempt = world.offer(area(&other, "ek.pub"), area(tpm, "ak.pub")).await.unwrap();
    assert_eq!((attempt.activate(tpm), attempt.activate(&other)), (None, None));
    let guess = attempt.quote(tpm, Bytes(vec![0; 32]), &format!("-l {PCRS}"));
    world.assert_refused(attempt.finish(Some(guess)).await, "not in the TPM");
    let attempt = world.begin().await;
    let by_other = attempt.quote(&other, attempt.activate(tpm).unwrap(), &format!("-l {PCRS}"));
    world.assert_refused(attempt.finish(Some(by_other)).await, "not the attestation key's");

    // An unrestricted key can sign a forged quote. It is refused when it is offered, and when it
    // signs in place of a restricted key.
    tpm.tool(&format!("createprimary -C e -G ecc:ecdsa-sha256 -a {BOUND} -c free.ctx"));
    tpm.tool("readpublic -c free.ctx -o free.pub");
    world.assert_refused(
        world.offer(area(tpm, "ek.pub"), area(tpm, "free.pub")).await,
        "lacks the attribute restricted",
    );
    let attempt = world.begin().await;
    let honest = attempt.prove(tpm);
    tpm.tool("hash -g sha256 -o digest q.msg");
    tpm.tool("sign -c free.ctx -g sha256 -d -o q.sig digest");
    world.assert_refused(
        attempt.finish(Some(TpmProof { quote: signed(tpm), ..honest })).await,
        "not the attestation key's",
    );

    // Certifying a key in the TPM does not attest an identity key that is on disk.
    let attempt = world.begin().await;
    let honest = attempt.prove(tpm);
    let certification = certify(&world, "free.ctx", attempt.caller.binding().as_bytes());
    let identity = Some(CertifiedKey { public: area(tpm, "free.pub"), certification });
    world.assert_refused(
        attempt.finish(Some(TpmProof { identity, ..honest })).await,
        "is not the identity key",
    );

    // In the owner hierarchy, the reset count is obfuscated, and could pass for a reboot.
    tpm.tool(&format!(
        "createprimary -C o -G ecc:ecdsa-sha256:null -a {BOUND}|restricted -c ak.ctx"
    ));
    tpm.tool("readpublic -c ak.ctx -o ak.pub");
    let attempt = world.begin().await;
    let proof = attempt.prove(tpm);
    world.assert_refused(attempt.finish(Some(proof)).await, "not in the endorsement hierarchy");
}

/// Certifies `key` with a raw command, because `tpm2_certify` takes no qualifying data.
fn certify(World { tpm, .. }: &World, key: &str, nonce: &[u8; 32]) -> Attested {
    tpm.tool(&format!("evictcontrol -c {key} 0x81000010"));
    tpm.tool("evictcontrol -c ak.ctx 0x81000011");
    let password = "400000090000000000";
    let command = format!(
        "80020000004c00000148810000108100001100000012{password}{password}0020{}0010",
        hex::encode(nonce)
    );
    tpm.write("command", hex::decode(command).unwrap());
    tpm.tool("send -o reply command");
    let reply = tpm.read("reply");
    let (parameters, length) =
        (&reply[14..reply.len() - 10], usize::from(u16::from_be_bytes([reply[14], reply[15]])));
    Attested {
        message: Bytes(parameters[2..2 + length].into()),
        signature: Bytes(parameters[2 + length..].into()),
    }
}
