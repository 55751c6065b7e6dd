//! Writes authorizers that can only deny.
//!
//! Kubernetes has no deny rule, so each authorizer is a webhook that can never be reached, with
//! `failurePolicy: Deny`. Its match condition selects the requests that it denies.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde_json::{Value, json};

use crate::List;

/// Nothing can listen on port 0, so no local process can answer "allowed" here.
pub const UNREACHABLE_URL: &str = "https://127.0.0.1:0/nodeproof-revoked";
pub const CONFIG_FILE: &str = "authorization.yaml";
pub const KUBECONFIG_FILE: &str = "revoked.conf";
const PREFIX: &str = "nodeproof-revoked";
/// CEL allows 100,000 characters in one expression, and each node name appears in it twice.
const MAX_LIST_BYTES: usize = 40_000;

/// A made-up user that shows the revoker's progress. An API server denies this user once the
/// revoker has applied the given number.
#[derive(Debug, Clone, Copy)]
pub enum Probe {
    /// The applied deny list has at least this serial.
    List(u64),
    /// Connections have been closed for this value of `disconnect`, or a later one.
    Closed(u64),
}

impl Probe {
    pub fn user(self) -> String {
        // The numbers are zero-padded, so that the names sort in numeric order.
        match self {
            Self::List(serial) => format!("nodeproof:list:{serial:020}"),
            Self::Closed(disconnect) => format!("nodeproof:closed:{disconnect:020}"),
        }
    }

    fn condition(self) -> String {
        let least = match self {
            Self::List(_) => Self::List(0),
            Self::Closed(_) => Self::Closed(0),
        };
        format!("request.user >= '{}' && request.user <= '{}'", least.user(), self.user())
    }
}

/// Updates the authorization config in `dir`. The API server reloads the config when it changes.
pub fn write(dir: &Path, list: &List, closed: Option<u64>) -> io::Result<()> {
    let (config, kubeconfig) = (dir.join(CONFIG_FILE), dir.join(KUBECONFIG_FILE));
    let before: Value =
        serde_saphyr::from_str(&fs::read_to_string(&config)?).map_err(io::Error::other)?;
    let after = with_list(before.clone(), list, closed, &kubeconfig)?;
    if after != before || !kubeconfig.exists() {
        replace(&kubeconfig, &unreachable_kubeconfig())?;
        replace(&config, &after)?;
    }
    Ok(())
}

fn with_list(
    mut config: Value,
    list: &List,
    closed: Option<u64>,
    kubeconfig: &Path,
) -> io::Result<Value> {
    let all = config.get_mut("authorizers").and_then(Value::as_array_mut);
    let all = all.ok_or_else(|| io::Error::other("it has no list of authorizers"))?;
    all.retain(|one| !one["name"].as_str().is_some_and(|name| name.starts_with(PREFIX)));
    // The entries go after the verifier's webhook. That webhook never allows a request, and it
    // tells a denied node why and records the denial.
    let at = usize::from(all.first().is_some_and(|first| first["name"] == "nodeproof"));
    let authorizer = |(number, expression): (usize, String)| {
        let webhook = json!({
            "timeout": "1s",
            "failurePolicy": "Deny",
            "subjectAccessReviewVersion": "v1",
            "matchConditionSubjectAccessReviewVersion": "v1",
            "connectionInfo": { "type": "KubeConfigFile", "kubeConfigFile": kubeconfig.to_string_lossy() },
            "matchConditions": [{ "expression": expression }],
        });
        json!({ "type": "Webhook", "name": format!("{PREFIX}-{number}"), "webhook": webhook })
    };
    all.splice(at..at, conditions(list, closed).into_iter().enumerate().map(authorizer));
    Ok(config)
}

