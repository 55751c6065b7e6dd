//! Tests boots of Debian's firmware, loaders and kernels. The files are beside the checkout, in `../shared/boots`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use nodeproof_tpm::ima::{self, Entry, Position};
use nodeproof_tpm::{Boot, EventLog, Learned, Policy, Rules, Sha256, SigningKey, systemd};
use serde_json::Value;

use crate::firmware::{Event, Firmware, IPL};

struct Recorded {
    pcrs: BTreeMap<u8, Sha256>,
    log: Vec<u8>,
}

fn shared() -> Option<impl Fn(&str) -> Vec<u8>> {
    let shared = PathBuf::from(concat!(env!("CARGO_MANIFEST_DIR"), "/../../../shared"));
    if !shared.exists() {
        eprintln!("skipped: there is no ../shared");
        return None;
    }
    Some(move |file: &str| std::fs::read(shared.join("boots").join(file)).unwrap())
}

fn digest(digits: &str) -> Sha256 {
    Sha256::from_slice(&hex::decode(digits).unwrap()).unwrap()
}

impl Recorded {
    fn read(read: &impl Fn(&str) -> Vec<u8>, name: &str) -> Self {
        let values = String::from_utf8(read(&format!("{name}/pcr-sha256.txt"))).unwrap();
        let value = |line: &str| {
            line.split_once(' ').map(|(index, value)| (index.parse().unwrap(), digest(value)))
        };
        let log = if name.ends_with("no-eventlog") {
            Vec::new()
        } else {
            read(&format!("{name}/eventlog.bin"))
        };
        Self { pcrs: values.lines().filter_map(value).collect(), log }
    }

    fn boot(&self) -> Boot<'_> {
        Boot::recorded(self.pcrs.clone(), &self.log)
    }
}

fn learn(all: &[&Recorded]) -> Policy {
    Policy::new(
        Learned::from_boots(&Vec::from_iter(all.iter().map(|one| one.boot())), &[], Vec::new())
            .unwrap()
            .rules,
    )
    .unwrap()
}

#[test]
fn a_policy_from_a_first_boot_passes_the_reboot_and_names_what_differs() {
    let Some(read) = shared() else { return };
    let boot = |name| Recorded::read(&read, name);
    for (first, second) in [
        ("grub-sb-first-boot", "grub-sb-reboot"),
        ("uki-sb-first-boot", "uki-sb-reboot"),
        ("debian12-grub-sb-cloudinit-tpm", "debian12-grub-sb-cloudinit-tpm-reboot"),
    ] {
        learn(&[&boot(first)]).check(&boot(second).boot()).unwrap();
    }
    let refusal =
        |first, second| learn(&[&boot(first)]).check(&boot(second).boot()).unwrap_err().to_string();
    assert!(refusal("uki-sb-first-boot", "uki-sb-other-cmdline").contains("PCR 4"));
    assert!(
        refusal("grub212-k612-sb", "grub212-k612-sb-other-uuid")
            .contains("the command line changed")
    );
    assert!(
        refusal("grub-sb-first-boot", "grub206-nosb-no-eventlog").contains("sent no event log")
    );
}

#[test]
fn one_policy_passes_two_root_uuids_and_still_judges_the_initrd() {
    let Some(read) = shared() else { return };
    let [one, other] =
        ["grub212-k612-sb", "grub212-k612-sb-other-uuid"].map(|name| Recorded::read(&read, name));
    let both = Rules::from(learn(&[&one, &other]));
    assert_eq!(
        both.files,
        Rules::from(learn(&[&one])).files,
        "no command line is listed as a file"
    );
    assert!(!both.command_line.as_ref().unwrap().contains("4D85"));

    let log = EventLog::parse(&one.log).unwrap();
    let initrd = log
        .events
        .iter()
        .find(|event| event.text().is_some_and(|text| text == "Linux initrd"))
        .unwrap();
    let mut lacking = both;
    assert!(
        lacking.files.as_mut().unwrap().remove(
            &Sha256::from_slice(initrd.digest(nodeproof_tpm::Hash::Sha256).unwrap()).unwrap()
        )
    );
    assert!(
        Policy::new(lacking)
            .unwrap()
            .check(&other.boot())
            .unwrap_err()
            .to_string()
            .contains("not among the policy's files")
    );
}

