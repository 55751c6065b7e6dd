//! Maintains the block in `/etc/hosts` that maps the API's name to the control plane's addresses.
//!
//! Each line that the agent writes has its own marker comment. The agent therefore never removes
//! anyone else's line, even if the BEGIN or END line is lost or someone writes inside the block.

use std::fs;
use std::net::IpAddr;
use std::path::Path;

use nodeproof_protocol::DnsName;
use nodeproof_protocol::message::ControlPlane;

use crate::{Error, files};

const FILE: &str = "etc/hosts";
const BEGIN: &str = "# BEGIN nodeproof";
const END: &str = "# END nodeproof";
const MARK: &str = "# managed by nodeproof";

/// Returns whether the file had to change.
pub fn ensure(root: &Path, control_plane: &ControlPlane) -> Result<bool, Error> {
    let path = root.join(FILE);
    let old = files::read(&path)?.unwrap_or_default();
    let new = with_block(&old, control_plane);
    if new == old {
        return Ok(false);
    }
    // On some distributions the hosts file is a symlink, which must be preserved.
    let path = fs::canonicalize(&path).unwrap_or(path);
    if !path.starts_with(fs::canonicalize(root).map_err(Error::file(root))?) && path.exists() {
        return Err(Error::Usage(format!("etc/hosts links to {}, outside --root", path.display())));
    }
    match files::rewrite(&path, &new) {
        // An image with a read-only /etc may have the mapping built in.
        Err(_) if is_mapped(&old, control_plane) => Ok(false),
        written => written.map(|()| true).map_err(Error::file(&path)),
    }
}

/// Fails if the hosts file needs an entry for the API's name but is not writable.
pub fn check_writable(root: &Path, control_plane: &ControlPlane) -> Result<(), Error> {
    let path = root.join(FILE);
    let hosts = files::read(&path)?.unwrap_or_default();
    if with_block(&hosts, control_plane) == hosts || is_mapped(&hosts, control_plane) {
        return Ok(());
    }
    files::check_writable(&path)
}

/// Returns a message for each line that the agent did not write and that maps the API's name to an
/// address other than an API server's.
pub fn conflicts(root: &Path, control_plane: &ControlPlane) -> Vec<String> {
    let (path, Some(name)) = (root.join(FILE), &control_plane.api_name) else { return Vec::new() };
    let hosts = fs::read(&path).unwrap_or_default();
    let foreign = mappings(&hosts, name)
        .filter(|(_, line, address)| !is_ours(line) && !is_api(control_plane, *address));
    let path = path.display();
    let describe = |(number, _, address)| {
        format!(
            "line {number} of {path} maps {name} to {address}, which is no API server; remove it"
        )
    };
    foreign.map(describe).collect()
}

/// Returns whether the file maps the API's name to API servers and to nothing else.
fn is_mapped(hosts: &[u8], control_plane: &ControlPlane) -> bool {
    let Some(name) = &control_plane.api_name else { return true };
    let addresses = Vec::from_iter(mappings(hosts, name).map(|(.., address)| address));
    !addresses.is_empty() && addresses.iter().all(|address| is_api(control_plane, *address))
}

fn is_api(control_plane: &ControlPlane, address: IpAddr) -> bool {
    control_plane.api_servers.iter().any(|server| server.ip() == address)
}

/// Returns each line that contains `name`, with its line number and its address.
fn mappings<'a>(
    hosts: &'a [u8],
    name: &DnsName,
) -> impl Iterator<Item = (usize, &'a [u8], IpAddr)> {
    hosts.split(|byte| *byte == b'\n').zip(1..).filter_map(move |(line, number)| {
        let text = String::from_utf8_lossy(line);
        let mut words = text.split('#').next()?.split_whitespace();
        let address = words.next()?.parse().ok()?;
        words
            .any(|word| word.trim_end_matches('.').eq_ignore_ascii_case(name.as_str()))
            .then_some((number, line, address))
    })
}

