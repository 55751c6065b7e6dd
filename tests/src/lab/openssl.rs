//! Makes certificates and signatures with openssl, which shares no code with nodeproof.

use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use tempfile::TempDir;

use crate::{Run, once_per_run};

pub struct Openssl(TempDir);

impl Default for Openssl {
    fn default() -> Self {
        Self(tempfile::tempdir().unwrap())
    }
}

impl Openssl {
    /// Writes an RSA key that no other caller in this process gets. Such a key takes seconds to make,
    /// so the processes of one run draw on the same keys.
    pub fn rsa_key(&self, file: &str) {
        static TAKEN: AtomicUsize = AtomicUsize::new(0);
        let name = format!("rsa-{}", TAKEN.fetch_add(1, Ordering::Relaxed));
        let shared = once_per_run(&name, |shared| {
            self.run(&format!("genrsa -out {} 2048", shared.join("key").display()));
        });
        std::fs::copy(shared.join("key"), self.path(file)).unwrap();
    }

    /// Runs openssl. File names are relative to this value's temporary directory.
    #[track_caller]
    pub fn run(&self, words: &str) -> String {
        Command::new("openssl").current_dir(self.0.path()).words(words).run().assert_success()
    }

    pub fn path(&self, file: &str) -> String {
        self.0.path().join(file).display().to_string()
    }

    pub fn read(&self, file: &str) -> String {
        std::fs::read_to_string(self.path(file)).unwrap()
    }

    pub fn write(&self, file: &str, text: &str) {
        std::fs::write(self.path(file), text).unwrap();
    }

    /// Creates `NAME.key` and `NAME.crt`, which stand in for an AWS region's key and certificate.
    pub fn region(&self, name: &str) {
        self.rsa_key(&format!("{name}.key"));
        self.run(&format!("req -x509 -subj /O=aws -key {name}.key -out {name}.crt"));
    }

    /// Signs as the metadata service does: the result is BER with indefinite lengths, in bare
    /// base64.
    pub fn sign_document(&self, region: &str, document: &str) -> String {
        self.write("document", document);
        self.run(&format!(
            "cms -sign -binary -nodetach -nocerts -stream -md sha256 -outform DER -in document \
             -signer {region}.crt -inkey {region}.key -out document.p7"
        ));
        self.run("base64 -in document.p7")
    }
}
