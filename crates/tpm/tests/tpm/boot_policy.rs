//! Tests boot policies against simulated boots. `measured` is what the TPM holds, and `shown` is
//! the log.

use nodeproof_tpm::{Boot, EventLog, Hash, Learned, Policy, Rules, Sha256};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::firmware::*;

fn learn(firmware: &Firmware) -> Rules {
    Learned::from_boots(&[Boot::recorded(firmware.pcrs(), &firmware.log())], &[], Vec::new())
        .unwrap()
        .rules
}

fn judge(rules: &Rules, measured: &Firmware, shown: &[u8]) -> String {
    let verdict =
        Policy::new(rules.clone()).unwrap().check(&Boot::recorded(measured.pcrs(), shown));
    verdict.map_or_else(|why| why.to_string(), |()| "passes".into())
}

#[track_caller]
fn assert_honest_log_gives(rules: &Rules, firmware: &Firmware, words: &str) {
    let verdict = judge(rules, firmware, &firmware.log());
    assert!(verdict.contains(words) && !verdict.contains("s3cret"), "{words}: {verdict}");
}

#[test]
fn secure_boot_is_on_only_with_every_setting_before_one_separator_and_an_allowed_authority() {
    let (good, rules) = (Firmware::good(), learn(&Firmware::good()));
    let setting = |guid, name, value: &[u8]| Event::variable(VARIABLE_CONFIG, guid, name, value);
    let replacing =
        |text: &str, event: Event| good.with(|boot| boot.events[good.find(7, text)] = event);
    let without = |text: &str| good.with(|boot| _ = boot.events.remove(good.find(7, text)));
    let early = |event: Event| good.with(|boot| boot.events.insert(0, event));
    let late = |boot: &Firmware, event: Event| boot.with(|boot| boot.events.push(event));
    let authority =
        |guid, name, value: &[u8]| Event::variable(VARIABLE_AUTHORITY, guid, name, value);
    let a_byte_longer = |text: &str| good.with(|boot| boot.events[good.find(7, text)].data.push(0));
    let separator = good.events.iter().position(|event| (event.pcr, event.kind) == (7, SEPARATOR));
    let failed = Event::of(7, SEPARATOR, [1, 0, 0, 0]);
    for (boot, words) in [
        (good.clone(), "passes"),
        (a_byte_longer("distribution"), "passes"),
        (a_byte_longer("PK"), "other data than was measured"),
        (good.with(|boot| boot.events[separator.unwrap()] = failed), "no place there"),
        (late(&good, authority(GLOBAL, "PK", b"the distribution's key")), "no place there"),
        (early(Event::of(7, ACTION, "DMA Protection Disabled")), "passes"),
        (early(authority(IMAGE_SECURITY, "db", b"the distribution's key")), "passes"),
        (replacing("SecureBoot", setting(GLOBAL, "SecureBoot", &[0])), "is off"),
        (replacing("SecureBoot", setting(GLOBAL, "SecureBoot", &[])), "is off"),
        (replacing("SecureBoot", setting(SHIM, "SecureBoot", &[1])), "no place there"),
        (replacing("PK", setting(GLOBAL, "PK", &[])), "has no PK"),
        (without("distribution"), "no authority"),
        (
            late(&without("SecureBoot"), setting(GLOBAL, "SecureBoot", &[1])),
            "after the firmware had finished",
        ),
        (early(setting(GLOBAL, "SecureBoot", &[0])), "sets SecureBoot again"),
        (late(&good, Event::of(7, SEPARATOR, [0; 4])), "second separator"),
        (
            good.with(|boot| boot.events.retain(|event| (event.pcr, event.kind) != (7, SEPARATOR))),
            "no separator",
        ),
        (early(Event::of(7, ACTION, "UEFI Debug Mode")), "UEFI Debug Mode"),
        (late(&good, authority(SHIM, "MokSBState", &[1])), "checks no signatures"),
        (
            late(&good, authority(SHIM, "MokList", b"a key of the owner's")),
            "not among the policy's authorities",
        ),
        (
            late(&good, authority(GLOBAL, "SbatLevel", b"a key in disguise")),
            "not among the policy's authorities",
        ),
    ] {
        assert_honest_log_gives(&rules, &boot, words);
    }
}

