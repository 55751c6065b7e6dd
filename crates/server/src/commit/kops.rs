//! Commits the two requests of a kOps node: for its config, and for its certificates.

use jiff::Timestamp;
use nodeproof_audit::{Attempt, Audited, Event, IssuedCertificate, Receipt};
use nodeproof_config::Validity;
use nodeproof_decision::kops::Bootstrap;
use nodeproof_decision::{Certificate, Refusal, Usage};
use nodeproof_kops::{BACKDATE, Kind, NodeConfig, Reply, Request, certified_names, lifetime};
use nodeproof_ledger::Swap;
use nodeproof_pki::Authority;
use nodeproof_pki::kops::Pki;
use nodeproof_protocol::Fingerprint;
use rcgen::{
    CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, KeyUsagePurpose,
    SanType, SubjectPublicKeyInfo,
};

use super::{Basis, Committer, Decision};

impl Committer {
    /// The config can contain the secrets for pulling images, so it needs a record too.
    pub async fn kops_config(
        &self,
        attempt: &Attempt,
        bootstrap: &Bootstrap<'_>,
        config: NodeConfig,
    ) -> Result<Reply, Refusal> {
        let config = if bootstrap.is_reboot() { config.without_secrets() } else { config };
        self.commit(Configure { attempt, config }).await
    }

    pub async fn kops_certificates(
        &self,
        attempt: &Attempt,
        bootstrap: &Bootstrap<'_>,
        basis: Basis,
        (pki, request): (&Pki, &Request),
        now: Timestamp,
    ) -> Result<Reply, Refusal> {
        let issued =
            request.keys().map(|(kind, key)| sign(pki.authority(kind), bootstrap, kind, key));
        let issued = issued.collect::<Result<Vec<_>, _>>()?;
        let join = Joined { attempt, bootstrap, issued: &issued };
        self.commit(Certify { join, basis: Some(basis), now }).await
    }
}

struct Configure<'a> {
    attempt: &'a Attempt,
    config: NodeConfig,
}

struct Configured<'a>(&'a Attempt);

impl<'a> Decision for Configure<'a> {
    type Intent = Configured<'a>;
    type Record = Configured<'a>;
    type Released = Reply;

    async fn swaps(&mut self, _: &Committer) -> Result<Vec<Swap>, Refusal> {
        Ok(Vec::new())
    }

    async fn record(
        &mut self,
        committer: &Committer,
        _: Option<Receipt<Configured<'a>>>,
    ) -> Result<Receipt<Configured<'a>>, Refusal> {
        committer.audit_writer.record_decision(Configured(self.attempt)).await
    }

    async fn release(self, _: &Committer, _: Receipt<Configured<'a>>) -> Result<Reply, Refusal> {
        Ok(Reply { config: Some(self.config), ..Reply::default() })
    }
}

impl Audited for Configured<'_> {
    fn event(&self) -> Event {
        Event::Configured { attempt: self.0.clone() }
    }
}

struct Certify<'a> {
    join: Joined<'a>,
    basis: Option<Basis>,
    now: Timestamp,
}

struct Intent<'a>(Joined<'a>);

#[derive(Clone, Copy)]
struct Joined<'a> {
    attempt: &'a Attempt,
    bootstrap: &'a Bootstrap<'a>,
    issued: &'a [Issued],
}

struct Issued {
    kind: Kind,
    pem: String,
    certificate: Certificate,
}

impl<'a> Decision for Certify<'a> {
    type Intent = Intent<'a>;
    type Record = Joined<'a>;
    type Released = Reply;

