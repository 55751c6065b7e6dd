//! The key under which a caller is rate limited.

use std::hash::Hash;
use std::net::{IpAddr, Ipv6Addr};

/// The source that a limit applies to: an IPv4 address, or the IPv6 /80 that a cloud gives to one
/// machine's pods.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Source(IpAddr);

impl From<IpAddr> for Source {
    fn from(address: IpAddr) -> Self {
        Self(match address.to_canonical() {
            IpAddr::V6(v6) => Ipv6Addr::from_bits(v6.to_bits() >> 48 << 48).into(),
            v4 => v4,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_s_prefix_is_one_source() {
        let source = |text: &str| Source::from(text.parse::<IpAddr>().unwrap());
        assert_eq!(source("fd00::7:0:0:1"), source("fd00::7:ffff:0:2"));
        assert_ne!(source("fd00::7:0:0:1"), source("fd00::8:0:0:1"));
        assert_ne!(source("::ffff:198.18.0.1"), source("::ffff:198.18.0.2"));
    }
}