/// Returns `hosts` with the agent's block updated. It works on bytes, because the other lines need
/// not be UTF-8.
pub fn with_block(hosts: &[u8], control_plane: &ControlPlane) -> Vec<u8> {
    let lines = || hosts.split_inclusive(|byte| *byte == b'\n');
    // If the last line has no line break, the block goes before it, so that the line stays
    // unchanged.
    let place =
        lines().position(|line| is_ours(line) || !line.ends_with(b"\n")).unwrap_or(usize::MAX);
    let mut new: Vec<u8> = lines().take(place).flatten().copied().collect();
    if let Some(name) = &control_plane.api_name {
        new.extend(format!("{BEGIN}\n").bytes());
        for server in &control_plane.api_servers {
            new.extend(format!("{} {name} {MARK}\n", server.ip()).bytes());
        }
        new.extend(format!("{END}\n").bytes());
    }
    new.extend(lines().skip(place).filter(|line| !is_ours(line)).flatten());
    new
}

fn is_ours(line: &[u8]) -> bool {
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
    line == BEGIN.as_bytes() || line == END.as_bytes() || line.ends_with(MARK.as_bytes())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn plane(name: Option<&str>, servers: &[&str]) -> ControlPlane {
        ControlPlane {
            api_endpoint: None,
            verifiers: vec![],
            api_servers: servers.iter().map(|server| server.parse().unwrap()).collect(),
            api_name: name.map(|name| name.parse().unwrap()),
        }
    }

    #[test]
    fn the_block_is_replaced_where_it_stands() {
        let first =
            with_block(b"127.0.0.1 localhost\n", &plane(Some("api.x"), &["198.18.0.2:443"]));
        let edited = [first, b"198.18.9.9 later\n".to_vec()].concat();
        let second =
            with_block(&edited, &plane(Some("api.x"), &["198.18.0.5:443", "[fd00::5]:443"]));
        let expected = "127.0.0.1 localhost\n# BEGIN nodeproof\n198.18.0.5 api.x # managed by nodeproof\n\
                        fd00::5 api.x # managed by nodeproof\n# END nodeproof\n198.18.9.9 later\n";
        assert_eq!(String::from_utf8(second).unwrap(), expected);
    }

    #[test]
    fn a_linked_hosts_file_stays_a_link_and_is_never_followed_out_of_the_root() {
        let (root, outside) =
            (tempfile::tempdir().unwrap(), tempfile::NamedTempFile::new().unwrap());
        let (link, plane) = (root.path().join("etc/hosts"), plane(Some("api.x"), &["[::1]:1"]));
        fs::create_dir(root.path().join("etc")).unwrap();
        fs::write(root.path().join("real"), "").unwrap();
        std::os::unix::fs::symlink("../real", &link).unwrap();
        assert!(ensure(root.path(), &plane).unwrap());
        assert!(link.is_symlink() && fs::read_to_string(&link).unwrap().contains("api.x"));

        fs::remove_file(&link).unwrap();
        std::os::unix::fs::symlink(outside.path(), &link).unwrap();
        assert!(matches!(ensure(root.path(), &plane), Err(Error::Usage(_))));
        assert_eq!(fs::read(outside.path()).unwrap(), b"");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        /// The input has any number of markers in any order, among lines in any encoding.
        #[test]
        fn every_other_line_survives_and_a_second_run_changes_nothing(
            lines in prop::collection::vec(prop::sample::select(vec![
                &b"# BEGIN nodeproof\n"[..], b"# END nodeproof\r\n", b"::1 old # managed by nodeproof\n",
                b"::1 a\r\n", b"# caf\xe9\n", b"\n", b"::2 api.x\n", b"# nodeproof\n",
            ]), 0..10),
            last in prop::sample::select(vec![&b""[..], b"::3 unterminated"]),
        ) {
            let lines = [lines, vec![last]].concat();
            let wanted = plane(Some("api.x"), &["198.18.0.2:443"]);
            let once = with_block(&lines.concat(), &wanted);
            prop_assert_eq!(&with_block(&once, &wanted), &once);
            let others: Vec<_> = lines.into_iter().filter(|line| !is_ours(line)).collect();
            prop_assert_eq!(with_block(&once, &plane(None, &[])), others.concat());
        }
    }
}
