//! Derives one policy from machines that are known to be good. It prefers rules about events to raw PCR
//! values, which change with every firmware update.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use regex_lite::{Regex, escape};

use super::command_line::{
    LoaderText, PCRS, digests_in_pcr_9, is_kernel_command_line, strip_load_command,
};
use super::secure_boot::SecureBoot;
use super::{APPLICATIONS, Boot, FILES, FORMAT_VERSION, Measured, Policy, Rules, signed};
use crate::{Result, Sha256, SigningKey, ensure, error};

/// The forms of the IDs that differ from disk to disk: a UUID, a machine ID, an MBR partition and a FAT serial.
const IDS: [&str; 4] = [
    "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "[0-9a-f]{32}",
    "[0-9a-f]{8}-[0-9a-f]{2}",
    "[0-9A-F]{4}-[0-9A-F]{4}",
];
static ANY_ID: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(&format!(r"\b(?:({}))\b", IDS.join(")|("))).expect("these are regular expressions")
});

#[derive(Default)]
pub struct Learned {
    pub rules: Rules,
    /// The log's description of each digest, as one printable line.
    pub hints: BTreeMap<Sha256, String>,
    /// The rules that are left out, and why.
    pub notes: Vec<String>,
}

/// What one boot's loader measured into PCRs 8 and 12.
#[derive(Default)]
struct Loader<'a> {
    lines: BTreeSet<String>,
    commands: BTreeSet<String>,
    others: Vec<Measured<'a>>,
}

impl Learned {
    /// Derives a policy that all of `boots` pass. It also requires the raw values of `fixed_pcrs`. With
    /// `signed_by`, it allows any image that those keys have signed instead of listing images.
    pub fn from_boots(
        boots: &[Boot],
        fixed_pcrs: &[u8],
        signed_by: Vec<SigningKey>,
    ) -> Result<Self> {
        check_alike(boots)?;
        let mut learned = Self::default();
        learned.rules.version = Some(FORMAT_VERSION);
        learned.secure_boot(boots);
        let gaps = match signed_by.is_empty() {
            true => learned.images(boots, fixed_pcrs)?,
            false => learned.signed(boots, signed_by).map(|()| Vec::new())?,
        };
        let indices = [fixed_pcrs, &gaps].concat();
        let values = each(boots, |boot| {
            indices.iter().map(|&index| Ok((index, boot.settled(index)?))).collect()
        })?;
        learned.rules.pcrs = (!indices.is_empty()).then(|| distinct(values));

        let policy = Policy::new(learned.rules.clone())?;
        boots.iter().try_for_each(|boot| policy.check(boot))?;
        Ok(learned)
    }

    fn secure_boot(&mut self, boots: &[Boot]) {
        let states = each(boots, |boot| {
            SecureBoot::read(boot).and_then(|state| state.check(None).map(|()| state))
        });
        if let Some(states) = self.ok_or_note("secure_boot", states) {
            self.rules.secure_boot = true;
            self.rules.authorities = Some(self.digests(
                states.iter().flat_map(|state| &state.authorities).map(|(id, used)| (*id, used)),
            ));
        }
    }

    fn signed(&mut self, boots: &[Boot], keys: Vec<SigningKey>) -> Result<()> {
        self.rules.signed_by = Some(keys);
        for index in signed::ADDITIONS {
            let added = each(boots, |boot| boot.measured(index))?;
            let digests = self.digests(
                added
                    .iter()
                    .flatten()
                    .filter(|one| !one.is_separator())
                    .map(|one| (one.digest, one)),
            );
            self.rules.loader_events.extend(digests);
        }
        Ok(())
    }

    /// Learns `applications`, `command_line` and `files`. They depend on each other, so it returns the PCRs
    /// whose raw values must take the place of a rule that is left out.
    fn images(&mut self, boots: &[Boot], fixed_pcrs: &[u8]) -> Result<Vec<u8>> {
        let chains = each(boots, |boot| boot.images(APPLICATIONS));
        if let (Err(problem), []) = (&chains, fixed_pcrs) {
            return Err(error!("{problem}. With no log, only --pcrs can make a policy"));
        }
        if let Some(chains) = self.ok_or_note("applications", chains) {
            self.digests(chains.iter().flatten().map(|image| (image.digest, image)));
            self.rules.applications = Some(distinct(
                chains.iter().map(|chain| chain.iter().map(|image| image.digest).collect()),
            ));
        }
        let loaders =
            self.ok_or_note("command_line", each(boots, Loader::read)).unwrap_or_default();
        self.command_line(&loaders);
        if let Some(files) = self.ok_or_note(
            "files, which checks a loader's initrd,",
            each(boots, |boot| boot.images(FILES)),
        ) {
            let lines = digests_in_pcr_9(&Vec::from_iter(
                loaders.into_iter().flat_map(|loader| loader.lines),
            ));
            self.files(&files, &lines);
        }

        let Rules { applications, files, command_line, .. } = &self.rules;
        if applications.is_none() && files.is_none() && command_line.is_none() {
            return Ok(Vec::new());
        }
        Ok(applications
            .is_none()
            .then_some(APPLICATIONS)
            .into_iter()
            .chain(PCRS.into_iter().filter(|_| command_line.is_none()))
            .collect())
    }

    fn command_line(&mut self, loaders: &[Loader]) {
        let (lines, patterns) =
            generalize(&Vec::from_iter(loaders.iter().map(|loader| &loader.lines)));
        self.rules.command_line = lines
            .iter()
            .map(|line| escape(line))
            .chain(patterns)
            .reduce(|all, next| format!("{all}|{next}"));
        (self.rules.grub_commands, self.rules.grub_patterns) =
            generalize(&Vec::from_iter(loaders.iter().map(|loader| &loader.commands)));
        self.rules.loader_events = self.digests(
            loaders.iter().flat_map(|loader| &loader.others).map(|other| (other.digest, other)),
        );
    }

