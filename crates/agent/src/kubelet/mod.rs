//! Writes the kubelet's files, which are all derived from the saved state. If the join produced a
//! bootstrap token, the kubelet writes its own certificates and kubeconfig.

mod foreign;
mod text;

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use nodeproof_protocol::Fingerprint;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

pub use self::text::flags;
use self::text::{HEADER, User};
use crate::files::{self, PUBLIC, SECRET};
use crate::state::State;
use crate::{Error, hosts};

pub const KUBECONFIG: &str = "etc/kubernetes/kubelet.conf";
/// A kubelet that kOps set up reads its kubeconfig from this path.
const KOPS_KUBECONFIG: &str = "var/lib/kubelet/kubeconfig";
const CLUSTER_CA: &str = "etc/kubernetes/pki/ca.crt";
const ENVIRONMENT: &str = "etc/kubernetes/nodeproof-kubelet.env";
/// The key and the certificate share one file, so that client-go never reads a mismatched pair
/// during a renewal.
pub const CLIENT: &str = "var/lib/kubelet/pki/kubelet-client-current.pem";
const RELEASED_CLIENT: &str = "kubelet-client-nodeproof.pem";
const SERVING_CERTIFICATE: &str = "var/lib/kubelet/pki/kubelet.crt";
const SERVING_KEY: &str = "var/lib/kubelet/pki/kubelet.key";
const BOOTSTRAP: &str = "etc/kubernetes/bootstrap-kubelet.conf";
const KUBEADM: &str = "etc/kubernetes/nodeproof-kubeadm.yaml";
const DISCOVERY: &str = "etc/kubernetes/nodeproof-discovery.conf";

/// Brings every file up to date, and returns whether any had to change.
pub fn install(root: &Path, state: &State) -> Result<bool, Error> {
    // Other programs also manage the hosts file. An error there is returned last, so that it does
    // not block writing the credentials.
    let hosts = hosts::ensure(root, &state.control_plane);
    // If the state is damaged, the kubelet's files may be the only good copy of the credentials.
    if state.is_damaged() {
        return hosts;
    }
    let mut changed = false;
    if state.kubelet_renews() {
        // A kubelet uses a token only if it has no certificate.
        if state.superseded.is_some()
            && certificate_in_place(root).map(|(id, _)| id) == state.superseded
        {
            changed |= files::remove(&root.join(CLIENT))?;
        }
        changed |= enable_kubelet_rotation(root, state)?;
    }
    for (path, content) in foreign::edits(root, state) {
        files::rewrite(&path, &content).map_err(Error::file(&path))?;
        changed = true;
    }
    let contents = contents(root, state);
    for (path, content, mode) in &contents {
        changed |= files::ensure(path, content.as_bytes(), *mode)?;
    }
    for path in [BOOTSTRAP, KUBEADM, DISCOVERY].map(|file| root.join(file)) {
        if is_ours(&path) && !contents.iter().any(|(wanted, ..)| *wanted == path) {
            changed |= files::remove(&path)?;
        }
    }
    Ok(hosts? || changed)
}

/// Prepares the files for a kubelet that rotates its own certificate.
pub fn release(root: &Path, state: &State) -> Result<(), Error> {
    enable_kubelet_rotation(root, state)?;
    let environment = text::environment(state, "--rotate-certificates=true");
    files::ensure(&root.join(ENVIRONMENT), environment.as_bytes(), PUBLIC).map(drop)
}

/// Returns the files that are missing or that something other than the agent has changed.
pub fn stale_files(root: &Path, state: &State) -> Vec<PathBuf> {
    let is_stale = |(path, content, _): &(PathBuf, String, u32)| {
        !std::fs::read(path).is_ok_and(|found| found == content.as_bytes())
    };
    let own = contents(root, state).into_iter().filter(is_stale).map(|(path, ..)| path);
    let all = foreign::edits(root, state).into_iter().map(|(path, _)| path).chain(own);
    all.filter(|_| !state.is_damaged()).collect()
}

/// Backs up the files that other programs wrote, before a first join replaces them.
pub fn keep_earlier_files(root: &Path, state: &State) -> Result<Vec<PathBuf>, Error> {
    let superseded = state.superseded.map(|_| (root.join(CLIENT), String::new(), SECRET));
    let mut kept = Vec::new();
    let edited =
        foreign::edits(root, state).into_iter().map(|(path, _)| (path, String::new(), SECRET));
    for (path, content, _) in edited.chain(contents(root, state)).chain(superseded) {
        let copy = files::with_suffix(&path, ".before-nodeproof");
        if let Some(earlier) = files::read(&path)?
            && earlier != content.as_bytes()
            && !copy.exists()
        {
            files::ensure(&copy, &earlier, SECRET)?;
            kept.push(copy);
        }
    }
    Ok(kept)
}

/// Returns the expiry of the client certificate that the kubelet manages itself, if it has a usable
/// one.
pub fn own_certificate(root: &Path, state: &State) -> Option<Timestamp> {
    let (fingerprint, expires_at) =
        certificate_in_place(root).filter(|_| state.kubelet_renews())?;
    (Some(fingerprint) != state.superseded && expires_at > Timestamp::now()).then_some(expires_at)
}

