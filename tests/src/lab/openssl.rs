//! Makes certificates and signatures with openssl, which shares no code with nodeproof.

use std::process::Command;

use tempfile::TempDir;

use crate::Run;

pub struct Openssl(TempDir);

impl Default for Openssl {
    fn default() -> Self {
        Self(tempfile::tempdir().unwrap())
    }
}

impl Openssl {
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
        self.run(&format!(
            "req -x509 -newkey rsa:2048 -nodes -subj /O=aws -keyout {name}.key -out {name}.crt"
        ));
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
