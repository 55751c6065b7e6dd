//! Makes one join attempt against one verifier, without reading or writing any file.

use std::net::SocketAddr;

use nodeproof_protocol::message::{Finish, Node, Proof, Recognised, Welcome};
use nodeproof_protocol::tpm::TpmProof;
use nodeproof_protocol::{Binding, Claim, Keys, Session};

use crate::connection::Connection;
use crate::keys::PrivateKey;
use crate::responder::Responder;
use crate::state::Joined;
use crate::tpm::Tpm;
use crate::{Error, KubeletKey, Settings};

/// Holds the keys that a machine proves its identity with, and the options of one attempt.
#[derive(Clone, Copy)]
pub struct AttemptInputs<'a> {
    /// This key is the identity key, unless the TPM holds an identity key.
    pub identity: &'a PrivateKey,
    pub kubelet_key: Option<&'a KubeletKey>,
    pub tpm: Option<&'a dyn Tpm>,
    /// This field and the next are sent as the [`Finish`] fields of the same names.
    pub rejoins: bool,
    pub has_kubelet: bool,
    /// This callback is called as each step begins, with a description of what the join is waiting
    /// for.
    pub on_step: &'a (dyn Fn(&'static str) + Sync),
}

impl<'a> AttemptInputs<'a> {
    pub fn only(identity: &'a PrivateKey) -> Self {
        Self {
            identity,
            kubelet_key: None,
            tpm: None,
            rejoins: false,
            has_kubelet: false,
            on_step: &|_| {},
        }
    }
}

/// Describes a join that has passed the callback but has not changed anything yet.
pub(crate) struct Proven {
    pub node: Node,
    /// The TPM's proof is present only if the verifier challenged the TPM.
    pub tpm: Option<TpmProof>,
    binding: Binding,
    client_key: PrivateKey,
    serving_key: PrivateKey,
}

pub async fn attempt(
    server: SocketAddr,
    settings: &Settings,
    claim: &Claim,
    held: AttemptInputs<'_>,
) -> Result<Joined, Error> {
    let mut connection = Connection::open(server, settings).await?;
    (held.on_step)("waiting for the reply to hello");
    let welcome = connection.hello(settings, Some(claim.clone())).await?;
    let Proven { node, tpm, binding, client_key, serving_key } =
        prove(&mut connection, &welcome, settings, claim, held).await?;

    let finish = Finish {
        client_csr: client_key.request(&node),
        serving_csr: serving_key.serving_request(&node),
        labels: settings.kubelet.labels.clone(),
        adoption: held.kubelet_key.and_then(|key| key.prove(binding)),
        tpm,
        rejoins: held.rejoins,
        has_kubelet: held.has_kubelet,
    };
    (held.on_step)("waiting for the credentials");
    let grant = connection.ask(&finish).await?;
    let is_known = match (&grant.client_certificate, &grant.bootstrap_token) {
        (None, None) => held.has_kubelet && grant.adopted,
        (certificate, token) => certificate.is_none() || token.is_none(),
    };
    if !is_known {
        return Err(connection.failed("it gave a kind of credential that this agent does not know"));
    }
    let Welcome { control_plane, callback_port, .. } = welcome;
    let shown_key =
        held.tpm.and_then(Tpm::identity).unwrap_or_else(|| held.identity.public()).fingerprint();
    Ok(Joined { shown_key, node, control_plane, callback_port, grant, client_key, serving_key })
}

pub(crate) async fn prove(
    connection: &mut Connection,
    welcome: &Welcome,
    settings: &Settings,
    claim: &Claim,
    AttemptInputs { identity, tpm, on_step, .. }: AttemptInputs<'_>,
) -> Result<Proven, Error> {
    let (client_key, serving_key) = (PrivateKey::generate(), PrivateKey::generate());
    let (signer, in_tpm) = tpm.and_then(|tpm| Some((tpm, tpm.identity()?))).unzip();
    let keys = Keys {
        identity: in_tpm.unwrap_or_else(|| identity.public()),
        client: client_key.public(),
        serving: serving_key.public(),
    };
    let exporter = connection.exporter().clone();
    let session = Session { cluster: settings.cluster.clone(), claim: claim.clone(), exporter };
    let binding = session.bind(&keys);
    on_step("asking the metadata service for evidence");
    let evidence = settings.machine.evidence(welcome, binding).await?;
    let signature = signer.map_or_else(|| Ok(identity.sign(binding)), |tpm| tpm.sign(binding))?;

    let responder = Responder::start(&settings.listen, welcome.callback_port, &session.exporter)?;
    on_step("waiting for the verifier to look this machine up and call it back");
    let reply =
        connection.ask(&Proof { keys, evidence, signature, tpm: tpm.map(Tpm::offer) }).await;
    responder.stop().await;
    let Recognised { node, tpm: challenge } = reply?;

    let tpm = tpm.zip(challenge).map(|(tpm, challenge)| tpm.prove(&challenge, binding));
    Ok(Proven { node, tpm: tpm.transpose()?, binding, client_key, serving_key })
}
