//! Measures the verifier's cost of checking one quote. `docs/benchmarks.md` describes the method.

use std::time::Instant;

use nodeproof_tests::bench;
use nodeproof_tests::firmware::{Event, Firmware, GLOBAL, IMAGE_SECURITY, IPL, VARIABLE_CONFIG};
use nodeproof_tests::lab::{Lab, Swtpm};
use nodeproof_tpm::Learned;
use nodeproof_tpm::{AttestationKey, Boot, Endorsement, Policy, Quote, tools};

const RUNS: usize = 5000;

fn main() {
    bench::warn_if_debug();
    let mut boot = Firmware::good();
    let (revoked, keys) = (boot.find(7, "dbx"), boot.find(7, "KEK"));
    boot.events[revoked] = Event::variable(VARIABLE_CONFIG, IMAGE_SECURITY, "dbx", &[7; 30_000]);
    boot.events[keys] = Event::variable(VARIABLE_CONFIG, GLOBAL, "KEK", &[7; 5000]);
    while boot.log().len() < 100 * 1024 {
        let n = boot.events.len();
        boot.events.push(Event::grub("grub_cmd", &format!("set option_{n}={}", "x".repeat(100))));
        boot.events.push(Event::of(9, IPL, format!("/boot/grub/module-{n}.mod")));
    }
    let log = boot.log();
    let policy = Policy::new(
        Learned::from_boots(&[Boot::recorded(boot.pcrs(), &log)], &[0], Vec::new()).unwrap().rules,
    )
    .unwrap();

    let mut tpm = Swtpm::new(&Lab::new().host("198.18.0.11"), 2321, Swtpm::BLANK);
    tpm.boot(&boot);
    tpm.tool("createek -G rsa -c ek.ctx -u ek.pub");
    tpm.tool("createak -C ek.ctx -G ecc -g sha256 -s ecdsa -c ak.ctx -u ak.pub");
    tpm.tool("quote -c ak.ctx -q 01 -m q.msg -s q.sig -o q.pcrs -l sha256:0,1,2,3,4,5,6,7,8,9,11,12,13,14,15");
    let [ek, ak, message, signature, pcrs] =
        ["ek.pub", "ak.pub", "q.msg", "q.sig", "q.pcrs"].map(|file| tpm.read(file));
    let (endorsement, pcrs) =
        (Endorsement::parse(tools::public_area(&ek)).unwrap(), tools::pcrs(&pcrs).unwrap());
    let key = AttestationKey::parse(tools::public_area(&ak), &endorsement).unwrap();

    let time = |work: &dyn Fn()| {
        let once = |_| {
            let start = Instant::now();
            work();
            start.elapsed()
        };
        bench::latency((0..RUNS).map(once).collect())
    };
    let verify = || {
        let quoted = key
            .check_quote(Quote { message: &message, signature: &signature }, &[1], &pcrs)
            .unwrap();
        policy.check(&Boot::quoted(&quoted, &log)).unwrap();
    };
    println!(
        "a quote, and every rule on {} events in {} bytes: {}",
        boot.events.len(),
        log.len(),
        time(&verify)
    );
    println!(
        "a challenge for an RSA endorsement key: {}",
        time(&|| _ = endorsement.challenge(&key).unwrap())
    );
}
