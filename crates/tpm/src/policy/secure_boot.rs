//! Checks PCR 7, which measures the Secure Boot configuration and the authorities that verified the
//! boot. Every digest in this PCR is the hash of its event's data, so each event must parse as its
//! stated type, and none is skipped.

use std::collections::{BTreeMap, BTreeSet};

use super::{Boot, Measured};
use crate::eventlog::{ACTION, SEPARATOR, VARIABLE_AUTHORITY, VARIABLE_CONFIG, Variable};
use crate::{Result, Sha256, ensure, error};

const PCR: u8 = 7;
/// Any other action, such as `UEFI Debug Mode`, means that the firmware cannot be trusted.
const HARMLESS_ACTION: &[u8] = b"DMA Protection Disabled";

#[derive(Default)]
pub(super) struct SecureBoot<'a> {
    settings: BTreeMap<String, &'a [u8]>,
    /// Each authority is identified by the hash of its certificate or, if it has none, of the entry
    /// that was used.
    pub authorities: Vec<(Sha256, Measured<'a>)>,
    has_separator: bool,
}

impl<'a> SecureBoot<'a> {
    pub fn read(boot: &'a Boot) -> Result<Self> {
        let mut state = Self::default();
        for measured in boot.measured(PCR)? {
            let place = measured.place();
            state.add_event(measured).map_err(|problem| error!("{place} {problem}"))?;
        }
        ensure!(
            state.has_separator,
            "PCR {PCR} has no separator, so what the firmware measured cannot be told from the rest"
        );
        Ok(state)
    }

    pub fn check(&self, allowed: Option<&BTreeSet<Sha256>>) -> Result<()> {
        let setting = |name: &str| self.settings.get(name).copied().unwrap_or_default();
        ensure!(setting("SecureBoot") == [1], "in PCR {PCR}, Secure Boot is off");
        for name in ["PK", "KEK", "db"] {
            ensure!(
                !setting(name).is_empty(),
                "in PCR {PCR}, Secure Boot has no {name}, so it checks nothing"
            );
        }
        ensure!(
            !self.authorities.is_empty(),
            "in PCR {PCR}, Secure Boot is on but no authority verified what booted"
        );
        for (id, used) in &self.authorities {
            let hint = used.hint().unwrap_or_default();
            ensure!(
                allowed.is_none_or(|allowed| allowed.contains(id)),
                "{} (\"{hint}\", {id}) is not among the policy's authorities",
                used.place()
            );
        }
        Ok(())
    }

    fn add_event(&mut self, measured: Measured<'a>) -> Result<()> {
        let (kind, logged) = (measured.event.kind, measured.event.data);
        // Old versions of shim log one byte more than they hash.
        let shorter =
            logged.split_last().map(|(_, shorter)| shorter).filter(|_| kind == VARIABLE_AUTHORITY);
        let data =
            [Some(logged), shorter].into_iter().flatten().find(|data| measured.is_digest_of(data));
        let data = data.ok_or_else(|| error!("has other data than was measured"))?;

        match (kind, Variable::parse(data)) {
            (SEPARATOR, _) if measured.is_separator() => {
                ensure!(!self.has_separator, "is a second separator");
                self.has_separator = true;
            }
            (ACTION, _) => ensure!(
                data == HARMLESS_ACTION,
                "is the action \"{}\"",
                measured.hint().unwrap_or_default()
            ),
            (VARIABLE_CONFIG, Some(variable)) if variable.is_secure_boot_setting() => {
                ensure!(
                    !self.has_separator,
                    "sets {} after the firmware had finished",
                    variable.name
                );
                ensure!(
                    self.settings.insert(variable.name.clone(), variable.value).is_none(),
                    "sets {} again",
                    variable.name
                );
            }
            (VARIABLE_AUTHORITY, Some(variable)) if variable.is_shim_setting() => {}
            (VARIABLE_AUTHORITY, Some(variable))
                if !variable.is_secure_boot_setting() || variable.name == "db" =>
            {
                ensure!(
                    !variable.disables_shim_validation(),
                    "says that shim checks no signatures"
                );
                let id = Sha256::of(variable.certificate().map_or(variable.value, |(der, _)| der));
                self.authorities.push((id, measured));
            }
            _ => {
                return Err(error!(
                    "is not what its type {} says, or has no place there",
                    measured.event.type_name()
                ));
            }
        }
        Ok(())
    }
}