#[test]
fn every_image_must_be_allowed_whatever_its_event_calls_itself() {
    let (good, rules) = (Firmware::good(), learn(&Firmware::good()));
    let number = good.find(4, "vmlinuz") + 1;
    let other = Firmware::booting("kernel 2", Firmware::COMMAND_LINE);
    assert_honest_log_gives(
        &rules,
        &other,
        &format!("in PCR 4, event {number} (\"\\vmlinuz\", {}", Sha256::of(b"kernel 2")),
    );
    assert_honest_log_gives(&Rules { applications: None, ..rules.clone() }, &other, "in PCR 9");
    for kind in [APPLICATION, SEPARATOR, ACTION] {
        let hidden = Event { kind, data: vec![0; 4], ..Event::application("", "rootkit") };
        assert_honest_log_gives(
            &rules,
            &good.with(|boot| boot.events.insert(0, hidden)),
            "not among the policy's applications",
        );
    }
    let none = good.with(|boot| boot.events.retain(|event| event.kind != APPLICATION));
    assert_honest_log_gives(&rules, &none, "nothing was measured into PCR 4");
}

#[test]
fn an_allowed_kernel_with_no_loader_before_it_cannot_make_up_the_loader_s_events() {
    let good = Firmware::good();
    let (grub, kernel) = (good.find(4, "grub"), good.find(4, "vmlinuz"));
    let mut rules = learn(&good);
    for boot in [
        good.with(|boot| _ = boot.events.remove(grub)),
        good.with(|boot| boot.events.swap(grub, kernel)),
        good.with(|boot| boot.events.insert(grub, good.events[kernel].clone())),
        good.with(|boot| boot.events.push(good.events[kernel].clone())),
    ] {
        assert_honest_log_gives(&rules, &boot, "is out of the order");
    }
    assert_honest_log_gives(
        &rules,
        &good.with(|boot| _ = boot.events.remove(kernel)),
        "ends before",
    );

    let next = Firmware::booting("kernel 2", Firmware::COMMAND_LINE);
    rules.applications.as_mut().unwrap().extend(learn(&next).applications.unwrap());
    rules.files = None;
    for boot in [good, next] {
        assert_honest_log_gives(&rules, &boot, "passes");
    }
}

#[test]
fn a_policy_from_a_boot_with_no_measured_command_line_refuses_one_that_has_it() {
    let embedded =
        Firmware::good().with(|boot| boot.events.retain(|event| ![8, 9].contains(&event.pcr)));
    let overridden =
        embedded.with(|boot| boot.events.push(Event::of(12, IPL, utf16("init=/bin/sh\0"))));
    assert_honest_log_gives(&learn(&embedded), &overridden, "PCR 12 (boot commands");

    let without_a_log = Boot::recorded(embedded.pcrs(), b"");
    assert!(
        Learned::from_boots(std::slice::from_ref(&without_a_log), &[], Vec::new())
            .is_err_and(|why| why.to_string().contains("only --pcrs"))
    );
    assert_eq!(
        Learned::from_boots(std::slice::from_ref(&without_a_log), &[0], Vec::new())
            .unwrap()
            .rules
            .pcrs
            .unwrap()[0]
            .len(),
        1
    );
}

#[test]
fn a_command_line_is_judged_under_any_label() {
    let rules = Rules {
        command_line: Some(r"/vmlinuz root=\S+ ro token=\w+".into()),
        ..learn(&Firmware::good())
    };
    assert_honest_log_gives(
        &rules,
        &Firmware::booting("kernel 1", "/vmlinuz root=/dev/sdb ro token=x"),
        "passes",
    );
    let bad = Firmware::booting("kernel 1", &format!("{} init=/bin/sh", Firmware::COMMAND_LINE));
    assert_honest_log_gives(&rules, &bad, "the command line changed");

    let relabelled = bad.with(|boot| {
        boot.events.remove(bad.find(8, "linux "));
        let real = boot.find(8, "kernel_cmdline");
        boot.events[real].data.splice(.."kernel_cmdline".len(), *b"grub_cmd");
        boot.events.push(Event::grub("kernel_cmdline", Firmware::COMMAND_LINE));
    });
    assert_honest_log_gives(&rules, &relabelled, "the command line changed");

    let rewritten = bad.with(|boot| {
        boot.events
            .iter_mut()
            .zip(Firmware::good().events)
            .for_each(|(event, good)| event.data = good.data)
    });
    assert_honest_log_gives(&rules, &rewritten, "other data than was measured");
    let silent = bad.with(|boot| boot.events.retain(|event| event.pcr != 8));
    assert_honest_log_gives(&rules, &silent, "neither PCR 8 nor PCR 12");

    let more =
        Firmware::good().with(|boot| boot.events.push(Event::grub("grub_cmd", "set timeout=5")));
    assert_honest_log_gives(&rules, &more, "allowed GRUB command");
    assert_honest_log_gives(
        &Rules { grub_patterns: vec![r"set timeout=\d".into()], ..rules.clone() },
        &more,
        "passes",
    );
}

