//! Tests that one policy serves many machines, and one machine through its whole boot.

use nodeproof_tpm::{Boot, Learned, Policy, Sha256, systemd};

use crate::firmware::{Event, Firmware, IPL, utf16};

fn learn(all: &[Firmware], pcrs: &[u8]) -> Result<Policy, String> {
    let logs = Vec::from_iter(all.iter().map(Firmware::log));
    let boots =
        Vec::from_iter(all.iter().zip(&logs).map(|(one, log)| Boot::recorded(one.pcrs(), log)));
    Learned::from_boots(&boots, pcrs, Vec::new())
        .and_then(|learned| Policy::new(learned.rules))
        .map_err(|why| why.to_string())
}

fn passes(policy: &Policy, one: &Firmware) -> bool {
    policy.check(&Boot::recorded(one.pcrs(), &one.log())).is_ok()
}

/// The kernel measures its command line again, into PCR 9.
fn booting(line: &str) -> Firmware {
    Firmware::booting("kernel 1", line).with(|boot| {
        boot.events.push(Event {
            data: b"any label".into(),
            ..Event::of(9, 6, utf16(&format!("BOOT_IMAGE={line}")))
        })
    })
}

#[test]
fn only_the_ids_that_differ_are_left_open() {
    let line =
        |root: &str, swap: &str| format!("/vmlinuz root=UUID={root} resume=UUID={swap} (a.b)");
    let policy = learn(
        &[booting(&line("1111-AAAA", "5555-5555")), booting(&line("2222-BBBB", "5555-5555"))],
        &[],
    )
    .unwrap();
    assert!(passes(&policy, &booting(&line("3333-CCCC", "5555-5555"))));
    for other in [
        line("3333-CCCC", "6666-6666"),
        line("3333-CCCC init=/bin/sh", "5555-5555"),
        line("3333-CCCC", "5555-5555").replace("a.b", "axb"),
    ] {
        assert!(!passes(&policy, &booting(&other)), "{other}");
    }
    let mislabelled =
        Event { data: b"LOADED_IMAGE::LoadOptions".into(), ..Event::of(9, 6, "another initrd") };
    assert!(!passes(
        &policy,
        &booting(&line("1111-AAAA", "5555-5555")).with(|boot| boot.events.push(mislabelled))
    ));
}

#[test]
fn machines_that_would_weaken_the_policy_are_not_mixed_in() {
    let insecure = Firmware::good().with(|boot| boot.events.retain(|event| event.pcr != 7));
    assert!(
        learn(&[Firmware::good(), insecure], &[])
            .unwrap_err()
            .contains("only some of these machines use Secure Boot")
    );
}

#[test]
fn what_systemd_extends_later_changes_no_verdict_and_nothing_else_passes_as_that() {
    let early = Firmware::good().with(|boot| boot.events.push(Event::of(11, IPL, "image")));
    let (policy, log) = (learn(std::slice::from_ref(&early), &[9, 11]).unwrap(), early.log());
    let later = |pcr_9: &str, phases: &[&str]| {
        let mut pcrs = early.pcrs();
        for (index, word) in phases.iter().map(|phase| (11, *phase)).chain([(9, pcr_9)]) {
            pcrs.insert(index, pcrs[&index].extended(Sha256::of(word.as_bytes())));
        }
        let record =
            format!("\u{1e}{}\n", serde_json::json!({ "pcr": 9, "content": { "string": pcr_9 } }));
        let log = systemd::complete_log(log.clone(), record.as_bytes(), None);
        let boot = Boot::recorded(pcrs, &log);
        policy.check(&boot).map(|()| boot.fingerprint()).ok()
    };
    let same = Some(Boot::recorded(early.pcrs(), &log).fingerprint());
    assert_eq!(
        later(
            "nvpcr-init:hardware:0x1d10200:ab",
            &["enter-initrd", "leave-initrd", "sysinit", "ready"]
        ),
        same
    );
    assert_eq!(later("nvpcr-init:x", &["sysinit"]), same);
    assert_eq!(later("an initrd", &[]), None);
    assert_eq!(later("nvpcr-init:x", &["another image"]), None);
}
