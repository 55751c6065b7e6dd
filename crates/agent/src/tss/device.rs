//! Connects to a TPM and wraps its basic commands.
//!
//! The agent never causes a failed authorization that counts towards the TPM's dictionary-attack
//! lockout. The hierarchies are exempt from the lockout, an NV index is read with its own
//! authorization only if it has `noDA`, and the agent's keys have `noDA`. The TCG's high-range
//! endorsement keys lack `noDA`, but their password is empty.

use std::fmt::Display;
use std::path::Path;
use std::time::Duration;

use nodeproof_agent::Error;
use nodeproof_agent::tpm::TpmSettings;
use nodeproof_protocol::Bytes;
use tss_esapi::constants::response_code::Tss2ResponseCodeKind as Code;
use tss_esapi::constants::{CapabilityType, PropertyTag};
use tss_esapi::handles::{KeyHandle, NvIndexHandle, ObjectHandle, TpmHandle};
use tss_esapi::interface_types::algorithm::HashingAlgorithm;
use tss_esapi::interface_types::resource_handles::{Hierarchy, NvAuth};
use tss_esapi::interface_types::session_handles::AuthSession;
use tss_esapi::structures::{CapabilityData, PcrSelectionList, PcrSlot, Public};
use tss_esapi::traits::Marshall;
use tss_esapi::{Context, TctiNameConf};

/// The resource manager is preferred, because it lets other programs share the TPM and cleans up
/// after a crash.
const DEVICES: [&str; 2] = ["/dev/tpmrm0", "/dev/tpm0"];
const VERSION: &str = "/sys/class/tpm/tpm0/tpm_version_major";
const TOO_OLD: &str =
    "this is a TPM 1.2, and nodeproof needs 2.0. The firmware's set-up may be able to switch it";
/// The pause doubles after each try, so the tries take five seconds in total.
const TRIES: u32 = 10;
const FIRST_PAUSE: Duration = Duration::from_millis(10);

pub struct Device {
    context: Context,
    nv_chunk: u16,
}

pub struct Loaded {
    pub handle: KeyHandle,
    /// The key's public area is encoded as a TPMT_PUBLIC.
    pub public: Bytes,
}

impl Device {
    pub fn open(settings: &TpmSettings) -> Result<Self, Error> {
        let name = match &settings.device {
            Some(name) => name,
            None if std::fs::read(VERSION).is_ok_and(|version| version.starts_with(b"1")) => return Err(Error::Usage(TOO_OLD.into())),
            None => DEVICES.into_iter().find(|path| Path::new(path).exists()).ok_or_else(|| {
                Error::NotYet("there is no /dev/tpmrm0 or /dev/tpm0; switch the TPM on in the firmware, or load its driver".into())
            })?,
        };
        let tcti =
            if name.starts_with("swtpm:") { name.to_owned() } else { format!("device:{name}") };
        let tcti: TctiNameConf = tcti.parse().map_err(|_| {
            Error::Usage(format!("--tpm-device {name:?}: give a path, or swtpm:host=IP,port=PORT"))
        })?;
        let context = Context::new(tcti).map_err(|_| {
            Error::NotYet(format!(
                "cannot open the TPM {name}; see that it is there, that you are root, and that nothing else holds it"
            ))
        })?;

        let mut device = Self { context, nv_chunk: 0 };
        let chunk = device.retrying(|tpm| tpm.get_tpm_property(PropertyTag::NvBufferMax));
        let chunk = chunk.map_err(|error| {
            if is_from_1_2(error) {
                Error::Usage(TOO_OLD.into())
            } else {
                failed("a first command")(error)
            }
        })?;
        device.nv_chunk = chunk.unwrap_or(512).clamp(1, 1024) as u16;
        device.pcrs(&[0])?;

        if let Some(path) = &settings.password_file {
            let password =
                std::fs::read(path).map_err(|cause| Error::File { path: path.clone(), cause })?;
            let password = password
                .strip_suffix(b"\n")
                .map_or(&password[..], |line| line.strip_suffix(b"\r").unwrap_or(line));
            let set = password
                .try_into()
                .and_then(|auth| device.context.tr_set_auth(ObjectHandle::Endorsement, auth));
            set.map_err(|_| {
                Error::Usage(format!("{}: a TPM's password has at most 64 bytes", path.display()))
            })?;
        }
        Ok(device)
    }

    /// Runs a TPM command. `passwords` is the number of handles that the command needs
    /// authorization for.
    pub fn call<T>(
        &mut self,
        what: &'static str,
        passwords: usize,
        command: impl Fn(&mut Context) -> tss_esapi::Result<T>,
    ) -> Result<T, Error> {
        let session = |n| (passwords > n).then_some(AuthSession::Password);
        self.retrying(|tpm| tpm.execute_with_sessions((session(0), session(1), None), &command)).map_err(|error| match code(error) {
            Some(Code::BadAuth | Code::AuthFail) => {
                Error::Usage(format!("in {what}, the TPM refused the password; give its endorsement password in --tpm-password-file"))
            }
            _ => failed(what)(error),
        })
    }

    pub fn create(&mut self, template: Public) -> Result<Loaded, Error> {
        let made = self.call("making a key", 1, |tpm| {
            tpm.create_primary(Hierarchy::Endorsement, template.clone(), None, None, None, None)
        })?;
        Loaded::new(made.key_handle, &made.out_public)
    }