#[test]
fn a_unified_kernel_image_is_known_by_its_digest_and_systemd_s_command_line_by_its_text() {
    let booting = |line: &str| {
        Firmware::good().with(|boot| {
            boot.events.retain(|event| ![8, 9].contains(&event.pcr));
            boot.events.push(Event { data: utf16(".linux\0"), ..Event::of(11, IPL, "a section") });
            boot.events.push(Event {
                data: utf16("Credentials initrd\0"),
                ..Event::of(12, IPL, "an archive")
            });
            // Old versions of systemd-boot log one NUL byte too few.
            let mut event = Event::of(12, IPL, utf16(&format!("{line}\0")));
            event.data.pop();
            boot.events.push(event);
        })
    };
    let rules = learn(&booting("root=/dev/sda1 quiet"));
    assert_eq!(
        (rules.command_line.as_deref(), &rules.files, rules.loader_events.len()),
        (Some("root=/dev/sda1 quiet"), &None, 1)
    );
    assert_honest_log_gives(
        &rules,
        &booting("root=/dev/sda1 quiet rd.break"),
        "not an allowed kernel command line",
    );
}

#[test]
fn one_whole_set_of_values_must_match_and_needs_no_log() {
    let boots =
        ["kernel 1", "kernel 2", "kernel 3"].map(|kernel| Firmware::booting(kernel, "/vmlinuz"));
    let set = |boot: &Firmware| {
        boot.pcrs().into_iter().filter(|(index, _)| [0, 4, 9].contains(index)).collect()
    };
    let rules = Rules { pcrs: Some(vec![set(&boots[0]), set(&boots[1])]), ..Rules::default() };
    assert_eq!(
        [judge(&rules, &boots[0], b""), judge(&rules, &boots[1], b"junk")],
        ["passes", "passes"]
    );
    assert!(judge(&rules, &boots[2], b"").contains("PCR 4 (boot loaders and kernel) is sha256:"));
    let mixed = boots[0]
        .with(|boot| boot.events[boots[0].find(9, "vmlinuz")].digest = Sha256::of(b"kernel 2"));
    assert!(judge(&rules, &mixed, b"").contains("no set"));
}

#[test]
fn a_pcr_that_the_log_cannot_explain_is_not_learned_and_refuses_nobody() {
    let (good, log) = (Firmware::good(), Firmware::good().log());
    let measured = good.with(|boot| boot.events.push(Event::of(9, IPL, "from user space")));
    let learned =
        Learned::from_boots(&[Boot::recorded(measured.pcrs(), &log)], &[], Vec::new()).unwrap();
    assert!(
        learned.rules.files.is_none() && learned.notes[0].contains("PCR 9"),
        "{:?}",
        learned.notes
    );
    assert_eq!(judge(&learned.rules, &measured, &log), "passes");
    assert!(
        judge(&learn(&good), &measured, &log).contains("events for PCR 9 do not give its value")
    );
}

#[test]
fn a_log_that_explains_only_some_pcrs_gives_no_rule_that_could_be_forged() {
    let good = Firmware::good();
    let unexplained = |pcrs: &[u8]| {
        let events = pcrs.iter().map(|pcr| Event::of(*pcr, IPL, "from user space"));
        let measured = good.with(|boot| boot.events.extend(events));
        Learned::from_boots(&[Boot::recorded(measured.pcrs(), &good.log())], &[0], Vec::new())
            .unwrap()
            .rules
    };
    assert!(unexplained(&[12]).pcrs.unwrap()[0].keys().eq(&[0, 8, 12]));
    assert!(unexplained(&[4]).pcrs.unwrap()[0].keys().eq(&[0, 4]));
    assert!(unexplained(&[4, 12]).pcrs.unwrap()[0].keys().eq(&[0, 4, 8, 12]));
}

