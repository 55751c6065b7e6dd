//! Tests real machines' logs, quotes and certificates. The files are kept beside the checkout, in
//! `../shared/tpm`.

use std::path::PathBuf;

use nodeproof_tpm::{
    Boot, EventLog, Hash, Learned, Pcrs, Policy, Public, Quote, Roots, Sha256, certified_key, tools,
};
use serde_json::Value;

struct Published {
    dir: PathBuf,
    expected: Value,
}

impl Published {
    fn find() -> Option<Self> {
        let shared = PathBuf::from(concat!(env!("CARGO_MANIFEST_DIR"), "/../../../shared"));
        if !shared.exists() {
            eprintln!("skipped: there is no ../shared");
            return None;
        }
        let expected = std::fs::read(shared.join("tpm/expected.json")).unwrap();
        Some(Self { dir: shared.join("tpm"), expected: serde_json::from_slice(&expected).unwrap() })
    }

    fn each(&self, kind: &str) -> &serde_json::Map<String, Value> {
        self.expected[kind].as_object().filter(|all| !all.is_empty()).unwrap()
    }

    fn read(&self, file: &str) -> Vec<u8> {
        std::fs::read(self.dir.join(file)).unwrap()
    }

    fn der(&self, file: &str) -> Vec<u8> {
        let bytes = self.read(file);
        x509_parser::pem::parse_x509_pem(&bytes).map_or(bytes.clone(), |(_, pem)| pem.contents)
    }
}

fn pcrs(banks: &Value) -> Pcrs {
    let bank = |(hash, values): (&String, &Value)| {
        let values = values.as_object().unwrap().iter();
        let values = values.map(|(index, value)| (index.parse().unwrap(), unhex(value)));
        (serde_json::from_value(hash.as_str().into()).unwrap(), values.collect())
    };
    banks.as_object().into_iter().flatten().map(bank).collect()
}

fn unhex(text: &Value) -> Vec<u8> {
    hex::decode(text.as_str().unwrap()).unwrap()
}

#[test]
fn every_log_explains_what_its_tpm_held() {
    let Some(files) = Published::find() else { return };
    for (file, expected) in files.each("eventlogs") {
        let bytes = files.read(file);
        let Ok(log) = EventLog::parse(&bytes) else {
            assert_eq!(expected["error_allowed"], true, "{file}");
            continue;
        };
        assert_eq!(log.pcrs(), pcrs(&expected["pcrs"]), "{file}");
        let mut held = pcrs(&expected["tpm_pcrs"]);
        for (index, value) in held.remove(&Hash::Sha1).into_iter().flatten() {
            log.check_explains(Hash::Sha1, index, &value).unwrap();
        }
    }
}

#[test]
fn every_quote_verifies_under_each_form_of_its_key_and_values() {
    let Some(files) = Published::find() else { return };
    for (message, expected) in files.each("quotes") {
        let (path, values) = (|field: &str| expected[field].as_str(), pcrs(&expected["pcrs"]));
        let (mut message, signature) =
            (files.read(message), files.read(path("signature").unwrap()));
        let (key, nonce) = (path("ak").unwrap(), unhex(&expected["nonce"]));
        let (area, key) = (key.replace(".pem", ".pub"), tools::key(&files.read(key)).unwrap());
        assert_eq!(tools::key(&key.spki().unwrap()).unwrap(), key);
        if files.dir.join(&area).exists() {
            assert_eq!(tools::key(&files.read(&area)).unwrap(), key);
        }
        if let Some(file) = path("tpm2_tools_pcrs") {
            assert_eq!(tools::pcrs(&files.read(file)).unwrap(), values);
        }
        let check = |message: &[u8]| {
            key.check_quote(Quote { message, signature: &signature }, &nonce, &values)
        };
        assert_eq!(*check(&message).unwrap().pcrs(), values);
        message[20] ^= 1;
        assert!(check(&message).unwrap_err().to_string().contains("not the attestation key's"));
    }
    let key = files.read("quotes/keylime-files/ak.pub");
    assert_eq!(
        Public::parse(tools::public_area(&key)).unwrap().name,
        files.read("quotes/keylime-files/ak.name")
    );
}

#[test]
fn every_ek_certificate_chains_and_nothing_else_passes_for_one() {
    let Some(files) = Published::find() else { return };
    let (now, later) =
        ("2026-01-01T00:00:00Z".parse().unwrap(), "2099-01-01T00:00:00Z".parse().unwrap());
    let stranger = certified_key(&files.der("ek/ca/GS_TPM_RT.pem")).unwrap();
    for (file, expected) in files.each("certificates") {
        let chain: Vec<_> = expected["chain"]
            .as_array()
            .unwrap()
            .iter()
            .map(|file| files.der(file.as_str().unwrap()))
            .collect();
        let (anchor, intermediates) = chain.split_last().unwrap();
        let (stored, intermediates) = (files.der(file), intermediates.concat());
        let key = certified_key(&stored).unwrap();
        let roots = |anchor: &Vec<u8>, allows_expired| {
            Roots::new(vec![anchor.clone()], allows_expired).unwrap()
        };
        let verdict = roots(anchor, false).check(&key, &stored, &intermediates, now);
        assert_eq!(verdict.is_ok(), expected["is_ek"] == true, "{file}: {verdict:?}");
        if verdict.is_err() {
            continue;
        }

        let wrapped = [&[0x10, 0x01, 0x00, 9, 9], &stored[..], &[0xff; 99]].concat();
        roots(&chain[0], true).check(&key, &wrapped, &[], later).unwrap();
        let mut forged = stored.clone();
        forged[18] ^= 1;
        let other = files.der("ek/nuvoton-root.der");
        for (verdict, words) in [
            (roots(anchor, false).check(&key, &stored, &intermediates, later), "allow_expired"),
            (roots(anchor, false).check(&stranger, &stored, &intermediates, now), "another key"),
            (roots(anchor, false).check(&key, &stored, &[], now), "is not among the roots"),
            (roots(&other, false).check(&key, &stored, &chain.concat(), now), ""),
            (roots(anchor, false).check(&key, &forged, &intermediates, now), "is wrong"),
        ] {
            assert!(verdict.unwrap_err().to_string().contains(words), "{file}: {words}");
        }
    }
}

#[test]
fn a_policy_that_is_learned_from_a_boot_passes_it_and_no_other() {
    let Some(files) = Published::find() else { return };
    let logs =
        ["gce-cos-101", "edk2-secure-boot", "keylime-mb-log", "gce-coreos-36", "arch-workstation"]
            .map(|name| files.read(&format!("eventlogs/{name}.bin")));
    let boots = logs.each_ref().map(|log| {
        let replayed = EventLog::parse(log).unwrap().pcrs().remove(&Hash::Sha256).unwrap();
        let value =
            |index| replayed.get(&index).map_or([0; 32], |value| value[..].try_into().unwrap());
        Boot::recorded(
            nodeproof_tpm::QUOTED_PCRS.map(|index| (index, Sha256(value(index)))).into(),
            log,
        )
    });
    for (own, learned) in boots.iter().enumerate() {
        let policy = Policy::new(
            Learned::from_boots(std::slice::from_ref(learned), &[], Vec::new()).unwrap().rules,
        )
        .unwrap();
        for (other, boot) in boots.iter().enumerate() {
            assert_eq!(policy.check(boot).is_ok(), own == other, "{own} on {other}");
        }
    }
}
