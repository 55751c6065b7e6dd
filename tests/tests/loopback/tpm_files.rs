//! These tests run the `tpm` commands on real machines' logs, quotes and certificates, which other
//! projects publish. The files are kept next to the checkout, in `../shared/tpm`.

use std::path::PathBuf;
use std::process::Command;

use nodeproof_tests::{Finished, Run, binary};
use nodeproof_tpm::certified_key;
use serde_json::{Value, json};

struct Published {
    dir: PathBuf,
    expected: Value,
    scratch: tempfile::TempDir,
}

impl Published {
    fn find() -> Option<Self> {
        let shared = PathBuf::from(concat!(env!("CARGO_MANIFEST_DIR"), "/../../shared"));
        if !shared.exists() {
            eprintln!("skipped: there is no ../shared");
            return None;
        }
        let expected =
            serde_json::from_slice(&std::fs::read(shared.join("tpm/expected.json")).unwrap())
                .unwrap();
        Some(Self { dir: shared.join("tpm"), expected, scratch: tempfile::tempdir().unwrap() })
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

    fn write(&self, content: impl AsRef<[u8]>) -> String {
        let path = self.scratch.path().join(fastrand::u64(..).to_string());
        std::fs::write(&path, content).unwrap();
        path.display().to_string()
    }

    fn tpm(&self, words: &str) -> Finished {
        Command::new(binary("nodeproof")).current_dir(&self.dir).arg("tpm").words(words).run()
    }
}

#[test]
fn every_log_gives_its_published_values() {
    let Some(files) = Published::find() else { return };
    for (file, expected) in files.each("eventlogs") {
        let ran = files.tpm(&format!("eventlog {file} --json"));
        if expected["error_allowed"] == true && ran.code != Some(0) {
            ran.fails(1, "ends too soon");
            continue;
        }
        assert_eq!(ran.json()["pcrs"], expected["pcrs"], "{file}");
        assert!(files.tpm(&format!("eventlog {file}")).assert_success().is_ascii());
    }
}

#[test]
fn every_quote_verifies_and_none_with_any_part_changed() {
    let Some(files) = Published::find() else { return };
    for (message, expected) in files.each("quotes") {
        let text = |field: &str| expected[field].as_str();
        let values = files.write(json!({ "pcrs": expected["pcrs"] }).to_string());
        let log = text("eventlog").map_or(String::new(), |log| format!("--eventlog {log}"));
        let verify = |key: &str, message: &str, nonce: &str, pcrs: &str| {
            let signature = text("signature").unwrap();
            files.tpm(&format!("verify --json --key {key} --message {message} --signature {signature} --nonce 0x{nonce} --pcrs {pcrs} {log}"))
        };
        let (key, nonce) = (text("ak").unwrap(), text("nonce").unwrap());
        let keys = [key.to_owned(), key.replace(".pem", ".pub")]
            .into_iter()
            .filter(|key| files.dir.join(key).exists());
        for (key, pcrs) in keys.zip([text("tpm2_tools_pcrs").unwrap_or(&values), &values]) {
            assert_eq!(
                verify(&key, message, nonce, pcrs).json()["pcrs"],
                expected["pcrs"],
                "{message}"
            );
        }

        let mut changed = files.read(message);
        changed[20] ^= 1;
        verify(key, &files.write(changed), nonce, &values).fails(1, "not the attestation key's");
        verify(key, message, &format!("{nonce}00"), &values).fails(1, "nonce");
        let mut pcrs = expected["pcrs"].clone();
        let value =
            pcrs.as_object_mut().unwrap().values_mut().next().unwrap().get_mut("16").unwrap();
        *value = "12".repeat(value.as_str().unwrap().len() / 2).into();
        verify(key, message, nonce, &files.write(json!({ "pcrs": pcrs }).to_string()))
            .fails(1, "not those that were quoted");
    }
}

#[test]
fn every_ek_certificate_gives_its_key_s_hash() {
    let Some(files) = Published::find() else { return };
    for (file, expected) in files.each("certificates").iter().filter(|(_, it)| it["is_ek"] == true)
    {
        let key = certified_key(&files.der(file)).unwrap();
        let roots = files.write(files.der(expected["chain"][0].as_str().unwrap()));
        let printed = files
            .tpm(&format!("endorsement {file} --roots {roots} --allow-expired"))
            .assert_success();
        assert!(printed.contains(&key.fingerprint().unwrap().to_string()));
    }
}

#[test]
fn a_policy_that_is_learned_from_a_real_boot_reads_back_and_tells_that_boot_from_others() {
    let Some(files) = Published::find() else { return };
    let quote = "quotes/gce-cos-85-nonce9009";
    let values = &files.expected["quotes"][format!("{quote}/sha256.msg")]["pcrs"];
    let values = files.write(json!({ "pcrs": values }).to_string());
    let judge = |policy: &str| {
        files.tpm(&format!(
            "verify --key {quote}/ak.pub --message {quote}/sha256.msg --signature {quote}/sha256.sig --nonce 9009 \
             --eventlog eventlogs/gce-cos-85-quoted.bin --pcrs {values} --policy {}",
            files.write(policy)
        ))
    };
    for (name, has_secure_boot, has_command_line) in [
        ("gce-cos-85-quoted", true, true),
        ("gce-cos-101", true, true),
        ("edk2-secure-boot", true, true),
        ("keylime-mb-log", true, true),
        ("gce-sb-cert", true, false),
        ("gce-coreos-36", false, true),
        ("gce-ubuntu-2104-no-secure-boot", false, true),
        ("arch-workstation", false, true),
        ("sd-boot-fedora-37", false, true),
        ("lenovo-glinux", false, false),
    ] {
        let policy = files
            .tpm(&format!("policy learn --pcrs 0,2 --eventlog eventlogs/{name}.bin"))
            .assert_success();
        let has = |key| policy.contains(&format!("\n{key}:"));
        assert_eq!(
            (has("secure_boot"), has("command_line")),
            (has_secure_boot, has_command_line),
            "{name}: {policy}"
        );
        assert_eq!(
            judge(&policy).code,
            Some(if name == "gce-cos-85-quoted" { 0 } else { 1 }),
            "{name}"
        );
    }
    for (blank, words) in [
        ("applications:", ""),
        ("secure_boot: true\ncommand_line:", ""),
        ("secure_bot: true", "secure_bot"),
    ] {
        judge(blank).fails(2, words);
    }
}