    pub fn persistent(&mut self, handle: u32) -> Result<Loaded, Error> {
        let key = self.object(handle)?.into();
        Loaded::new(key, &self.call("reading a key", 0, |tpm| tpm.read_public(key))?.0)
    }

    /// Returns the handles that exist in `range`. Callers check this first, because libtss2 prints
    /// errors when it is asked for a missing handle.
    pub fn handles(&mut self, range: std::ops::Range<u32>) -> Result<Vec<u32>, Error> {
        let (found, _more) = self.call("listing handles", 0, |tpm| {
            tpm.get_capability(CapabilityType::Handles, range.start, 64)
        })?;
        let CapabilityData::Handles(handles) = found else { return Ok(Vec::new()) };
        Ok(handles
            .iter()
            .map(|handle| u32::from(*handle))
            .filter(|handle| range.contains(handle))
            .collect())
    }

    /// Reads an NV index. Returns `None` if the index does not exist or has nothing that the agent
    /// may read.
    pub fn nv(&mut self, index: u32) -> Result<Option<Vec<u8>>, Error> {
        if self.handles(index..index + 1)?.is_empty() {
            return Ok(None);
        }
        let handle = NvIndexHandle::from(self.object(index)?);
        let (public, _) = self.call("reading NV", 0, |tpm| tpm.nv_read_public(handle))?;
        let (attributes, mut data) = (public.attributes(), Vec::new());
        let auth = match (
            attributes.written(),
            attributes.auth_read() && attributes.no_da(),
            attributes.owner_read(),
        ) {
            (true, true, _) => NvAuth::NvIndex(handle),
            (true, _, true) => NvAuth::Owner,
            _ => return Ok(None),
        };
        for offset in (0..public.data_size() as u16).step_by(self.nv_chunk.into()) {
            let size = self.nv_chunk.min(public.data_size() as u16 - offset);
            match self.call("reading NV", 1, |tpm| tpm.nv_read(auth, handle, size, offset)) {
                Ok(chunk) => data.extend_from_slice(&chunk),
                // Reading this index needs a password that the agent is never given.
                Err(Error::Usage(_)) => return Ok(None),
                Err(error) => return Err(error),
            }
        }
        Ok(Some(data))
    }

    /// Reads the PCRs in a loop, because a TPM returns at most eight at a time.
    pub fn pcrs(&mut self, indices: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        let mut values = Vec::new();
        while let Some(missing) = indices.get(values.len()..).filter(|missing| !missing.is_empty())
        {
            let (.., read) =
                self.call("reading PCRs", 0, |tpm| tpm.pcr_read(selection(missing)?))?;
            if read.is_empty() {
                return Err(Error::Usage(
                    "this TPM has no active SHA-256 bank; switch that on in the firmware's set-up"
                        .into(),
                ));
            }
            values.extend(read.value().iter().map(|value| value.to_vec()));
        }
        Ok(values)
    }

    fn object(&mut self, handle: u32) -> Result<ObjectHandle, Error> {
        self.call("finding a handle", 0, |tpm| tpm.tr_from_tpm_public(TpmHandle::try_from(handle)?))
    }

    /// Retries `command` while the TPM is busy. libtss2 also retries, but only five times and
    /// without pausing.
    fn retrying<T>(
        &mut self,
        command: impl Fn(&mut Context) -> tss_esapi::Result<T>,
    ) -> tss_esapi::Result<T> {
        for doubling in 0..TRIES - 1 {
            match command(&mut self.context) {
                Err(error)
                    if matches!(code(error), Some(Code::Retry | Code::Yielded | Code::Testing)) =>
                {
                    std::thread::sleep(FIRST_PAUSE * (1 << doubling));
                }
                done => return done,
            }
        }
        command(&mut self.context)
    }
}

impl Loaded {
    fn new(handle: KeyHandle, public: &Public) -> Result<Self, Error> {
        Ok(Self { handle, public: Bytes(public.marshall().map_err(failed("encoding a key"))?) })
    }

    pub fn key(&self) -> Result<nodeproof_tpm::Key, Error> {
        Ok(nodeproof_tpm::Public::parse(&self.public.0).map_err(failed("reading a key"))?.key)
    }
}

pub fn selection(indices: &[u8]) -> tss_esapi::Result<PcrSelectionList> {
    let slots = indices
        .iter()
        .map(|index| PcrSlot::try_from(1_u32.checked_shl((*index).into()).unwrap_or(0)));
    PcrSelectionList::builder()
        .with_selection(HashingAlgorithm::Sha256, &slots.collect::<Result<Vec<_>, _>>()?)
        .build()
}

pub fn failed<E: Display>(what: &'static str) -> impl Fn(E) -> Error {
    move |cause| Error::NotYet(format!("the TPM failed in {what}: {cause}"))
}

fn code(error: tss_esapi::Error) -> Option<Code> {
    match error {
        tss_esapi::Error::Tss2Error(code) => code.kind(),
        tss_esapi::Error::WrapperError(_) => None,
    }
}

/// Returns whether `error` is a TPM 1.2's response to a TPM 2.0 command: a bad tag or a bad
/// ordinal. libtss2 may also report a reply in the 1.2 format as its own general failure.
fn is_from_1_2(error: tss_esapi::Error) -> bool {
    use tss_esapi::constants::response_code::Tss2ResponseCode::FormatZero;
    matches!(error, tss_esapi::Error::Tss2Error(FormatZero(code)) if matches!(code.0, 0x1e | 0x0a | 0x0008_0001))
}
