//! Builds a group's TPM rules and reads the files that they refer to.

use std::path::Path;
use std::time::Duration;

use nodeproof_decision::{Consequence, ContinuousRules, TpmNeed, TpmRules, Trust};
use nodeproof_system::Error;
use nodeproof_tpm::{Policy, Roots, ima};

use crate::file::Continuous;
use crate::file::Group;
use crate::yaml::line_of;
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
    if let Some(at) = group.waive_callback.as_ref().filter(|is| is.value) {
        if need != TpmNeed::Required {
            return Err(source.error(
                at,
                "with no callback, only a TPM can identify a machine. Set `tpm: required`",
            ));
        }
        rules.waives_callback = true;
    }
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
    let section = group.continuous.as_ref().map(line_of).or(group.ima.as_ref().map(line_of));
    match (need, section) {
        (TpmNeed::Off, Some(line)) => Err(source.error_on(line, needs_a_tpm)),
        (TpmNeed::Off, None) => Ok(rules),
        _ => Ok(TpmRules { continuous: continuous(source, group, files)?, ..rules }),
    }
}

fn continuous(
    source: &Source,
    group: &Group,
    files: Files,
) -> Result<Option<ContinuousRules>, Error> {
    let defaults = Continuous::default();
    let typed = group.continuous.as_ref().map_or(&defaults, |section| &section.value);
    if typed.enabled == Some(false) {
        return group.ima.as_ref().map_or(Ok(None), |at| {
            Err(source.error(at, "`ima` needs continuous attestation. Remove `enabled: false`"))
        });
    }
    let interval = source
        .duration("interval", &typed.interval, Duration::from_secs(1)..=Duration::from_hours(1))?
        .unwrap_or(Duration::from_secs(30));
    let stale_after = source.duration(
        "stale_after",
        &typed.stale_after,
        3 * interval..=Duration::from_hours(24),
    )?;
    if let Some(at) = typed.max_affected_percent.as_ref().filter(|percent| percent.value > 100) {
        return Err(source.error(at, "max_affected_percent is at most 100"));
    }
    let (ima_policy, ima_trial_policy) = ima_policies(source, group, files)?;
    Ok(Some(ContinuousRules {
        interval,
        stale_after: stale_after.unwrap_or(Duration::from_mins(2).max(3 * interval)),
        on_stale: typed.on_stale.unwrap_or(Consequence::Taint),
        on_bad: typed.on_bad.unwrap_or(Consequence::Taint),
        max_affected: typed.max_affected_percent.as_ref().map_or(10, |percent| percent.value),
        ima_policy,
        ima_trial_policy,
    }))
}

fn ima_policies(
    source: &Source,
    group: &Group,
    files: Files,
) -> Result<(Option<ima::Policy>, Option<ima::Policy>), Error> {
    let Some(at @ Spanned { value: typed, .. }) = &group.ima else { return Ok((None, None)) };
    let read = |path: &Option<std::path::PathBuf>| {
        path.as_ref()
            .filter(|_| files == Files::Read)
            .map(|path| ima_policy(&source.resolve(path)))
            .transpose()
    };
    let both = match &group.object {
        Some(own) => (own.ima_policy.clone(), own.ima_trial_policy.clone()),
        None => (read(&typed.policy)?, read(&typed.trial_policy)?),
    };
    match &both {
(None, None) if typed.policy.is_none() && typed.trial_policy.is_none() => Err(source.error(at, "`ima` is empty. Give it a policy, or remove it")),
(Some(policy), _) if policy.allows_nothing() => Err(source.error(at, "the IMA policy allows no file. Give it digests or signed_by, or make it the trial_policy")),
_ => Ok(both) }
}

pub fn ima_policy(path: &Path) -> Result<ima::Policy, Error> {
    Source::read(path)?
        .parse::<ima::Rules>()?
        .try_into()
        .map_err(|problem| Error::file(path, problem))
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
