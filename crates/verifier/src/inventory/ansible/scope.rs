//! From one host's variables, and those of its groups, to a machine.

use nodeproof_protocol::{NodeName, parse_ip};

use super::{Group, Host, Variables};
use crate::Error;
use crate::inventory::machines::{Cell, Row};
use crate::yaml::Source;

pub(super) struct Scope<'a> {
    pub host: &'a Host,
    /// By name, with `all` last.
    pub groups: Vec<(&'a str, &'a Group)>,
    pub source: &'a Source,
}

impl<'a> Scope<'a> {
    /// kubespray binds the kubelet to `ip`. `ansible_host` is only where SSH goes.
    pub fn row(&self, group: &str, is_named_by_host: bool) -> Result<Row, Error> {
        let name = &self.host.name;
        let ssh = self.get("ansible_host")?.or(self.get("ansible_ssh_host")?);
        let (ip, access_ip, ip6) = (self.get("ip")?, self.get("access_ip")?, self.get("ip6")?);
        let fits = |cell: &&Cell| {
            parse_ip(&cell.text).is_ok_and(|address| address.is_ipv4() || ip6.is_none())
        };
        let address = ip.or(access_ip).or_else(|| ssh.into_iter().chain([name]).find(fits));
        let extra = access_ip.filter(|extra| address.is_some_and(|own| own.text != extra.text));
        let addresses: Vec<_> = address.into_iter().chain(ip6).cloned().collect();

        let is_host_name = |cell: &&Cell| {
            cell.text.parse::<NodeName>().is_ok()
                && parse_ip(&cell.text).is_err()
                && cell.text != "localhost"
        };
        // One that names the node must be valid. Otherwise it is only a further way to be found.
        let given = self
            .get("fqdn")?
            .or(self.get("hostname")?)
            .filter(|cell| is_named_by_host || is_host_name(cell));
        let hostname = given.or(ssh.filter(is_host_name));
        if let Some(template) =
            addresses.iter().chain(extra).chain(hostname).find(|cell| cell.text.contains("{{"))
        {
            return Err(self
                .source
                .error_on(template.line, "templates are not run here. Write the value out"));
        }
        if addresses.is_empty() {
            let problem = format!(
                "{:?} has no IP address in this file, and names are not resolved. Give it `ip`; or keep it out of the group {group}",
                name.text
            );
            return Err(self.source.error_on(name.line, problem));
        }
        Ok(Row {
            name: name.clone(),
            hostname: hostname.cloned(),
            addresses,
            extra_addresses: extra.into_iter().cloned().collect(),
            group: Some(Cell { text: group.into(), line: name.line }),
            provider_id: self.get("provider_id")?.cloned(),
            endorsement_key: self.get("endorsement_key")?.cloned(),
        })
    }

    /// Of templates, it knows only one that is just another of these variables.
    fn get(&self, key: &str) -> Result<Option<&'a Cell>, Error> {
        let value = self.plain(key)?;
        match value
            .and_then(|value| value.text.strip_prefix("{{")?.strip_suffix("}}"))
            .map(str::trim)
        {
            Some("inventory_hostname") => Ok(Some(&self.host.name)),
            Some(other) => Ok(self.plain(other)?.or(value)),
            None => Ok(value),
        }
    }

    /// The host's own, else its groups', else that of `all`. Ansible ranks groups by depth, priority
    /// and name; here they must agree.
    fn plain(&self, key: &str) -> Result<Option<&'a Cell>, Error> {
        let of = |variables: &'a Variables| {
            variables.iter().filter(move |(own, _)| *own == key).map(|(_, value)| value)
        };
        if let Some(own) = of(&self.host.variables).next() {
            return Ok(Some(own));
        }
        for is_all in [false, true] {
            let groups = self.groups.iter().filter(|(name, _)| (*name == "all") == is_all);
            let mut values = groups.flat_map(|(_, group)| of(&group.variables));
            let Some(first) = values.next() else { continue };
            let Some(other) = values.find(|other| other.text != first.text) else {
                return Ok(Some(first));
            };
            let problem = format!(
                "{:?} gets another {key} from line {}. Keep one",
                self.host.name.text, first.line
            );
            return Err(self.source.error_on(other.line, problem));
        }
        Ok(None)
    }
}