/// Returns the CEL match conditions. An evaluation error would deny everybody, so each condition
/// tests that a field exists before reading it.
fn conditions(list: &List, closed: Option<u64>) -> Vec<String> {
    let has_extra = |key: &str, values: &str| {
        let key = format!("'authentication.kubernetes.io/{key}'");
        format!(
            "has(request.extra) && {key} in request.extra && request.extra[{key}].exists(v, v in {values})"
        )
    };
    let is_node = "request.user.startsWith('system:node:')";
    // A node may have requested tokens for its pods. Those tokens carry the node's name, and are
    // denied too.
    let nodes = lists(list.nodes.iter().cloned()).into_iter().map(|names| {
        format!(
            "{is_node} && request.user.substring(12) in {names} || {}",
            has_extra("node-name", &names)
        )
    });
    let ids = lists(list.certificates.iter().map(|hash| format!("X509SHA256={hash}")));
    let certificates =
        ids.into_iter().map(|ids| format!("{is_node} && {}", has_extra("credential-id", &ids)));
    let probes = [Some(Probe::List(list.serial)), closed.map(Probe::Closed)];
    let probes = Vec::from_iter(probes.into_iter().flatten().map(Probe::condition));
    let all = [probes.join(" || ")].into_iter().chain(nodes).chain(certificates);
    all.map(|condition| format!("has(request.user) && ({condition})")).collect()
}

/// Formats the items as CEL list literals, each short enough for one expression.
fn lists(items: impl Iterator<Item = String>) -> Vec<String> {
    let mut bodies = Vec::<String>::new();
    for item in items {
        match bodies.last_mut().filter(|body| body.len() < MAX_LIST_BYTES) {
            Some(body) => *body += &format!(", '{item}'"),
            None => bodies.push(format!("'{item}'")),
        }
    }
    bodies.into_iter().map(|body| format!("[{body}]")).collect()
}

fn unreachable_kubeconfig() -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{ "name": PREFIX, "cluster": { "server": UNREACHABLE_URL } }],
        "users": [{ "name": PREFIX, "user": {} }],
        "contexts": [{ "name": PREFIX, "context": { "cluster": PREFIX, "user": PREFIX } }],
        "current-context": PREFIX,
    })
}

/// Replaces the file atomically, because a partly written file would keep the API server from
/// starting.
fn replace(path: &Path, content: &Value) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(serde_saphyr::to_string(content).map_err(io::Error::other)?.as_bytes())?;
    file.as_file().set_permissions(Permissions::from_mode(0o644))?;
    file.as_file().sync_all()?;
    file.persist(path).map(drop).map_err(|failure| failure.error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_its_own_entries_change_and_they_come_before_any_that_could_allow() {
        let names = |config: &Value| {
            Vec::from_iter(
                config["authorizers"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|one| one["name"].as_str().unwrap().to_owned()),
            )
        };
        let config = |names: &[&str]| json!({ "kind": "k", "authorizers": Value::from_iter(names.iter().map(|name| json!({ "name": name }))) });
        let list = List { nodes: ["a".into()].into(), ..List::default() };
        let apply = |config, list: &List| with_list(config, list, None, Path::new("/k")).unwrap();

        let once = apply(config(&["nodeproof", "node", "own"]), &list);
        assert_eq!(
            names(&once),
            ["nodeproof", "nodeproof-revoked-0", "nodeproof-revoked-1", "node", "own"]
        );
        assert_eq!(apply(once.clone(), &list), once);
        assert_eq!(
            names(&apply(once, &List::default())),
            ["nodeproof", "nodeproof-revoked-0", "node", "own"]
        );
        assert_eq!(
            names(&apply(config(&["rbac", "nodeproof"]), &list))[2..],
            ["rbac", "nodeproof"]
        );
    }

    #[test]
    fn a_long_list_is_split_and_loses_nobody() {
        let nodes = (0..3000).map(|n| format!("{n:0253}")).collect();
        let all = conditions(&List { nodes, ..List::default() }, Some(0));
        assert!(all.iter().all(|condition| condition.len() < 100_000));
        assert_eq!(all.concat().matches("'0000").count(), 2 * 3000);
    }
}