/// Returns whether the kubelet already has a kubeconfig and an unexpired client certificate.
pub fn is_set_up(root: &Path) -> bool {
    root.join(KUBECONFIG).exists()
        && certificate_in_place(root).is_some_and(|(_, until)| until > Timestamp::now())
}

pub fn certificate_in_place(root: &Path) -> Option<(Fingerprint, Timestamp)> {
    describe(&std::fs::read(root.join(CLIENT)).ok()?)
}

/// Returns the fingerprint and the expiry of the first certificate in `pem`.
pub fn describe(pem: &[u8]) -> Option<(Fingerprint, Timestamp)> {
    let der = CertificateDer::from_pem_slice(pem).ok()?;
    let expiry = x509_parser::parse_x509_certificate(&der).ok()?.1.validity.not_after.timestamp();
    Some((Fingerprint::of(&der), Timestamp::from_second(expiry).ok()?))
}

/// Returns the file that should contain the bootstrap token, or `None` if the token has expired or
/// is not needed. `kubeadm join` runs only once on a machine, so later tokens go into the bootstrap
/// kubeconfig.
pub fn token_file(root: &Path, state: &State) -> Option<&'static str> {
    let is_live = state.grant.bootstrap_token.is_some()
        && Timestamp::now() < state.expires_at()
        && own_certificate(root, state).is_none();
    is_live.then_some(if awaits_kubeadm(root, state) { KUBEADM } else { BOOTSTRAP })
}

/// Returns the path, content and mode of each file. The kubeconfig comes last, so that a systemd
/// unit that waits for it finds the other files in place.
fn contents(root: &Path, state: &State) -> Vec<(PathBuf, String, u32)> {
    let grant = &state.grant;
    let mut files = Vec::new();
    // kubeadm writes the cluster CA file itself, and refuses to start if the file exists.
    if !awaits_kubeadm(root, state) {
        files.push((CLUSTER_CA, grant.cluster_ca.clone(), PUBLIC));
    }
    if let Some(certificate) = &grant.serving_certificate {
        files.push((SERVING_KEY, state.serving_key.clone(), SECRET));
        files.push((SERVING_CERTIFICATE, certificate.clone(), PUBLIC));
    }
    if let Some(certificate) = &grant.client_certificate {
        let user = state.settings.kubelet.plugin.as_deref().map_or(User::File, User::Plugin);
        let kubeconfig = text::kubeconfig(root, state, user);
        files.push((CLIENT, format!("{certificate}{}", state.client_key), SECRET));
        // With rotation on, the kubelet would ignore a renewed file and request a certificate from
        // the cluster itself.
        files.push((ENVIRONMENT, text::environment(state, "--rotate-certificates=false"), PUBLIC));
        files.extend(
            root.join(KOPS_KUBECONFIG)
                .exists()
                .then(|| (KOPS_KUBECONFIG, kubeconfig.clone(), SECRET)),
        );
        files.push((KUBECONFIG, kubeconfig, SECRET));
    }
    if state.kubelet_renews() {
        let flags = format!("--rotate-certificates=true --bootstrap-kubeconfig=/{BOOTSTRAP}");
        files.push((ENVIRONMENT, text::environment(state, &flags), PUBLIC));
        if let Some((token, file)) = grant.bootstrap_token.as_ref().zip(token_file(root, state)) {
            let kubeconfig = text::kubeconfig(root, state, User::Token(token));
            files.push((if file == KUBEADM { DISCOVERY } else { BOOTSTRAP }, kubeconfig, SECRET));
            files.extend(
                (file == KUBEADM)
                    .then(|| (KUBEADM, text::join_configuration(root, state, token), SECRET)),
            );
        }
    }
    files.into_iter().map(|(path, content, mode)| (root.join(path), content, mode)).collect()
}

/// Lets the kubelet rotate its client certificate. A kubelet does so only if the certificate file
/// is a symlink and its kubeconfig refers to that file.
fn enable_kubelet_rotation(root: &Path, state: &State) -> Result<bool, Error> {
    let current = root.join(CLIENT);
    let mut changed = false;
    if let Some(pem) = files::read(&current)?.filter(|_| !current.is_symlink()) {
        files::ensure(&current.with_file_name(RELEASED_CLIENT), &pem, SECRET)?;
        files::link(&current, Path::new(RELEASED_CLIENT))?;
        changed = true;
    }
    for kubeconfig in [KUBECONFIG, KOPS_KUBECONFIG]
        .map(|file| root.join(file))
        .into_iter()
        .filter(|path| is_ours(path))
    {
        changed |= files::ensure(
            &kubeconfig,
            text::kubeconfig(root, state, User::File).as_bytes(),
            SECRET,
        )?;
    }
    Ok(changed)
}

fn awaits_kubeadm(root: &Path, state: &State) -> bool {
    state.settings.kubelet.kubeadm
        && state.grant.bootstrap_token.is_some()
        && !root.join(KUBECONFIG).exists()
}

fn is_ours(path: &Path) -> bool {
    std::fs::read(path).is_ok_and(|found| found.starts_with(HEADER.as_bytes()))
}