    fn files(&mut self, each_boot: &[Vec<Measured>], command_lines: &BTreeSet<Sha256>) {
        let own = Vec::from_iter(each_boot.iter().map(|files| {
            self.digests(
                files
                    .iter()
                    .filter(|file| !command_lines.contains(&file.digest))
                    .map(|file| (file.digest, file)),
            )
        }));
        let all = BTreeSet::from_iter(own.iter().flatten().copied());
        if own.iter().any(|files| *files != all) {
            self.notes.push("the machines read different files. Each is listed, so learn again for a machine with an initrd or a grub.cfg of its own".into());
        }
        // A list may not be empty, and the rule must stay, or it would allow any initrd.
        self.rules.files = Some(if all.is_empty() { [Sha256::of(b"")].into() } else { all });
    }

    fn digests<'a>(
        &mut self,
        found: impl Iterator<Item = (Sha256, &'a Measured<'a>)>,
    ) -> BTreeSet<Sha256> {
        let keep_hint = |(digest, measured): (Sha256, &Measured)| {
            self.hints.extend(measured.hint().map(|hint| (digest, hint)));
            digest
        };
        found.map(keep_hint).collect()
    }

    fn ok_or_note<T>(&mut self, key: &str, result: Result<T>) -> Option<T> {
        result.inspect_err(|problem| self.notes.push(format!("{key} is left out: {problem}"))).ok()
    }
}

impl<'a> Loader<'a> {
    fn read(boot: &'a Boot) -> Result<Self> {
        let mut loader = Self::default();
        for index in PCRS {
            for measured in
                boot.measured(index)?.into_iter().filter(|measured| !measured.is_separator())
            {
                match measured.loader_text() {
                    Some(LoaderText::ByGrub(text)) if is_kernel_command_line(&text) => {
                        _ = loader.lines.insert(strip_load_command(&text).to_owned())
                    }
                    Some(LoaderText::ByGrub(text)) => _ = loader.commands.insert(text),
                    Some(LoaderText::BySystemd(text)) => _ = loader.lines.insert(text),
                    None => loader.others.push(measured),
                }
            }
        }
        ensure!(
            !loader.lines.is_empty(),
            "no boot loader measured one; the pcrs rule requires that none does"
        );
        Ok(loader)
    }
}

/// Fails if a rule could be learned from only some of the boots. It would be left out for all of them.
fn check_alike(boots: &[Boot]) -> Result<()> {
    ensure!(!boots.is_empty(), "there is no boot to learn from");
    let traits = |boot: &Boot| {
        [
            ("use Secure Boot", SecureBoot::read(boot).and_then(|state| state.check(None)).is_ok()),
            ("have an event log of their boot loaders", boot.images(APPLICATIONS).is_ok()),
            ("measure their initrd", boot.images(FILES).is_ok()),
            ("have a loader that measures the command line", Loader::read(boot).is_ok()),
        ]
    };
    let first = traits(&boots[0]);
    match boots.iter().flat_map(traits).find(|one| !first.contains(one)) {
        Some((what, _)) => Err(error!(
            "only some of these machines {what}, so one policy would be too weak for them. Give each kind a group of its own"
        )),
        None => Ok(()),
    }
}

fn each<'a, 'log, T>(
    boots: &'a [Boot<'log>],
    read: impl Fn(&'a Boot<'log>) -> Result<T>,
) -> Result<Vec<T>> {
    boots.iter().map(read).collect()
}

fn distinct<T: Ord>(all: impl IntoIterator<Item = T>) -> Vec<T> {
    BTreeSet::from_iter(all).into_iter().collect()
}

/// Returns the texts to allow as they are, and patterns for those that differ between machines only in
/// their IDs. An ID that is the same everywhere stays as it is.
fn generalize(each_boot: &[&BTreeSet<String>]) -> (BTreeSet<String>, Vec<String>) {
    let all = BTreeSet::from_iter(each_boot.iter().copied().flatten());
    let (common, varying): (Vec<_>, Vec<_>) =
        all.into_iter().partition(|text| each_boot.iter().all(|texts| texts.contains(*text)));
    let mut by_shape = BTreeMap::<_, Vec<_>>::new();
    for text in varying {
        by_shape.entry(pattern(text, |_, _| true)).or_default().push(text);
    }
    let (mut texts, mut patterns) = (BTreeSet::from_iter(common.into_iter().cloned()), Vec::new());
    for alike in by_shape.into_values() {
        let differs = |place, id: &str| {
            alike.iter().any(|other| {
                ANY_ID.find_iter(other).nth(place).is_none_or(|own| own.as_str() != id)
            })
        };
        match alike[..] {
            [only] => _ = texts.insert(only.clone()),
            _ => patterns.push(pattern(alike[0], differs)),
        }
    }
    (texts, patterns)
}

/// Returns a pattern for `text`, in which each ID that `is_open` selects may be any ID of its form.
fn pattern(text: &str, is_open: impl Fn(usize, &str) -> bool) -> String {
    let (mut pattern, mut done) = (String::new(), 0);
    for (place, found) in ANY_ID.captures_iter(text).enumerate() {
        let id = IDS.iter().zip(found.iter().skip(1)).find_map(|(form, id)| Some((form, id?)));
        if let Some((form, id)) = id.filter(|(_, id)| is_open(place, id.as_str())) {
            pattern += &(escape(&text[done..id.start()]) + form);
            done = id.end();
        }
    }
    pattern + &escape(&text[done..])
}