    fn intent(&self) -> Option<Intent<'a>> {
        let bootstrap = self.join.bootstrap;
        (bootstrap.is_first_join() || bootstrap.has_new_keys()).then_some(Intent(self.join))
    }

    async fn swaps(&mut self, committer: &Committer) -> Result<Vec<Swap>, Refusal> {
        let Joined { bootstrap, issued, .. } = self.join;
        let own = issued
            .iter()
            .filter(|one| one.kind.is_node_specific())
            .map(|one| one.certificate.clone());
        let record = bootstrap.next_record(&Vec::from_iter(own), self.now);
        let (name, basis) =
            (&bootstrap.proven().node().name, self.basis.take().ok_or(Refusal::LostRace)?);
        committer.register(bootstrap.claim(), name, record, bootstrap.replaces(), basis).await
    }

    async fn record(
        &mut self,
        committer: &Committer,
        _: Option<Receipt<Intent<'a>>>,
    ) -> Result<Receipt<Joined<'a>>, Refusal> {
        committer.audit_writer.record_decision(self.join).await
    }

    async fn release(
        self,
        committer: &Committer,
        receipt: Receipt<Joined<'a>>,
    ) -> Result<Reply, Refusal> {
        let Joined { bootstrap, issued, .. } = *receipt.decision();
        let (node, instance) = (&bootstrap.proven().node().name, bootstrap.claim());
        let (first_join, audit_id) = (bootstrap.is_first_join(), receipt.id());
        tracing::info!(%node, %instance, first_join, %audit_id, "joined through kOps's protocol");
        committer.deny_lists.lift(node, &*committer.ledger).await;
        let certificates = issued.iter().map(|one| (one.kind, one.pem.clone())).collect();
        Ok(Reply { certificates, config: None })
    }
}

impl Audited for Intent<'_> {
    fn event(&self) -> Event {
        let Joined { attempt, bootstrap, .. } = self.0;
        Event::Admitted {
            attempt: attempt.clone(),
            first_join: bootstrap.is_first_join(),
            new_identity_key: false,
            replaces: bootstrap.replaces().map(ToString::to_string),
            adopts: None,
        }
    }
}

impl Audited for Joined<'_> {
    fn event(&self) -> Event {
        let certificate = |one: &Issued| IssuedCertificate {
            usage: one.kind.name().into(),
            ..(&one.certificate).into()
        };
        Event::Joined {
            attempt: self.attempt.clone(),
            first_join: self.bootstrap.is_first_join(),
            certificates: self.issued.iter().map(certificate).collect(),
            token_id: None,
            findings: self.bootstrap.findings(),
            pinned: None,
        }
    }
}

/// With an RSA CA, which kOps uses, the same keys and seed produce an identical certificate.
fn sign(ca: &Authority, bootstrap: &Bootstrap, kind: Kind, key: &[u8]) -> Result<Issued, Refusal> {
    let failed = |cause: &dyn ToString| {
        Refusal::Unavailable(format!("cannot sign {}: {}", kind.name(), cause.to_string()))
    };
    let (at, seed) = bootstrap.issue().ok_or_else(|| failed(&"no keys were judged"))?;
    let proven = bootstrap.proven();
    let (organization, common_name) = kind.subject(proven.node());
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name = DistinguishedName::new();
    if let Some(name) = organization {
        parameters.distinguished_name.push(DnType::OrganizationName, name);
    }
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    let hash = Fingerprint::of(format!("{seed} {}", kind.name()).as_bytes());
    parameters.serial_number =
        Some(nodeproof_pki::serial(std::array::from_fn(|at| hash.as_bytes()[at])));
    if kind.usage() == Usage::Serving {
        let names = certified_names(proven.instance(), proven.node());
        let names =
            names.iter().filter_map(|name| name.as_str().try_into().ok()).map(SanType::DnsName);
        parameters.subject_alt_names =
            names.chain(proven.node().addresses.iter().copied().map(SanType::IpAddress)).collect();
        parameters.key_usages = vec![KeyUsagePurpose::KeyEncipherment];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    } else {
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
    }
    let key = SubjectPublicKeyInfo::from_der(key).map_err(|_| {
        Refusal::BadRequest(format!("failed to issue {:?}: the key's kind is unknown", kind.name()))
    })?;
    let validity = Validity { lifetime: lifetime(&proven.node().name), backdate: BACKDATE };
    let der = ca.sign(parameters, &key, validity, at).map_err(|cause| failed(&cause))?;
    let certificate =
        Certificate::from_der(kind.usage(), &der).ok_or_else(|| failed(&"it cannot be read"))?;
    Ok(Issued { kind, pem: nodeproof_pki::to_pem([&der]), certificate })
}