#[test]
fn a_kernel_s_ima_list_replays_and_belongs_to_its_own_boot_only() {
    let Some(read) = shared() else { return };
    let other = Recorded::read(&read, "uki-sb-first-boot");
    for (name, violations) in [("debian12-grub-sb-ima-tcb", 1), ("sdboot257-k612-ima-custom", 0)] {
        let (own, list) = (Recorded::read(&read, name), read(&format!("{name}/ima.bin")));
        let (_, entries) = Position::START.advance(&list, own.pcrs[&10]).unwrap();
        let files = ima::after_boot_aggregate(&entries, &own.boot()).unwrap();
        assert_eq!(files.iter().filter(|entry| **entry == Entry::Violation).count(), violations);
        assert!(
            ima::after_boot_aggregate(&entries, &other.boot())
                .unwrap_err()
                .to_string()
                .contains("boot_aggregate")
        );
    }
    let (idle, list) =
        (Recorded::read(&read, "direct-ima-tcb-idle"), read("direct-ima-tcb-idle/ima.bin"));
    let (_, entries) = Position::START.advance(&list, idle.pcrs[&10]).unwrap();
    assert!(
        ima::after_boot_aggregate(&entries[..1], &idle.boot())
            .unwrap_err()
            .to_string()
            .contains("measured nothing")
    );
}

#[test]
fn a_signature_of_systemd_measure_holds_at_each_phase_for_its_own_image_only() {
    let Some(read) = shared() else { return };
    let file = |name: &str| read(&format!("signed-pcr-policy/{name}"));
    let image = Firmware::good().with(|boot| {
        for name in ["linux", "osrel", "cmdline", "initrd", "pcrpkey"] {
            let content = file(if name == "pcrpkey" { "pcrpkey.pem" } else { name });
            boot.events
                .extend([Event::of(11, IPL, format!(".{name}\0")), Event::of(11, IPL, content)]);
        }
    });
    let calculated: Value = serde_json::from_slice(&file("calculated.json")).unwrap();
    let phases = Vec::from_iter(
        calculated["sha256"]
            .as_array()
            .unwrap()
            .iter()
            .map(|one| digest(one["hash"].as_str().unwrap())),
    );
    let image = [image.clone(), image.with(|boot| boot.events.truncate(boot.events.len() - 2))]
        .into_iter()
        .find(|one| one.pcrs()[&11].extended(Sha256::of(b"enter-initrd")) == phases[0])
        .unwrap();
    let signed = |boot: &Firmware, signature: &[u8]| Recorded {
        pcrs: boot.pcrs(),
        log: systemd::complete_log(boot.log(), &[], Some(signature)),
    };
    let (key, signature) = (
        SigningKey::try_from(String::from_utf8(file("pcrpkey.pem")).unwrap()).unwrap(),
        file("signature.json"),
    );
    let rules =
        Learned::from_boots(&[signed(&image, &signature).boot()], &[], vec![key]).unwrap().rules;
    let check = |rules: &Rules, one: &Recorded| {
        Policy::new(rules.clone()).unwrap().check(&one.boot()).map_err(|why| why.to_string())
    };

    for value in &phases {
        let mut later = signed(&image, &signature);
        later.pcrs.insert(11, *value);
        assert_eq!(check(&rules, &later), Ok(()));
        assert!(
            check(&Rules { denied: [phases[1]].into(), ..rules.clone() }, &later)
                .unwrap_err()
                .contains("denies")
        );
    }
    let foreign = SigningKey::from_der(&rcgen::PublicKeyData::subject_public_key_info(
        &rcgen::KeyPair::generate().unwrap(),
    ))
    .unwrap();
    assert!(
        check(
            &Rules { signed_by: Some(vec![foreign]), ..rules.clone() },
            &signed(&image, &signature)
        )
        .unwrap_err()
        .contains("no key in signed_by")
    );
    for (pcr, words) in [
        (11, "is for the image that booted"),
        (12, "the command line changed"),
        (13, "system extension"),
    ] {
        let added = image.with(|boot| boot.events.push(Event::of(pcr, IPL, "more")));
        assert!(check(&rules, &signed(&added, &signature)).unwrap_err().contains(words), "{pcr}");
    }
    assert!(check(&rules, &signed(&image, b"{")).unwrap_err().contains("can be read"));
    assert!(
        check(&rules, &Recorded { pcrs: image.pcrs(), log: image.log() })
            .unwrap_err()
            .contains("sent no tpm2-pcr-signature.json")
    );
    assert!(
        check(&rules, &signed(&Firmware::good(), &signature))
            .unwrap_err()
            .contains("no unified kernel image")
    );
}
