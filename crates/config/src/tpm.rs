//! Builds a group's TPM rules and reads the files that they refer to.

use std::path::Path;

use nodeproof_decision::{TpmNeed, TpmRules, Trust};
use nodeproof_system::Error;
use nodeproof_tpm::{Policy, Roots};

use crate::file::Group;
use crate::yaml::{Source, Spanned};

/// Which of the files that a config names are read.
#[derive(Clone, Copy, PartialEq)]
pub enum Files {
    Read,
    /// All but boot policies and manufacturers' roots, so that a broken one cannot block a revocation.
    Skipped,
    /// None, because the config is from another host.
    Absent,
}

pub(super) fn rules(
    source: &Source,
    group: &Group,
    has_enforcer: bool,
    cloud_has_keys: bool,
    files: Files,
) -> Result<TpmRules, Error> {
    let need = group.tpm.unwrap_or_default();
    let trusts =
        if cloud_has_keys && need != TpmNeed::Off { vec![Trust::Cloud] } else { Vec::new() };
    let mut rules = TpmRules { need, trusts, ..TpmRules::default() };
    let needs_a_tpm = "this section has no effect with `tpm: off`. Set tpm to optional or required";

    if let Some(at @ Spanned { value: typed, .. }) = &group.endorsement {
        if need == TpmNeed::Off {
            return Err(source.error(at, needs_a_tpm));
        }
        rules.trusts = typed.trust.clone().unwrap_or(rules.trusts);
        rules.holds_identity = typed.holds_identity_key == Some(true);
        if rules.trusts.contains(&Trust::Cloud) && !cloud_has_keys {
            return Err(source.error(
                at,
                "this group's provider reports no endorsement keys. Remove `cloud` from trust",
            ));
        }
        if rules.trusts.contains(&Trust::Manufacturer) != typed.roots.is_some() {
            return Err(
                source.error(at, "set both `roots` and `manufacturer` in trust, or neither")
            );
        }
        if let (Some(pem), Some(_)) = (&typed.roots, &group.object) {
            let all = crate::certificates::certificates_in(
                "endorsement.roots".as_ref(),
                pem.as_os_str().as_encoded_bytes(),
            )?;
            let roots = Roots::new(
                all.iter().map(|der| der.to_vec()).collect(),
                typed.allow_expired == Some(true),
            );
            rules.roots = roots.map_err(|problem| source.error(at, problem))?;
        } else if let (Some(path), Files::Read) = (&typed.roots, files) {
            let roots = roots(&source.resolve(path), typed.allow_expired == Some(true));
            rules.roots = roots.map_err(|error| source.error(at, error))?;
        }
    }
    if let Some(at @ Spanned { value: typed, .. }) = &group.boot {
        if need == TpmNeed::Off {
            return Err(source.error(at, needs_a_tpm));
        }
        rules.drops_certificates = typed.drop_certificates == Some(true);
        let inline =
            group.object.as_ref().map(|own| (own.policy.clone(), own.trial_policy.clone()));
        let has_inline = matches!(inline, Some((Some(_), _) | (_, Some(_))));
        if typed.policy.is_none()
            && typed.trial_policy.is_none()
            && typed.drop_certificates.is_none()
            && !has_inline
        {
            return Err(source.error(at, "`boot` is empty. Give it a policy, or remove it"));
        }
        if rules.drops_certificates && !has_enforcer {
            return Err(
                source.error(at, "drop_certificates has no effect without a `kubernetes` section")
            );
        }
        let read = |path: &Option<std::path::PathBuf>| {
            path.as_ref()
                .filter(|_| files == Files::Read)
                .map(|path| policy(&source.resolve(path)))
                .transpose()
        };
        (rules.policy, rules.trial_policy) = match inline {
            Some(policies) => policies,
            None => (read(&typed.policy)?, read(&typed.trial_policy)?),
        };
    }
    Ok(rules)
}

pub fn policy(path: &Path) -> Result<Policy, Error> {
    Policy::new(Source::read(path)?.parse()?).map_err(|problem| Error::file(path, problem))
}

/// Reads TPM manufacturers' certificates from a PEM or DER file.
pub fn roots(path: &Path, allows_expired: bool) -> Result<Roots, Error> {
    Roots::new(certificates(path)?, allows_expired).map_err(|problem| Error::file(path, problem))
}

pub fn certificates(path: &Path) -> Result<Vec<Vec<u8>>, Error> {
    match crate::certificates::read_certificates(path) {
        Ok(all) => Ok(all.into_iter().map(|der| der.to_vec()).collect()),
        // The file may be a certificate as a TPM stores it, with a header or padding.
        Err(error) => {
            let stored = std::fs::read(path)
                .ok()
                .filter(|bytes| nodeproof_tpm::certified_key(bytes).is_ok());
            stored.map(|one| vec![one]).ok_or(error)
        }
    }
}
