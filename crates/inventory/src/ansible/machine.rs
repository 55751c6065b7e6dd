//! Converts one host's variables into a machine, giving them the meaning that kubespray does.

use nodeproof_protocol::{NodeName, parse_ip};
use nodeproof_system::Error;

use super::template::Scope;
use crate::row::{Cell, Row, short};

/// Builds a host's row. A variable is evaluated only if it is used, so unused variables cause no
/// errors.
pub fn row(scope: &Scope, is_named_by_host: bool) -> Result<Row, Error> {
    let (addresses, extra_addresses, is_dual_stack) = addresses(scope)?;
    let is_host_name = |cell: &Cell| {
        cell.text.parse::<NodeName>().is_ok()
            && parse_ip(&cell.text).is_err()
            && cell.text != "localhost"
    };
    // The host name must be valid if the node name is taken from it. Otherwise it is only an alias
    // for finding the entry, and an invalid one is ignored.
    let given = match first_of(scope, &["fqdn", "hostname"]) {
        given if is_named_by_host => given?,
        given => given.ok().flatten().filter(is_host_name),
    };
    let hostname = match given {
        None if is_named_by_host => ssh_host(scope)?.filter(is_host_name),
        None => ssh_host(scope).ok().flatten().filter(is_host_name),
        given => given,
    };
    let node_name = match first_of(scope, &["kube_override_hostname"]) {
        Err(_) if is_named_by_host => None,
        given => given?,
    };
    Ok(Row {
        hostname,
        node_name,
        addresses,
        is_dual_stack,
        extra_addresses,
        provider_id: first_of(scope, &["provider_id"])?,
        endorsement_key: endorsement_key(scope)?,
        ..Row::named(scope.host.clone())
    })
}

/// Returns the addresses to call back, the extra addresses that only go in certificates, and
/// whether the kubelet uses both IP families.
fn addresses(scope: &Scope) -> Result<(Vec<Cell>, Vec<Cell>, bool), Error> {
    let uses_ipv4 = switch(scope, &["ipv4_stack"])?.unwrap_or(true);
    let mut is_dual_stack =
        switch(scope, &["ipv6_stack", "enable_dual_stack_networks"])? == Some(true);
    // kubespray binds the kubelet to `ip` and `ip6`. `ansible_host` is only the SSH address.
    let (ipv4, ipv6) =
        (first_of(scope, &["ip", "access_ip"])?, first_of(scope, &["ip6", "access_ip6"])?);
    let mut primary = Vec::from_iter(ipv4.clone().filter(|_| uses_ipv4));
    if let Some(Cell { text, line }) = first_of(scope, &["kubelet_address"])? {
        primary = text.split(',').map(|address| line.cell(address.trim())).collect();
        is_dual_stack = true;
    } else {
        if primary.is_empty() && (uses_ipv4 || ipv6.is_none()) {
            let fits = |cell: &Cell| {
                parse_ip(&cell.text)
                    .is_ok_and(|address| if address.is_ipv4() { uses_ipv4 } else { ipv6.is_none() })
            };
            primary.extend(ssh_host(scope)?.into_iter().chain([scope.host.clone()]).find(fits));
        }
        primary.extend(ipv6.clone());
    }
    if primary.is_empty() {
        let (name, variable) = (short(&scope.host.text), if uses_ipv4 { "ip" } else { "ip6" });
        return Err(scope.host.line.error(format!(
            "{name} has no IP address in the inventory, and names are not resolved. Give it `{variable}`, or keep it out of the config's groups"
        )));
    }
    let mut extra = Vec::<Cell>::new();
    for cell in [ipv4, ipv6, first_of(scope, &["access_ip"])?, first_of(scope, &["access_ip6"])?]
        .into_iter()
        .flatten()
    {
        let is_the_same = |other: &Cell| parse_ip(&other.text) == parse_ip(&cell.text);
        if !primary.iter().chain(&extra).any(is_the_same) {
            extra.push(cell);
        }
    }
    let is_dual_stack = is_dual_stack && primary.len() > 1;
    Ok((primary, extra, is_dual_stack))
}

fn ssh_host(scope: &Scope) -> Result<Option<Cell>, Error> {
    first_of(scope, &["ansible_host", "ansible_ssh_host"])
}

/// Returns the host's endorsement key. An empty or misspelt variable is an error, because the
/// machine could otherwise join with no TPM.
fn endorsement_key(scope: &Scope) -> Result<Option<Cell>, Error> {
    if let Some((_, line)) = scope.get("endorsement_key") {
        let empty = || {
            line.error(format!(
                "the endorsement_key of {} is empty. Give it, or drop it",
                short(&scope.host.text)
            ))
        };
        return first_of(scope, &["endorsement_key"])?.ok_or_else(empty).map(Some);
    }
    let near_miss = scope.layers.iter().find_map(|layer| layer.near_miss.as_ref());
    match near_miss.and_then(|name| Some((name, scope.get(name)?))) {
        Some((name, (_, line))) => {
            Err(line.error(format!("\"{}\" is not read. Write endorsement_key", short(name))))
        }
        None => Ok(None),
    }
}

fn switch(scope: &Scope, names: &[&str]) -> Result<Option<bool>, Error> {
    let read = |Cell { text, line }: Cell| match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(line.error(format!("{} takes true or false", names.join(" or ")))),
    };
    first_of(scope, names)?.map(read).transpose()
}

/// Returns the first of these variables that has a value.
fn first_of(scope: &Scope, names: &[&str]) -> Result<Option<Cell>, Error> {
    for (name, (value, line)) in names.iter().filter_map(|name| Some((name, scope.get(name)?))) {
        let text = scope.render(value).map_err(|why| {
            let host = short(&scope.host.text);
            line.error(format!("cannot evaluate the {name} of {host}: {why}. Write the value out"))
        })?;
        if !text.trim().is_empty() {
            return Ok(Some(line.cell(text.trim())));
        }
    }
    Ok(None)
}
