//! The paths of all files that the config refers to. One path may not serve two purposes.

use std::path::{Component, Path, PathBuf};

use nodeproof_audit::Signer;
use nodeproof_system::Error;

use crate::file::InventoryCommand;
use crate::file::{File, Group};
use crate::tpm::Files;
use crate::yaml::{PathOr, Source, Spanned};
use crate::{DAY, MINUTE, SECOND, inventory};

pub struct Paths {
    pub join_ca: CaFiles,
    pub cluster_ca: CaFiles,
    /// This is set only if a group takes its machines from the inventory.
    pub inventory: Option<PathBuf>,
    /// With this, `inventory` is where the verifier keeps the program's last good output.
    pub inventory_command: Option<inventory::Command>,
    pub ledger: PathBuf,
    /// This directory holds the state files that have no config key of their own.
    pub state: PathBuf,
    /// This is the audit log's directory.
    pub audit: PathBuf,
    pub audit_key: PathBuf,
}

pub struct CaFiles {
    pub cert: PathBuf,
    pub key: PathBuf,
}

impl Paths {
    pub(super) fn new(source: &Source, file: &File, files: Files) -> Result<Self, Error> {
        let mut taken = UsedPaths { source, paths: vec![("the config", real(&source.path))] };
        let state = file.state_dir.clone().unwrap_or_default();
        let has_inventory = match file.has_resources() {
            true => file.inventory.is_some(),
            false => file.groups().iter().any(Group::uses_inventory),
        };
        let usual = source.resolve("inventory.yaml".as_ref());
        if file.has_resources() && !has_inventory && files == Files::Read && usual.exists() {
            let problem = "with `kubernetes.resources`, this file is not read by default, so its machines would be removed. \
                Add `inventory: inventory.yaml` to the config, or move the file away";
            return Err(Error::file(&usual, problem));
        }
        if let (Some(unused), false) = (&file.inventory, has_inventory) {
            let problem = "no group uses the inventory. Add a group with only a name, or remove \
                           this key";
            return Err(source.error(unused, problem));
        }
        let (given, usual, inventory_command) = match &file.inventory {
            Some(Spanned { value: PathOr::Section(section), .. }) => {
                (None, state.join("inventory/output"), Some(command(source, section)?))
            }
            Some(Spanned { value: PathOr::Path(path), line }) => {
                (Some(Spanned { value: path.clone(), line: *line }), usual, None)
            }
            None => (None, "inventory.yaml".into(), None),
        };
        let inventory = || taken.take("inventory", &given, usual);
        let inventory = has_inventory.then(inventory).transpose()?;
        let (directory, key) = match &file.audit {
            Some(Spanned { value: PathOr::Section(audit), .. }) => {
                (audit.dir.clone(), audit.key.clone())
            }
            Some(Spanned { value: PathOr::Path(path), line }) => {
                (Some(Spanned { value: path.clone(), line: *line }), None)
            }
            None => (None, None),
        };
        let ledger =
            source.resolve(file.ledger.as_ref().map_or("ledger.db".as_ref(), |given| &given.value));
        let paths = Self {
            state: match &file.state_dir {
                Some(directory) => source.resolve(directory),
                None => ledger.parent().unwrap_or(&ledger).into(),
            },
            inventory,
            inventory_command,
            join_ca: taken.take_ca(
                "join_ca",
                [&file.join_ca.cert, &file.join_ca.key],
                "join-ca",
            )?,
            cluster_ca: taken.take_ca(
                "cluster_ca",
                [&file.cluster_ca.cert, &file.cluster_ca.key],
                "cluster-ca",
            )?,
            ledger: taken.take("ledger", &file.ledger, state.join("ledger.db"))?,
            audit: taken.take("audit", &directory, state.join("audit"))?,
            audit_key: taken.take("audit.key", &key, state.join("audit.key"))?,
        };
        taken.take(
            "the audit log's public key",
            &None,
            real(&Signer::public_path(&paths.audit_key)),
        )?;
        // Access to the audit log must not also give access to its signing key.
        match key
            .as_ref()
            .or(directory.as_ref())
            .filter(|_| real(&paths.audit_key).starts_with(real(&paths.audit)))
        {
            Some(at) => {
                Err(source.error(at, "audit.key is inside the log's directory. Keep the two apart"))
            }
            None => Ok(paths),
        }
    }
}

