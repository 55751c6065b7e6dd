//! These tests use CAs as other programs create them, and check the results with OpenSSL.

use nodeproof_tests::lab::Lab;
use nodeproof_tests::{Finished, Machine, Run, Site};

fn openssl(site: &Site, words: &str) -> Finished {
    site.host.command("openssl").current_dir(site.path("")).words(words).run()
}

fn new_ca(site: &Site, name: &str, flags: &str) {
    let usage = "-addext keyUsage=critical,keyCertSign,digitalSignature";
    openssl(
        site,
        &format!("req -x509 -nodes -days 900 -keyout {name}.key -out {name}.crt {usage} {flags}"),
    )
    .assert_success();
}

fn on(curve: &str) -> String {
    format!("-newkey ec -pkeyopt ec_paramgen_curve:{curve}")
}

#[test]
fn a_ca_of_active_directory_or_of_talos_signs_what_openssl_verifies() {
    for (flags, label) in [
        (
            "-newkey rsa:2048 -sigopt rsa_padding_mode:pss -subj /DC=example/DC=corp/CN=corp-CA",
            "PRIVATE KEY",
        ),
        (&format!("{} -multivalue-rdn -subj /OU=a/OU=b/O=c+CN=d", on("P-384")), "PRIVATE KEY"),
        ("-newkey ed25519 -subj /O=talos", "ED25519 PRIVATE KEY"),
    ] {
        let lab = Lab::new();
        let site = Site::init(&lab.host("198.18.0.5"), "");
        new_ca(&site, "cluster-ca", flags);
        site.edit("cluster-ca.key", "PRIVATE KEY", label);
        // PowerShell saves files as UTF-16 with a byte order mark.
        let utf16 = Vec::from_iter(
            format!("\u{feff}{}", site.read("cluster-ca.crt"))
                .encode_utf16()
                .flat_map(u16::to_le_bytes),
        );
        std::fs::write(site.path("cluster-ca.crt"), utf16).unwrap();
        let (worker, _verifier) = (site.list("worker-1", &lab.host("198.18.0.11")), site.serve());

        worker.join().assert_success();

        let [ca, client, serving] =
            ["etc/kubernetes/pki/ca.crt", Machine::CLIENT, Machine::SERVING]
                .map(|file| worker.path(file).display().to_string());
        openssl(&site, &format!("verify -CAfile {ca} {client} {serving}")).assert_success();
    }
}

#[test]
fn a_name_outside_a_ca_s_constraints_is_reported() {
    let lab = Lab::new();
    let site = Site::init(&lab.host("198.18.0.5"), "");
    let constrained = format!(
        "{} -subj /CN=ca -addext nameConstraints=critical,permitted;DNS:corp.example",
        on("P-256")
    );
    new_ca(&site, "cluster-ca", &constrained);
    assert!(site.run("check").assert_success().contains("it has name constraints"));
    let verifier = site.serve();

    site.list("a.corp.example", &lab.host("198.18.0.11")).join().assert_success();
    assert!(!verifier.log().contains("name constraints"));
    site.list("b", &lab.host("198.18.0.12")).join().assert_success();
    assert!(verifier.log().contains("outside the cluster CA's name constraints"));

    new_ca(&site, "join-ca", &constrained);
    site.run("check").fails(2, "the join CA's name constraints forbid");
}

#[test]
fn an_endorsement_certificate_chains_on_every_curve_and_hash_that_makers_use() {
    let site = Site::init(&Lab::new().host("198.18.0.5"), "");
    site.write("ek.ext", "basicConstraints=critical,CA:FALSE\nkeyUsage=critical,keyAgreement\n");
    openssl(
        &site,
        &format!("req -new -nodes {} -keyout ek.key -subj /CN=ek -out ek.csr", on("P-256")),
    )
    .assert_success();
    let judge = |roots| {
        site.offline(&format!(
            "tpm endorsement {} --roots {}",
            site.path("ek.crt").display(),
            site.path(roots).display()
        ))
    };

    for (curve, hash) in [
        ("P-521", "sha512"),
        ("P-521", "sha384"),
        ("P-521", "sha256"),
        ("P-384", "sha512"),
        ("P-256", "sha512"),
    ] {
        for name in ["maker", "impostor"] {
            new_ca(&site, name, &format!("{} -{hash} -subj /CN=Maker", on(curve)));
        }
        openssl(&site, &format!("x509 -req -in ek.csr -days 900 -{hash} -CA maker.crt -CAkey maker.key -extfile ek.ext -out ek.crt")).assert_success();
        site.write(
            "glued.pem",
            &(site.read("impostor.crt").trim_end().to_owned() + &site.read("maker.crt")),
        );
        openssl(&site, "x509 -in maker.crt -outform der -out maker.der").assert_success();

        ["glued.pem", "maker.der"]
            .into_iter()
            .for_each(|roots| drop(judge(roots).assert_success()));
        judge("impostor.crt").fails(1, "is wrong");
    }
}
