//! The one address that a callback may dial.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::Refusal;

/// Holds an address that the provider reported as a machine's primary one, and that is safe to
/// dial. Only [`Located`](crate::Located) hands one out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CallbackTarget(SocketAddr);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Loopback {
    Allowed,
    Refused,
}

/// Describes a port whose traffic goes to a Service on every host that runs kube-proxy. It may
/// conflict with the callback port.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PortConflict {
    /// The Service is written as `NAMESPACE/NAME`.
    pub service: String,
    /// This is `None` for a nodePort, which applies to every node's address.
    pub address: Option<IpAddr>,
    pub port: u16,
}

/// These metadata services are not link-local: Alibaba's, and the IPv6 ones of AWS, Scaleway and
/// Linode.
const METADATA: [IpAddr; 4] = [
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0x42, 0, 0, 0, 0, 0, 0x42)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xa9fe, 0xa9fe, 0, 0, 0, 0, 1)),
];

impl CallbackTarget {
    pub(crate) fn new(address: IpAddr, port: u16, loopback: Loopback) -> Result<Self, Refusal> {
        check_dialable(address, loopback)
            .map_err(|kind| Refusal::ForbiddenAddress { address, kind })?;
        Ok(Self(SocketAddr::new(address, port)))
    }

    pub fn address(self) -> SocketAddr {
        self.0
    }

    /// Refuses a target whose traffic would go to a Service.
    pub fn check_no_port_conflict(self, port_conflicts: &[PortConflict]) -> Result<(), Refusal> {
        let takes = |port_conflict: &&PortConflict| {
            port_conflict.port == self.0.port()
                && port_conflict
                    .address
                    .is_none_or(|at| at.to_canonical() == self.0.ip().to_canonical())
        };
        port_conflicts.iter().find(takes).map_or(Ok(()), |PortConflict { service, .. }| {
            Err(Refusal::CallbackIntercepted { dialed: self.0, service: service.clone() })
        })
    }
}

/// Checks that `address` can belong to a single machine. The error says what kind of address it is
/// instead.
pub fn check_dialable(address: IpAddr, loopback: Loopback) -> Result<(), &'static str> {
    // The kernel dials ::ffff:127.0.0.1 as 127.0.0.1, so the IPv4 form is checked.
    let address = address.to_canonical();
    let (unspecified, link_local, broadcast) = match address {
        IpAddr::V4(v4) => (v4.octets()[0] == 0, v4.is_link_local(), v4.is_broadcast()),
        IpAddr::V6(v6) => (v6.is_unspecified(), v6.is_unicast_link_local(), false),
    };
    if unspecified {
        Err("an unspecified address")
    } else if link_local {
        Err("a link-local address")
    } else if broadcast || address.is_multicast() {
        Err("a multicast or broadcast address")
    } else if METADATA.contains(&address) {
        Err("a cloud's metadata address")
    } else if address.is_loopback() && loopback == Loopback::Refused {
        Err("a loopback address, which needs `callback.allow_loopback: true`")
    } else {
        Ok(())
    }
}