fn command(source: &Source, typed: &InventoryCommand) -> Result<inventory::Command, Error> {
    let Some((program, arguments)) = typed.command.value.split_first() else {
        return Err(source.error(&typed.command, "write the command as [PROGRAM, ARGUMENT, ...]"));
    };
    let directory = real(&source.resolve(".".as_ref()));
    Ok(inventory::Command {
        program: if program.contains('/') { directory.join(program) } else { program.into() },
        arguments: arguments.into(),
        directory,
        interval: source
            .duration("inventory.interval", &typed.interval, SECOND * 10..=DAY)?
            .unwrap_or(MINUTE),
        timeout: source
            .duration("inventory.timeout", &typed.timeout, SECOND..=MINUTE * 10)?
            .unwrap_or(MINUTE),
    })
}

/// Returns the config file, and the public files that are read along with it.
pub(super) fn of_policy(source: &Source, file: &File) -> Vec<PathBuf> {
    let mut named = Vec::new();
    for group in file.groups().iter().filter(|group| group.object.is_none()) {
        named.extend(
            group
                .boot
                .iter()
                .flat_map(|boot| boot.value.policy.iter().chain(&boot.value.trial_policy)),
        );
        named.extend(
            group.ima.iter().flat_map(|ima| ima.value.policy.iter().chain(&ima.value.trial_policy)),
        );
        named.extend(group.endorsement.iter().flat_map(|endorsement| &endorsement.value.roots));
    }
    named.extend(
        file.aws.iter().flat_map(|scope| &scope.identity_certificate).map(|path| &path.value),
    );
    [source.path.to_path_buf()]
        .into_iter()
        .chain(named.into_iter().map(|path| source.resolve(path)))
        .collect()
}

struct UsedPaths<'a> {
    source: &'a Source,
    paths: Vec<(&'static str, PathBuf)>,
}

impl UsedPaths<'_> {
    /// One PEM file may hold both the certificate and the key of one CA.
    fn take_ca(
        &mut self,
        purpose: &'static str,
        [cert, key]: [&Option<Spanned<PathBuf>>; 2],
        stem: &str,
    ) -> Result<CaFiles, Error> {
        Ok(CaFiles {
            cert: self.take(purpose, cert, format!("{stem}.crt").into())?,
            key: self.take(purpose, key, format!("{stem}.key").into())?,
        })
    }

    fn take(
        &mut self,
        purpose: &'static str,
        given: &Option<Spanned<PathBuf>>,
        default: PathBuf,
    ) -> Result<PathBuf, Error> {
        let path = self.source.resolve(given.as_ref().map_or(&default, |given| &given.value));
        let real = real(&path);
        let clash = self.paths.iter().find(|(other, taken)| *other != purpose && *taken == real);
        if let Some((other, _)) = clash {
            let problem =
                format!("{other} and {purpose} are both {}. Give each its own", path.display());
            return Err(match given {
                Some(at) => self.source.error(at, problem),
                None => Error::file(&self.source.path, problem),
            });
        }
        self.paths.push((purpose, real));
        Ok(path)
    }
}

/// Resolves symlinks and `..`, even if the last components of the path do not exist yet.
fn real(path: &Path) -> PathBuf {
    let mut real = std::env::current_dir().unwrap_or_default();
    for part in path.components() {
        match part {
            Component::ParentDir => drop(real.pop()),
            Component::CurDir => {}
            part => real.push(part),
        }
        real = real.canonicalize().unwrap_or(real);
    }
    real
}
