//! Parses addresses as people type them. Nothing here resolves a host name.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::num::NonZeroU16;

use crate::text::checked_string;
use crate::{DnsName, Invalid};

checked_string!(
    /// `HOST:PORT`, where the host is an IP address or a name that nodes can resolve.
    ApiEndpoint,
    "API endpoint",
    "write HOST:PORT, like api.example.com:6443, 198.18.0.1:6443 or [fd00::1]:6443",
    |text| match text.parse::<SocketAddr>() {
        Ok(address) => (address.port() != 0).then(|| address.to_string()),
        Err(_) => {
            let (host, port) = text.rsplit_once(':')?;
            Some(format!("{}:{}", host.parse::<DnsName>().ok()?, port.parse::<NonZeroU16>().ok()?))
        }
    }
);

impl ApiEndpoint {
    /// Returns the host's name, or `None` if the host is an IP address.
    pub fn name(&self) -> Option<DnsName> {
        let (host, _) = self.0.rsplit_once(':')?;
        host.parse().ok().filter(|_| parse_ip(host).is_err())
    }
}

/// Parses `198.18.0.1`, `::1` or `[::1]`. An IPv4-mapped address becomes IPv4, so that one
/// address has one spelling.
pub fn parse_ip(text: &str) -> Result<IpAddr, Invalid> {
    let parsed = match text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(inner) => inner.parse::<Ipv6Addr>().map(IpAddr::V6),
        None => text.parse(),
    };
    parsed.map(|ip| ip.to_canonical()).map_err(|_| {
        let rule = "write it like 198.18.0.1 or fd00::1, with no port, prefix length or host name";
        Invalid::new("IP address", text, rule)
    })
}

/// Parses an address with an optional port. An IPv6 address without brackets never has a port.
pub fn parse_endpoint(text: &str, default_port: u16) -> Result<SocketAddr, Invalid> {
    let (ip, port) = match (parse_ip(text), text.parse::<SocketAddr>()) {
        (Ok(ip), _) => (ip, default_port),
        (_, Ok(endpoint)) => (endpoint.ip().to_canonical(), endpoint.port()),
        _ => {
            let rule = "write an IP address with an optional port, like 198.18.0.1 or \
                        [fd00::1]:PORT; host names are not resolved";
            return Err(Invalid::new("address", text, rule));
        }
    };
    Ok(SocketAddr::new(ip, port))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ipv6_literals_are_taken_as_meant() {
        for (typed, meant) in [
            ("::1", "[::1]:3988"),
            ("[::1]", "[::1]:3988"),
            ("[::1]:4000", "[::1]:4000"),
            ("fd00::1:4000", "[fd00::1:4000]:3988"),
            ("::ffff:198.18.0.1", "198.18.0.1:3988"),
            ("198.18.0.1:4000", "198.18.0.1:4000"),
        ] {
            assert_eq!(parse_endpoint(typed, 3988).unwrap().to_string(), meant);
        }
    }

    #[test]
    fn an_api_endpoint_is_a_host_and_a_port_and_nothing_else() {
        let name = |text: &str| text.parse::<ApiEndpoint>().map(|endpoint| endpoint.name());
        assert_eq!(name("API.example:443"), Ok("api.example".parse().ok()));
        assert_eq!((name("198.18.0.1:6443"), name("[fd00::1]:6443")), (Ok(None), Ok(None)));
        for bad in ["api.example", "api.example:0", "https://a:1", "a:1/path", "a b:1", ":1"] {
            assert!(name(bad).is_err(), "{bad:?}");
        }
    }

    #[test]
    fn names_and_ambiguous_numbers_are_refused() {
        for bad in ["localhost", "a.example:1", "198.018.0.1", "[198.18.0.1]", "::1/64", ""] {
            assert!(parse_endpoint(bad, 1).is_err(), "{bad:?}");
        }
    }
}
