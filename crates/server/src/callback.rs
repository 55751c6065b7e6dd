//! Makes the callback to a machine's primary address: it sends one frame and reads one frame back,
//! under a single deadline.

use std::io::ErrorKind;
use std::net::UdpSocket;
use std::time::Duration;

use nodeproof_decision::{CallbackTarget, PortConflict, Refusal};
use nodeproof_protocol::callback::{ANSWER_LEN, AnswerFrame, ChallengeFrame};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

pub async fn dial(
    target: CallbackTarget,
    challenge: ChallengeFrame,
    time_limit: Duration,
) -> Result<AnswerFrame, Refusal> {
    let dialed = target.address();
    let exchange = async {
        let mut stream = TcpStream::connect(dialed).await?;
        stream.write_all(&challenge).await?;
        let mut answer = [0; ANSWER_LEN];
        stream.read_exact(&mut answer).await.map(|_| answer)
    };
    let result = tokio::time::timeout(time_limit, exchange).await;
    let result = result.map_err(|_| Refusal::CallbackTimedOut { dialed, waited: time_limit })?;
    result.map_err(|cause| match cause.kind() {
        // Something accepted the connection, so a firewall is not the cause.
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
            Refusal::CallbackMismatch { dialed }
        }
        _ => Refusal::CallbackFailed { dialed, cause: cause.to_string() },
    })
}

/// Detects a Service port conflict in kube-proxy's IPVS mode. In that mode every Service address is
/// assigned to this host, for all ports, so a pod on the host network would receive the callback
/// whichever port its Service names.
pub fn ipvs_port_conflict(target: CallbackTarget) -> Result<Option<PortConflict>, Refusal> {
    const INTERFACE: &str = "kube-ipvs0";
    let (address, port) = (target.address().ip(), target.address().port());
    // A bind is a cheap test for a local address, whereas the list below can have thousands of
    // entries.
    if UdpSocket::bind((address, 0)).is_err_and(|e| e.kind() == ErrorKind::AddrNotAvailable) {
        return Ok(None);
    }
    let own = if_addrs::get_if_addrs()
        .map_err(|cause| Refusal::Unavailable(format!("cannot list the interfaces: {cause}")))?;
    let is_taken = own.iter().any(|own| own.name == INTERFACE && own.ip() == address);
    let service = format!("whose address is on {INTERFACE}");
    Ok(is_taken.then_some(PortConflict { service, address: Some(address), port }))
}