#[test]
fn a_policy_that_would_not_do_what_it_seems_to_is_refused() {
    let on = || Rules { secure_boot: true, ..Rules::default() };
    let digest = Sha256([0; 32]);
    for (rules, words) in [
        (Rules::default(), "no rule"),
        (Rules { version: Some(2), ..on() }, "version 1 only"),
        (Rules { applications: Some([].into()), ..on() }, "is empty"),
        (Rules { applications: Some(vec![vec![]]), ..on() }, "is empty"),
        (Rules { files: Some([].into()), ..on() }, "is empty"),
        (Rules { pcrs: Some(vec![[].into()]), ..on() }, "none of them empty"),
        (Rules { pcrs: Some(vec![[(16, digest)].into()]), ..on() }, "PCR 16 is not quoted"),
        (
            Rules { authorities: Some([digest].into()), secure_boot: false, ..on() },
            "secure_boot: true",
        ),
        (Rules { grub_patterns: vec!["a".into()], ..on() }, "need command_line"),
        (Rules { command_line: Some("a)|(.*".into()), ..on() }, "regular expression"),
    ] {
        assert!(Policy::new(rules).unwrap_err().to_string().contains(words), "{words}");
    }
}

#[test]
fn a_stored_policy_keeps_every_rule_and_a_rule_with_no_value_is_an_error() {
    let stored = serde_json::json!(learn(&Firmware::good()));
    let policy: Policy = serde_json::from_value(stored.clone()).unwrap();
    assert_eq!(serde_json::json!(policy), stored);
    assert!(serde_json::from_str::<Policy>(r#"{"secure_boot": true, "files": null}"#).is_err());
}

#[test]
fn padding_and_localities_are_read_as_firmware_means_them() {
    let good = Firmware::good();
    let pcr_0 = |log: &[u8]| EventLog::parse(log).map(|log| log.pcrs()[&Hash::Sha256][&0].clone());
    for padding in [&[0; 999][..], &[0xff; 3], &[]] {
        assert_eq!(pcr_0(&[&good.log(), padding].concat()).unwrap(), good.pcrs()[&0].0);
    }
    assert!(pcr_0(&[good.log(), vec![0, 0, 1]].concat()).is_err());
    assert!(
        pcr_0(&[good.log(), vec![0; 512 * 1024]].concat())
            .unwrap_err()
            .to_string()
            .contains("more than")
    );

    let from = |locality: u8, event: &Event| {
        let start = std::array::from_fn::<u8, 32, _>(|at| if at == 31 { locality } else { 0 });
        Sha256::of(&[start, event.digest.0].concat()).0
    };
    let (said, first, hcrtm) = (
        Event::of(0, NO_ACTION, "StartupLocality\0\x03"),
        &good.events[0],
        Event::of(0, 0x8000_0010, "HCRTM"),
    );
    let of = |events: &[&Event]| {
        pcr_0(&Firmware { events: events.iter().copied().cloned().collect() }.log())
    };
    assert_eq!(of(&[&said, first]).unwrap(), from(3, first));
    assert_eq!(of(&[&hcrtm]).unwrap(), from(4, &hcrtm));
    let late = Firmware { events: vec![first.clone(), hcrtm.clone()] };
    assert_eq!(
        pcr_0(&late.log()).unwrap(),
        Sha256::of(&[from(0, first), hcrtm.digest.0].concat()).0
    );
    assert!(pcr_0(b"text").unwrap_err().to_string().starts_with("this is no TCG event log"));
    assert!(of(&[first, &said]).is_err() && of(&[&said, &said, first]).is_err());
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// Editing the log of a bad boot does not change its PCRs.
    #[test]
    fn no_edit_of_its_log_passes_a_bad_boot(which in 0..4_usize, edits in prop::collection::vec((0..5_u8, 0..24_usize, 0..24_usize), 1..5)) {
        static GOOD: std::sync::LazyLock<(Firmware, Rules)> = std::sync::LazyLock::new(|| (Firmware::good(), learn(&Firmware::good())));
        let (good, rules) = &*GOOD;
        let bad = match which {
            0 => Firmware::booting("kernel 2", Firmware::COMMAND_LINE),
            1 => Firmware::booting("kernel 1", "/vmlinuz init=/bin/sh"),
            2 => good.with(|boot| boot.events[1] = Event::variable(VARIABLE_CONFIG, GLOBAL, "SecureBoot", &[0])),
            _ => good.with(|boot| boot.events[15] = Event::variable(VARIABLE_AUTHORITY, IMAGE_SECURITY, "db", b"another key")),
        };
        let mut shown = bad.clone();
        for (edit, a, b) in edits {
            let (a, other) = (a % shown.events.len(), good.events[b].clone());
            match edit {
                0 => shown.events[a].kind = [other.kind, NO_ACTION][b % 2],
                1 => shown.events[a].data = other.data,
                2 => shown.events[a] = other,
                3 => shown.events[a].pcr = other.pcr,
                _ => _ = shown.events.remove(a),
            }
        }
        prop_assert_ne!(judge(rules, &bad, &shown.log()), "passes");
    }
}
