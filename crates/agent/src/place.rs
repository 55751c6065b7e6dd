//! Detects, without using the network, that the disk was copied to another machine or that the
//! machine's address has changed.

use std::net::{IpAddr, UdpSocket};
use std::path::Path;

use nodeproof_protocol::message::Node;
use serde::{Deserialize, Serialize};

const FIRMWARE_ID: &str = "sys/class/dmi/id/product_uuid";

/// Records the machine's firmware UUID and address at the time of the join. A field is `None` if
/// the machine did not have that value.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct HostIdentity {
    firmware_id: Option<String>,
    address: Option<IpAddr>,
}

impl HostIdentity {
    pub fn of(root: &Path, node: &Node) -> Self {
        Self {
            firmware_id: firmware_id(root),
            address: node.node_ips.first().copied().filter(|address| is_local(*address)),
        }
    }

    /// Returns whether this is certainly the machine that joined. Some boards share one firmware UUID,
    /// so the address must agree too.
    pub fn is_this_machine(&self, root: &Path) -> bool {
        self.firmware_id.is_some()
            && self.firmware_id == firmware_id(root)
            && self.address.is_some_and(is_local)
    }

    /// Describes how this machine differs from the machine that joined, if it does.
    pub fn change(&self, root: &Path) -> Option<String> {
        if self.firmware_id.clone().zip(firmware_id(root)).is_some_and(|(then, now)| then != now) {
            return Some("this disk joined in another machine".into());
        }
        let lost = self.address.filter(|address| !is_local(*address));
        lost.map(|address| format!("this machine no longer has {address}, at which it joined"))
    }
}

fn firmware_id(root: &Path) -> Option<String> {
    std::fs::read_to_string(root.join(FIRMWARE_ID)).ok().map(|id| id.trim().to_lowercase())
}

fn is_local(address: IpAddr) -> bool {
    UdpSocket::bind((address, 0)).is_ok()
}
