//! Derives a policy from one machine that is known to be good. It prefers rules about events to raw
//! PCR values, which change with every firmware update.

use std::collections::{BTreeMap, BTreeSet};

use super::command_line::{LoaderText, PCRS, strip_load_command};
use super::secure_boot::SecureBoot;
use super::{APPLICATIONS, Boot, FILES, FORMAT_VERSION, Measured, Policy, Rules};
use crate::{Result, Sha256, ensure, error};

#[derive(Default)]
pub struct Learned {
    pub rules: Rules,
    /// The log's description of each digest, as one printable line.
    pub hints: BTreeMap<Sha256, String>,
    /// The rules that are left out, and why.
    pub notes: Vec<String>,
}

impl Boot<'_> {
    /// Derives a policy from this boot. The policy also requires the raw values of the PCRs in
    /// `fixed_pcrs`.
    pub fn learn(&self, fixed_pcrs: &[u8]) -> Result<Learned> {
        let mut learned = Learned::default();
        learned.rules.version = Some(FORMAT_VERSION);
        let pcr_entry = |&index: &u8| Ok((index, self.value(index)?));
        let mut values = fixed_pcrs.iter().map(pcr_entry).collect::<Result<BTreeMap<_, _>>>()?;

        let state = SecureBoot::read(self).and_then(|state| state.check(None).map(|()| state));
        if let Some(state) = learned.ok_or_note("secure_boot", state) {
            learned.rules.secure_boot = true;
            learned.rules.authorities =
                Some(learned.digests(state.authorities.iter().map(|(id, used)| (*id, used))));
        }
        let images = self.images(APPLICATIONS);
        if let (Err(problem), []) = (&images, fixed_pcrs) {
            return Err(error!("{problem}. With no log, only --pcrs can make a policy"));
        }
        if let Some(images) = learned.ok_or_note("applications", images) {
            learned.digests(images.iter().map(|image| (image.digest, image)));
            learned.rules.applications =
                Some(vec![images.iter().map(|image| image.digest).collect()]);
        }
        let key = "files, which checks a loader's initrd,";
        if let Some(files) = learned.ok_or_note(key, self.images(FILES)) {
            learned.rules.files =
                Some(learned.digests(files.iter().map(|file| (file.digest, file))));
        }
        let loader = learned.command_line(self);
        learned.ok_or_note("command_line", loader);

        // The rules `applications`, `files` and `command_line` depend on each other. If
        // `applications` or `command_line` is left out, raw PCR values take its place.
        let Rules { applications, files, command_line, .. } = &learned.rules;
        if applications.is_some() || files.is_some() || command_line.is_some() {
            let mut gaps = Vec::from_iter(applications.is_none().then_some(APPLICATIONS));
            gaps.extend(PCRS.into_iter().filter(|_| command_line.is_none()));
            values.extend(gaps.iter().map(pcr_entry).collect::<Result<Vec<_>>>()?);
        }
        learned.rules.pcrs = (!values.is_empty()).then(|| vec![values]);

        Policy::new(learned.rules.clone())?.check(self)?;
        Ok(learned)
    }
}

impl Learned {
    fn command_line(&mut self, boot: &Boot) -> Result<()> {
        let events: Vec<_> = PCRS
            .into_iter()
            .map(|index| boot.measured(index))
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .flatten()
            .collect();
        let (mut lines, mut commands, mut others) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
        for measured in events.iter().filter(|measured| !measured.is_separator()) {
            match measured.loader_text() {
                // A kernel's command line starts with the kernel's path, and no GRUB command starts
                // with a path.
                Some(LoaderText::ByGrub(text))
                    if strip_load_command(&text).starts_with(['/', '(']) =>
                {
                    _ = lines.insert(strip_load_command(&text).to_owned())
                }
                Some(LoaderText::ByGrub(text)) => _ = commands.insert(text),
                Some(LoaderText::BySystemd(text)) => _ = lines.insert(text),
                None => others.push((measured.digest, measured)),
            }
        }
        ensure!(
            !lines.is_empty(),
            "no boot loader measured one; the pcrs rule requires that none does"
        );
        self.rules.command_line =
            Some(lines.iter().map(|line| regex_lite::escape(line)).collect::<Vec<_>>().join("|"));
        self.rules.grub_commands = commands;
        self.rules.loader_events = self.digests(others.into_iter());
        Ok(())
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
