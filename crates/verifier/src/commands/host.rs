//! Facts about this host that the commands need.

use std::net::IpAddr;

use nodeproof_decision::{Loopback, check_dialable};

/// Returns the address at which nodes most likely reach this host. It works without a default
/// route.
pub fn address() -> Option<IpAddr> {
    let routes = std::fs::read_to_string("/proc/net/route").unwrap_or_default();
    let interfaces = if_addrs::get_if_addrs().ok()?;
    best(interfaces.iter().map(|interface| (interface.name.as_str(), interface.ip())), &routes)
}

fn best<'a>(addresses: impl Iterator<Item = (&'a str, IpAddr)>, routes: &str) -> Option<IpAddr> {
    let has_default_route =
        |name| routes.lines().any(|line| line.split_whitespace().take(2).eq([name, "00000000"]));
    let usable = addresses.filter(|(_, ip)| check_dialable(*ip, Loopback::Refused).is_ok());
    usable.min_by_key(|(name, ip)| (!has_default_route(*name), ip.is_ipv6())).map(|(_, ip)| ip)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pick(addresses: &[(&str, &str)], routes: &str) -> Option<String> {
        let parsed = addresses.iter().map(|(name, ip)| (*name, ip.parse().unwrap()));
        best(parsed, routes).map(|ip| ip.to_string())
    }

    #[test]
    fn the_default_route_s_interface_wins_and_then_ipv4() {
        let addresses = [("docker0", "198.19.0.1"), ("eth0", "fd00::1"), ("eth0", "198.18.0.1")];
        let routes = "Iface\tDestination\ndocker0\t000013C6\neth0\t00000000\t010012C6\n";
        assert_eq!(pick(&addresses, routes).unwrap(), "198.18.0.1");
    }

    #[test]
    fn loopback_is_judged_by_address_and_not_by_interface() {
        let addresses = [("lo", "127.0.0.1"), ("eth0", "fe80::1"), ("lo", "198.18.0.21")];
        assert_eq!(pick(&addresses, "").unwrap(), "198.18.0.21");
        assert_eq!(pick(&addresses[..2], ""), None);
    }
}
