//! The config that `install` gives this host: a new one, another host's, or the host's own with a few more keys.

use std::net::SocketAddr;

use nodeproof_config::yaml::Source;
use nodeproof_config::{Config, Files, HIDDEN_URL};
use nodeproof_protocol::{ApiEndpoint, ClusterName};
use nodeproof_system::Error;
use serde_json::json;

use super::host::STATE_DIR;
use crate::CONFIG;
use crate::commands::init::template::address;

const JOIN_CA: &str = "join_ca: {secret: nodeproof-join-ca}";
const WEBHOOK_CA: &str = "ca_secret: nodeproof-webhook-ca";
const HEADING: &str = "\
# Groups, machines and the mode are custom resources: see `kubectl get nodeproof` and docs/resources.md.
# Keep this file the same on every control-plane host. The verifier reloads it when it changes.
";

pub fn new(
    cluster: &ClusterName,
    advertise: &[SocketAddr],
    api_servers: &[SocketAddr],
    endpoint: &ApiEndpoint,
) -> String {
    let list = |addresses: &[SocketAddr]| json!(Vec::from_iter(addresses.iter().map(address)));
    let (cluster, advertise, api_servers, endpoint) =
        (json!(cluster), list(advertise), list(api_servers), json!(endpoint));
    format!(
        "\
{HEADING}version: 1
cluster: {cluster}
state_dir: {STATE_DIR}
{JOIN_CA}

# Where nodes reach the verifiers. They also learn of the verifier on each control-plane host.
advertise: {advertise}

# Where kubelets reach the API.
api:
  servers: {api_servers}
  endpoint: {endpoint}

kubernetes:
  kubeconfig: verifier.conf
  ledger: cluster
  resources: true
  webhooks:
    {WEBHOOK_CA}

# For Prometheus, and the alerts in deploy/monitoring.
monitoring:
  listen: 127.0.0.1

certificates:
  issuer: token
  # A kubelet may wait to renew until a tenth of this is left, which must outlast an outage.
  lifetime: 30d
"
    )
}

/// Returns the config that another host has published.
pub fn of_replica(published: &Source) -> Result<String, Error> {
    let problem = if Config::parse_with(published, Files::Absent)?.paths.inventory_command.is_some()
    {
        format!("it runs a program. Copy that host's {CONFIG} to this one")
    } else if published.text.contains(HIDDEN_URL) {
        format!("it has a secret URL. Copy that host's {CONFIG} to this one")
    } else if !is_complete(&Config::parse_with(published, Files::Absent)?) {
        "`nodeproof install` did not set that host up. Run it there first".into()
    } else {
        return Ok(format!("{HEADING}{}", published.text));
    };
    Err(Error::file(&published.path, problem))
}

/// Returns whether the config keeps in the cluster all that a further replica needs.
pub fn is_complete(config: &Config) -> bool {
    config.kubernetes.as_ref().is_some_and(|own| {
        own.has_resources && own.kubeconfig.is_some() && own.secrets().len() == 2
    })
}

/// Adds the keys that [`is_complete`] asks for to a config that was set up by hand, and removes those that
/// move into the Enforcement object. It edits lines, so that comments and layout stay.
pub fn completed(source: &Source, before: &Config) -> Result<String, Error> {
    let edited = edit(&source.text, before);
    let after = edited
        .as_ref()
        .and_then(|text| Config::parse(&Source::new(&source.path, text.clone())).ok());
    let is_same = |after: &Config| {
        let mut policy = after.policy.clone();
        policy.exemptions.unadopted = before.policy.exemptions.unadopted;
        json!(policy) == json!(before.policy) && after.paths.inventory == before.paths.inventory
    };
    edited.filter(|_| after.is_some_and(|after| is_complete(&after) && is_same(&after))).ok_or_else(|| {
        Error::file(
            &source.path,
            "install cannot edit this file. It needs a `kubernetes` section with a `kubeconfig`, written with one key on each line",
        )
    })
}

