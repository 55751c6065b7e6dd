//! Reads a PKCS#10 request. Kubernetes' signer copies the subject and names from it, so anything
//! that a kubelet would not send is refused instead of skipped.

use std::net::IpAddr;

use nodeproof_protocol::message::Node;
use nodeproof_protocol::{NodeName, PublicKey};
use x509_parser::certification_request::X509CertificationRequest;
use x509_parser::cri_attributes::ParsedCriAttribute;
use x509_parser::extensions::{GeneralName, ParsedExtension};
use x509_parser::prelude::FromDer;
use x509_parser::x509::X509Name;

use crate::{Denial, Refusal, Usage};

pub(crate) struct Csr<'a>(X509CertificationRequest<'a>);

/// Holds the node name, DNS names and addresses that a kubelet's request asks for.
pub(crate) struct Asked {
    pub name: NodeName,
    dns_names: Vec<String>,
    addresses: Vec<IpAddr>,
}

impl<'a> Csr<'a> {
    pub fn parse(der: &'a [u8]) -> Result<Self, String> {
        match X509CertificationRequest::from_der(der) {
            Ok(([], request)) => Ok(Self(request)),
            _ => Err("is not PKCS#10 in DER".into()),
        }
    }

    /// Checks only that the caller holds the private key of `bound`.
    pub fn check_for_key(
        which: &'static str,
        der: &[u8],
        bound: &PublicKey,
    ) -> Result<(), Refusal> {
        let check = || {
            let request = Csr::parse(der)?;
            // The key is compared before the signature is checked, so that only a key of a known
            // size is ever used.
            if request.0.certification_request_info.subject_pki.raw != bound.spki() {
                return Err("is for another key than the one in the claim".into());
            }
            request.check_signature()
        };
        check().map_err(|problem| Refusal::BadCsr { which, problem })
    }

    pub fn check_signature(&self) -> Result<(), String> {
        self.0.verify_signature().map_err(|_| "is not signed by its key".into())
    }

    pub fn asked(&self, usage: Usage) -> Result<Asked, String> {
        let name = node_named_by(&self.0.certification_request_info.subject)
            .ok_or("has a subject other than O=system:nodes, CN=system:node:NAME")?;
        let mut asked = Asked { name, dns_names: Vec::new(), addresses: Vec::new() };
        let names =
            self.alternative_names().ok_or("has an extension other than one list of names")?;
        for name in names {
            match name {
                GeneralName::DNSName(name) => asked.dns_names.push((*name).to_owned()),
                GeneralName::IPAddress(bytes) => {
                    asked.addresses.push(ip(bytes).ok_or("has a damaged address")?)
                }
                _ => return Err("has a name that is neither a host name nor an address".into()),
            }
        }
        match (usage, names.is_empty()) {
            (Usage::Client, false) => Err("has names, which a client certificate must not".into()),
            (Usage::Serving, true) => Err("has no name and no address".into()),
            _ => Ok(asked),
        }
    }

    fn alternative_names(&self) -> Option<&[GeneralName<'_>]> {
        let extensions = match self.0.certification_request_info.attributes() {
            [] => return Some(&[]),
            [only] => match only.parsed_attribute() {
                ParsedCriAttribute::ExtensionRequest(request) => &request.extensions[..],
                _ => return None,
            },
            _ => return None,
        };
        match extensions {
            [] => Some(&[]),
            [only] => match only.parsed_extension() {
                ParsedExtension::SubjectAlternativeName(names) => Some(&names.general_names),
                _ => None,
            },
            _ => None,
        }
    }
}

impl Asked {
    /// Accepts any subset of the names and addresses that the provider reports.
    pub fn check_within(&self, node: &Node) -> Result<(), Denial> {
        if self.name != node.name {
            return Err(Denial::OtherName { asked: self.name.clone() });
        }
        self.check_each(
            |name| has_name(node, name),
            |address| node.addresses.contains(&address.to_canonical()),
        )
    }

    /// Removes the names and addresses that are among `entries`, because those need no further
    /// check.
    #[must_use]
    pub fn without(mut self, entries: &[&String]) -> Self {
        self.dns_names.retain(|name| !entries.iter().any(|own| own.eq_ignore_ascii_case(name)));
        self.addresses.retain(|at| !entries.iter().any(|own| own.parse() == Ok(*at)));
        self
    }

    pub fn check_each(
        &self,
        has_name: impl Fn(&str) -> bool,
        has_address: impl Fn(IpAddr) -> bool,
    ) -> Result<(), Denial> {
        let names = self.dns_names.iter().filter(|name| !has_name(name)).cloned();
        let addresses = self.addresses.iter().filter(|address| !has_address(**address));
        let unverified = names.chain(addresses.map(IpAddr::to_string)).next();
        unverified.map_or(Ok(()), |address| Err(Denial::UnverifiedAddress { address }))
    }
}

pub(crate) fn has_name(node: &Node, name: &str) -> bool {
    let reported = node.dns_names.iter().map(|name| name.as_str());
    reported.chain([node.name.as_str()]).any(|own| own.eq_ignore_ascii_case(name))
}

pub(crate) fn has_address(node: &Node, address: IpAddr) -> bool {
    node.addresses.iter().chain(&node.node_ips).any(|own| *own == address.to_canonical())
}

/// Returns the node that the API server would authenticate this subject as. A second `O` is
/// refused, because it would add a second group.
pub(crate) fn node_named_by(subject: &X509Name) -> Option<NodeName> {
    let group = subject.iter_organization().next()?.as_str().ok()?;
    let name = subject.iter_common_name().next()?.as_str().ok()?.strip_prefix(Node::USER_PREFIX)?;
    let is_plain = subject.iter_attributes().count() == 2 && group == Node::KUBERNETES_GROUP;
    name.parse().ok().filter(|parsed: &NodeName| is_plain && parsed.as_str() == name)
}

fn ip(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    v4.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}
