//! One try at a join, against one verifier. It touches no file.

use std::net::SocketAddr;

use nodeproof_protocol::message::{ControlPlane, Finish, Grant, Node, Proof, Welcome};
use nodeproof_protocol::{Claim, Keys, Session};

use crate::connection::Connection;
use crate::keys::PrivateKey;
use crate::responder::Responder;
use crate::{Error, KubeletKey, Settings};

pub struct Joined {
    pub node: Node,
    pub control_plane: ControlPlane,
    pub callback_port: u16,
    pub grant: Grant,
    pub client_key: PrivateKey,
    pub serving_key: PrivateKey,
}

pub async fn attempt(
    server: SocketAddr,
    settings: &Settings,
    claim: &Claim,
    identity: &PrivateKey,
    kubelet_key: Option<&KubeletKey>,
) -> Result<Joined, Error> {
    let mut connection = Connection::open(server, settings).await?;
    let welcome = connection.hello(settings, Some(claim.clone())).await?;

    let (client_key, serving_key) = (PrivateKey::generate(), PrivateKey::generate());
    let keys = Keys {
        identity: identity.public(),
        client: client_key.public(),
        serving: serving_key.public(),
    };
    let exporter = connection.exporter().clone();
    let session = Session { cluster: settings.cluster.clone(), claim: claim.clone(), exporter };
    let binding = session.bind(&keys);
    let evidence = settings.machine.evidence(&welcome, binding).await?;

    let responder = Responder::start(&settings.listen, welcome.callback_port, &session.exporter)?;
    let node = connection.ask(&Proof { keys, evidence, signature: identity.sign(binding) }).await;
    responder.stop().await;
    let node = node?;

    let finish = Finish {
        client_csr: client_key.request(&node),
        serving_csr: serving_key.serving_request(&node),
        labels: settings.kubelet.labels.clone(),
        adoption: kubelet_key.and_then(|key| key.prove(binding)),
    };
    let grant = connection.ask(&finish).await?;
    if grant.client_certificate.is_some() == grant.bootstrap_token.is_some() {
        return Err(connection.failed("it gave a kind of credential that this agent does not know"));
    }
    let Welcome { control_plane, callback_port, .. } = welcome;
    Ok(Joined { node, control_plane, callback_port, grant, client_key, serving_key })
}