fn edit(text: &str, config: &Config) -> Option<String> {
    let (mut lines, settings) =
        (Vec::from_iter(text.lines().map(String::from)), config.kubernetes.as_ref()?);
    if settings.join_ca_secret().is_none() {
        remove(&mut lines, 0, "join_ca");
    }
    let start = find(&lines, 0, "kubernetes")?;
    let mut section = Vec::from_iter(lines.drain(start + 1..end_of(&lines, start)));
    let depth = section.iter().find_map(|line| indent_of(line))?;
    let line = |depth: usize, text: &str| format!("{:depth$}{text}", "");
    for key in ["mode", "unadopted_nodes", "ledger", "resources"] {
        remove(&mut section, depth, key);
    }
    if settings.webhook_ca_secret().is_none() {
        let at = find(&section, depth, "webhooks").unwrap_or_else(|| {
            section.push(line(depth, "webhooks:"));
            section.len() - 1
        });
        let inner = section[at + 1..end_of(&section, at)].iter().find_map(|line| indent_of(line));
        section[at] = section[at].replacen(" {}", "", 1);
        section.insert(at + 1, line(inner.unwrap_or(depth + 2), WEBHOOK_CA));
    }
    let names_inventory = find(&lines, 0, "inventory").is_some();
    lines.splice(
        start + 1..start + 1,
        [line(depth, "ledger: cluster"), line(depth, "resources: true")].into_iter().chain(section),
    );
    let inventory = (config.paths.inventory.is_some() && !names_inventory)
        .then(|| "inventory: inventory.yaml".into());
    lines.splice(
        start..start,
        inventory.into_iter().chain(settings.join_ca_secret().is_none().then(|| JOIN_CA.into())),
    );
    Some(lines.join("\n") + "\n")
}

/// Returns `None` for a blank line or a comment.
fn indent_of(line: &str) -> Option<usize> {
    let text = line.trim_start();
    (!text.is_empty() && !text.starts_with('#')).then(|| line.len() - text.len())
}

fn find(lines: &[String], depth: usize, key: &str) -> Option<usize> {
    lines.iter().position(|line| {
        indent_of(line) == Some(depth) && line.trim_start().starts_with(&format!("{key}:"))
    })
}

/// Returns the index after the last line of the key at `start`.
fn end_of(lines: &[String], start: usize) -> usize {
    let keys =
        lines.iter().enumerate().skip(start + 1).filter(|(_, line)| indent_of(line).is_some());
    keys.take_while(|(_, line)| indent_of(line) > indent_of(&lines[start]))
        .last()
        .map_or(start, |(at, _)| at)
        + 1
}

fn remove(lines: &mut Vec<String>, depth: usize, key: &str) {
    if let Some(at) = find(lines, depth, key) {
        lines.drain(at..end_of(lines, at));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn complete(kubernetes: &str) -> Result<String, Error> {
        let text = format!(
            "cluster: a # mine\napi: {{servers: 198.18.0.1}}\n{kubernetes}\n\n# Who may join.\ngroups:\n- name: workers\n"
        );
        let source = Source::new("/srv/np/nodeproof.yaml".as_ref(), text);
        completed(&source, &Config::parse(&source).unwrap())
    }

    #[test]
    fn a_config_that_was_set_up_by_hand_keeps_its_comments_and_its_end() {
        for section in [
            "kubernetes:\n  kubeconfig: a\n  mode: audit # for now\n  webhooks:",
            "kubernetes: # here\r\n    webhooks: {}\r\n    ledger: embedded\r\n    kubeconfig: a\r\n    unadopted_nodes: deny",
            "join_ca:\n  cert: b\nkubernetes:\n  kubeconfig: a\n  webhooks:\n     when_down: deny\n  trusted_users:\n  - me",
            "inventory: hosts.ini\nkubernetes:\n  # Ours.\n  kubeconfig: a",
        ] {
            let text = complete(section).unwrap();
            assert!(
                text.starts_with("cluster: a # mine\n")
                    && text.ends_with("# Who may join.\ngroups:\n- name: workers\n"),
                "{text}"
            );
            assert!(!text.contains("mode:") && !text.contains("unadopted_nodes"), "{text}");
        }
    }

    #[test]
    fn a_layout_that_cannot_be_edited_is_refused() {
        for section in [
            "kubernetes: {kubeconfig: a}",
            "kubernetes:\n  kubeconfig: a\n  webhooks: {when_down: deny}",
            "kubernetes:\n  mode: audit",
            "",
        ] {
            assert!(
                complete(section).unwrap_err().to_string().contains("cannot edit"),
                "{section}"
            );
        }
    }
}
