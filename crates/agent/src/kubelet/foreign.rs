//! Updates the files that kubeadm and the kubelet wrote with values from the agent. Only those
//! values are changed; every other byte is preserved.

use std::path::{Path, PathBuf};

use super::{KUBECONFIG, flags, is_ours};
use crate::state::State;

const KUBEADM_FLAGS: &str = "var/lib/kubelet/kubeadm-flags.env";

/// Returns each file that must change, with its new content.
pub fn edits(root: &Path, state: &State) -> Vec<(PathBuf, Vec<u8>)> {
    let edit = |file: &str, change: &dyn Fn(&str) -> String| {
        let path = root.join(file).canonicalize().ok().filter(|path| !is_ours(path))?;
        let before = std::fs::read(&path).ok()?;
        // Comments and lines that are not UTF-8 cannot contain the agent's values.
        let line = |line: &[u8]| match str::from_utf8(line) {
            Ok(text) if !text.trim_start().starts_with('#') => change(text).into_bytes(),
            _ => line.into(),
        };
        let after = Vec::from_iter(before.split_inclusive(|byte| *byte == b'\n').flat_map(line));
        (after != before).then_some((path, after))
    };
    let mut edits = Vec::new();
    if state.kubelet_renews() {
        // Only URLs that came from the agent are replaced. Any other URL was chosen deliberately,
        // such as that of a proxy on this machine.
        let mut given = state.former_api_urls.clone();
        let listed =
            state.control_plane.api_endpoint.iter().flat_map(|_| &state.control_plane.api_servers);
        given.extend(listed.map(|server| format!("https://{server}")));
        edits.extend(edit(KUBECONFIG, &|text| {
            with_server(text, |url| given.contains(url), &state.api_url())
        }));
    }
    if state.settings.kubelet.kubeadm {
        edits.extend(edit(KUBEADM_FLAGS, &|text| with_flags(text, &flags(state))));
    }
    edits
}

fn with_server(kubeconfig: &str, was_given: impl Fn(&str) -> bool, url: &str) -> String {
    let line = |line: &str| {
        let server =
            line.trim().strip_prefix("server:").map(|value| value.trim().trim_matches(['"', '\'']));
        server.filter(|old| was_given(old)).map_or(line.into(), |old| line.replacen(old, url, 1))
    };
    kubeconfig.split_inclusive('\n').map(line).collect()
}

fn with_flags(environment: &str, flags: &[(&str, String)]) -> String {
    let is_border = |c: char| c.is_whitespace() || c == '"';
    let word = |piece: &str| {
        let word = piece.trim_end_matches(is_border);
        let name =
            word.strip_prefix("--").and_then(|flag| flag.split_once('=')).map(|(name, _)| name);
        match flags.iter().find(|(own, _)| Some(*own) == name) {
            Some((name, value)) => format!("--{name}={value}{}", &piece[word.len()..]),
            None => piece.into(),
        }
    };
    environment.split_inclusive(is_border).map(word).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_server_that_the_agent_gave_is_replaced() {
        let file = "clusters:\r\n- cluster:\r\n    server: 'https://a:1'\r\n    server: https://a:10\n# https://a:1";
        let edited = with_server(file, |url| url == "https://a:1", "https://b:2");
        assert_eq!(edited, file.replace("'https://a:1'", "'https://b:2'"));
    }

    #[test]
    fn only_the_agent_s_flags_are_replaced() {
        let file = |ip| format!("ARGS=\"--node-ip={ip} --node-ips=x  --v=2 --node-ip={ip}\"\n");
        let flags = [("node-ip", "fd00::2".to_owned()), ("provider-id", "p".to_owned())];
        assert_eq!(with_flags(&file("198.18.0.1"), &flags), file("fd00::2"));
    }
}
