//! Runs Keylime's verifier against agents that answer with given evidence, for a benchmark.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::extract::RawQuery;
use axum::routing::get;
use axum::{Json, Router};
use nodeproof_protocol::Bytes;
use nodeproof_tpm::Sha256;
use nodeproof_tpm::ima::{self, Entry};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::Web;
use crate::attester::Attester;
use crate::firmware::ImaList;
use crate::{Daemon, Run, wait_until};

/// Keylime's agent extends the hash of this into PCR 16.
const TRANSPORT_KEY: &str = "key";

pub struct Keylime {
    pub verifier: Daemon,
    /// The number of quotes that it has asked for.
    pub quotes: Arc<AtomicU64>,
    agents: Vec<Web>,
    dir: TempDir,
}

impl Keylime {
    /// `program` is `keylime_verifier`. It has one worker, and its default SQLite database.
    pub fn start(program: &Path, interval: Duration) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let config = format!(
            r#"[verifier]
uuid = default
ip = 127.0.0.1
port = 8881
tls_dir = generate
enable_agent_mtls = False
server_key = default
server_key_password =
server_cert = default
trusted_client_ca = default
client_key = default
client_key_password =
client_cert = default
trusted_server_ca = default
database_url = sqlite
database_pool_sz_ovfl = 5,10
auto_migrate_db = True
num_workers = 1
max_workers = 1
exponential_backoff = True
retry_interval = 2
max_retries = 5
quote_interval = {}
max_upload_size = 104857600
measured_boot_policy_name = accept-all
measured_boot_imports = []
severity_labels = ["info", "emergency"]
severity_policy = [{{"event_id": ".*", "severity_label": "emergency"}}]
[revocations]
enabled_revocation_notifications = []
[ca]
password = default
cert_country = US
cert_ca_name = lab
cert_state = lab
cert_locality = lab
cert_organization = lab
cert_org_unit = lab
cert_ca_lifetime = 1
cert_lifetime = 1
cert_bits = 2048
cert_crl_dist = http://localhost/crl
"#,
            interval.as_secs()
        );
        let file = dir.path().join("keylime.conf");
        std::fs::write(&file, config).unwrap();
        let mut command = Command::new(program);
        let verifier = command
            .env_remove("PYTHONPATH")
            .env("KEYLIME_DIR", dir.path())
            .env("KEYLIME_VERIFIER_CONFIG", &file)
            .env("KEYLIME_CA_CONFIG", &file)
            .start();
        let mut keylime = Self { verifier, quotes: Arc::default(), agents: Vec::new(), dir };
        wait_until("Keylime listens", || {
            keylime.verifier.has_ended() || keylime.call("").run().code == Some(0)
        });
        keylime
    }

    /// Adds an agent, with a policy of its PCR values and of the files in `list`. It needs no event log then.
    pub fn add(&mut self, attester: Attester, list: &ImaList) {
        let (number, key, pcrs) =
            (self.agents.len(), attester.public().0, attester.booted.pcrs.clone());
        let (mut lines, mut digests) = (Vec::new(), json!({}));
        let bytes = ImaList([&list.0[..1], &list.0].concat()).bytes();
        for (entry, data) in ima::files_in(&bytes).unwrap().iter().zip(&list.0) {
            let Entry::File { digest: file, path, .. } = entry else { continue };
            let path = String::from_utf8_lossy(path);
            lines.push(format!(
                "10 {} ima-sig {file} {path} \n",
                hex::encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, data))
            ));
            digests[&*path] = json!([file.to_string().trim_start_matches("sha256:")]);
        }
        let (attester, quotes) = (Arc::new(Mutex::new(attester)), self.quotes.clone());
        let answer = move |RawQuery(query): RawQuery| {
            let asked = HashMap::<_, _>::from_iter(url::form_urlencoded::parse(
                query.as_deref().unwrap().as_bytes(),
            ));
            quotes.fetch_add(1, Ordering::Relaxed);
            let from = asked["ima_ml_entry"].parse::<usize>().unwrap();
            let results = json!({
                "quote": quote(&mut attester.lock().unwrap(), &asked["nonce"]), "pubkey": TRANSPORT_KEY, "boottime": 1,
                "hash_alg": "sha256", "enc_alg": "ecc", "sign_alg": "ecdsa",
                "ima_measurement_list": lines[from..].concat(), "ima_measurement_list_entry": from,
            });
            std::future::ready(Json(
                json!({ "code": 200, "status": "Success", "results": results }),
            ))
        };
        let agent = Web::serve(
            Router::new().route("/v2.1/quotes/integrity", get(answer)).fallback(async || "{}"),
        );

        let mut tpm_policy = Value::from_iter(
            pcrs.iter()
                .enumerate()
                .filter(|(index, _)| *index != 10)
                .map(|(index, value)| (index.to_string(), json!([hex::encode(value.0)]))),
        );
        tpm_policy["mask"] = "0xffff".into();
        let runtime_policy = json!({
            "meta": { "version": 1, "generator": 1 }, "release": 0, "digests": digests, "excludes": [], "keyrings": {}, "ima-buf": {},
            "ima": { "ignored_keyrings": [], "log_hash_alg": "sha1", "dm_policy": null }, "verification-keys": "",
        });
        let body = json!({
            "cloudagent_ip": "127.0.0.1", "cloudagent_port": agent.port, "supported_version": "2.1", "mtls_cert": "disabled",
            "ak_tpm": Bytes([&(key.len() as u16).to_be_bytes()[..], &key].concat()), "tpm_policy": tpm_policy.to_string(),
            "runtime_policy": Bytes(runtime_policy.to_string().into()), "runtime_policy_name": "", "mb_policy": "", "mb_policy_name": "",
            "metadata": "{}", "ima_sign_verification_keys": "", "revocation_key": "",
            "accept_tpm_hash_algs": ["sha256"], "accept_tpm_encryption_algs": ["ecc"], "accept_tpm_signing_algs": ["ecdsa"],
        });
        std::fs::write(self.dir.path().join("agent.json"), body.to_string()).unwrap();
        self.call(&format!("agent-{number}"))
            .words("--data-binary @agent.json -H content-type:application/json")
            .run()
            .assert_success();
        self.agents.push(agent);
    }

    /// Asserts that every agent has passed, since a failure is cheaper than an attestation.
    pub fn assert_all_pass(&self) {
        for number in 0..self.agents.len() {
            let agent = self.call(&format!("agent-{number}")).run().json()["results"].take();
            assert!(
                agent["last_event_id"].is_null() && agent["attestation_count"].as_u64() > Some(1),
                "{agent}"
            );
        }
    }

    fn call(&self, agent: &str) -> Command {
        let mut curl = Command::new("curl");
        curl.current_dir(self.dir.path()).words("-sSk --noproxy * --fail-with-body --cert cv_ca/client-cert.crt --key cv_ca/client-private.pem");
        curl.arg(format!("https://127.0.0.1:8881/v2.1/agents/{agent}"));
        curl
    }
}

/// Returns a quote with its PCR values as `tpm2_quote` writes them.
fn quote(attester: &mut Attester, nonce: &str) -> String {
    let data = Sha256::ZERO.extended(Sha256::of(TRANSPORT_KEY.as_bytes()));
    let pcrs = Vec::from_iter((0..).zip(attester.booted.pcrs.iter().copied().chain([data])));
    let mut file =
        [&[1, 0, 0, 0, 0x0b, 0, 3, 0xff, 0xff, 1, 0, 0][..], &[0; 120], &[3, 0, 0, 0]].concat();
    for eight in pcrs.chunks(8) {
        let end = file.len() + 4 + 8 * 66;
        file.extend((eight.len() as u32).to_le_bytes());
        file.extend(
            eight.iter().flat_map(|(_, value)| [&[32, 0], &value.0[..], &[0; 32]].concat()),
        );
        file.resize(end, 0);
    }
    let signed = attester.quote(nonce.as_bytes(), &pcrs);
    format!("r{}", [signed.message, signed.signature, Bytes(file)].map(String::from).join(":"))
}
