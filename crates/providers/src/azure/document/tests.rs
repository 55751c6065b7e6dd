use std::time::Duration;

use super::*;
use crate::recorded::Recorded;

const DOCUMENT: &str = "attested-document-2026-07.p7";
const DOMAIN: &str = "metadata.azure.com";
const NONCE: &str = "20260728-192400";
const VM_ID: &str = "b1310a36-d400-46f6-82cb-6217df846586";
const SIGNED_AT: u64 = 1_785_260_000;
/// The signer's certificate expires at 2026-11-11T06:06:23Z.
const SIGNER_ENDS: u64 = 1_794_377_183;
/// The files are in chain order, and have the names by which the certificates refer to them.
const INTERMEDIATES: [&str; 2] = [
    "Microsoft%20TLS%20G2%20RSA%20CA%20OCSP%2002.crt",
    "Microsoft%20TLS%20RSA%20Root%20G2%20-%20xsign.crt",
];

fn intermediate(azure: &Recorded, file: &str) -> Der {
    azure.bytes(&file.replace("%20", " ")).into()
}

/// Builds `Signers` with fixed roots, so that the system's roots are never read, and with a
/// repository that needs no fetch.
fn signers(azure: &Recorded, domain: &str) -> Signers {
    let root = nodeproof_protocol::pem::certificates(&azure.bytes("digicert-global-root-g2.pem"));
    let root = Der::from(root.unwrap().remove(0));
    Signers {
        domain: domain.into(),
        own_roots: Vec::new(),
        roots: vec![webpki::anchor_from_trusted_cert(&root).unwrap().to_owned()].into(),
        intermediates: INTERMEDIATES.map(|file| intermediate(azure, file)).into(),
        repository: Repository::with_cached_files(
            INTERMEDIATES.map(|file| (file, intermediate(azure, file))),
        ),
    }
}

/// Returns the subscription and the VM.
async fn verify(
    signers: &Signers,
    pkcs7: &[u8],
    nonce: &str,
    at: u64,
) -> Result<[String; 2], Refusal> {
    let http = Http::new(&Settings::default()).unwrap();
    let now = UnixTime::since_unix_epoch(Duration::from_secs(at));
    let attested = signers.verify(&http, pkcs7, nonce, [127, 0, 0, 1].into(), now).await?;
    Ok([attested.subscription_id, attested.vm_id])
}

#[tokio::test]
async fn a_real_document_names_its_subscription_and_its_vm() {
    let Some(azure) = Recorded::of("azure") else { return };
    let signers =
        Signers { repository: Repository::with_cached_files([]), ..signers(&azure, DOMAIN) };
    assert_eq!(
        verify(&signers, &azure.bytes(DOCUMENT), NONCE, SIGNED_AT).await.unwrap(),
        ["8a205152-b25a-417f-a676-80465535a6c9", VM_ID]
    );
}

#[tokio::test]
async fn intermediates_that_are_not_configured_come_from_the_repository() {
    let Some(azure) = Recorded::of("azure") else { return };
    let signers = Signers { intermediates: Vec::new(), ..signers(&azure, DOMAIN) };
    assert_eq!(verify(&signers, &azure.bytes(DOCUMENT), NONCE, SIGNED_AT).await.unwrap()[1], VM_ID);
}

#[test]
fn the_real_signer_leads_to_both_intermediates_and_no_further() {
    let Some(azure) = Recorded::of("azure") else { return };
    let (signer, _) = Signed::parse(&azure.bytes(DOCUMENT)).unwrap().certificates().unwrap();
    let mut top = Der::from(signer);
    for file in INTERMEDIATES {
        assert_eq!(issuer_of(&top).unwrap().1.as_deref(), Some(file));
        top = intermediate(&azure, file);
    }
    let root = "C=US, O=DigiCert Inc, OU=www.digicert.com, CN=DigiCert Global Root G2";
    assert_eq!(issuer_of(&top), Some((root.into(), None)));
}

#[tokio::test]
async fn a_real_document_with_another_nonce_is_refused() {
    let Some(azure) = Recorded::of("azure") else { return };
    assert_eq!(
        verify(&signers(&azure, DOMAIN), &azure.bytes(DOCUMENT), "20260728-192401", SIGNED_AT)
            .await,
        Err(bad("is for another session"))
    );
}

#[tokio::test]
async fn a_real_document_is_refused_where_the_signer_has_another_domain() {
    let Some(azure) = Recorded::of("azure") else { return };
    for domain in ["metadata.azure.us", "data.azure.com", "westus.metadata.azure.com"] {
        assert_eq!(
            verify(&signers(&azure, domain), &azure.bytes(DOCUMENT), NONCE, SIGNED_AT).await,
            Err(bad(&format!("is not signed by {domain}")))
        );
    }
}

#[tokio::test]
async fn a_real_document_with_one_byte_of_its_content_changed_is_refused() {
    let Some(azure) = Recorded::of("azure") else { return };
    let mut edited = azure.bytes(DOCUMENT);
    let at = edited.windows(VM_ID.len()).position(|window| window == VM_ID.as_bytes()).unwrap();
    edited[at] = b'c';
    assert_eq!(
        verify(&signers(&azure, DOMAIN), &edited, NONCE, SIGNED_AT).await,
        Err(bad("does not match its signature"))
    );
}

#[tokio::test]
async fn a_real_document_is_refused_from_the_second_after_its_signer_expires() {
    let Some(azure) = Recorded::of("azure") else { return };
    let (signers, document) = (signers(&azure, DOMAIN), azure.bytes(DOCUMENT));
    assert_eq!(verify(&signers, &document, NONCE, SIGNER_ENDS).await.unwrap()[1], VM_ID);
    let refusal = verify(&signers, &document, NONCE, SIGNER_ENDS + 1).await.unwrap_err();
    assert!(refusal.to_string().contains("expired"), "{refusal}");
}

#[tokio::test]
async fn a_real_chain_is_refused_without_its_root() {
    let Some(azure) = Recorded::of("azure") else { return };
    let signers = Signers { roots: Vec::new().into(), ..signers(&azure, DOMAIN) };
    let refusal = verify(&signers, &azure.bytes(DOCUMENT), NONCE, SIGNED_AT).await.unwrap_err();
    let names_it =
        |text: &str| text.contains("the unknown issuer") && text.contains("Global Root G2");
    assert!(matches!(&refusal, Refusal::CloudUnavailable(text) if names_it(text)), "{refusal}");
}
