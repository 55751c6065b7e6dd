//! Reads the logs that explain the PCRs: the firmware's, systemd's and IMA's.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::path::Path;

use nodeproof_agent::Error;
use nodeproof_agent::tpm::TpmSettings;
use nodeproof_tpm::{eventlog, ima, systemd};

const EVENT_LOG: &str = "/sys/kernel/security/tpm0/binary_bios_measurements";
const IMA_LIST: &str = "/sys/kernel/security/ima/binary_runtime_measurements";
const USER_SPACE_LOG: &str = "/run/log/systemd/tpm2-measure.log";

/// systemd copies the file from the second place to the first when it leaves the initrd.
const SIGNATURES: [&str; 2] =
    ["/run/systemd/tpm2-pcr-signature.json", "/.extra/tpm2-pcr-signature.json"];

/// Returns an empty log if the kernel has none, so that the machine can still join a group whose boot
/// policy does not need it.
pub fn event_log(settings: &TpmSettings) -> Result<Vec<u8>, Error> {
    let log = read(settings.event_log.as_deref(), EVENT_LOG, 0, eventlog::MAX_BYTES)?;
    if log.len() > eventlog::MAX_BYTES {
        let path = settings.event_log.as_deref().unwrap_or(EVENT_LOG.as_ref()).display();
        return Err(Error::Usage(format!(
            "{path} is larger than any verifier takes; give --tpm-event-log /dev/null"
        )));
    }
    let signature = SIGNATURES.iter().find_map(|path| std::fs::read(path).ok());
    Ok(systemd::complete_log(
        log,
        &std::fs::read(USER_SPACE_LOG).unwrap_or_default(),
        signature.as_deref(),
    ))
}

/// A list that is missing or too long is sent as it is, so that the verifier says what is wrong.
pub fn ima_list(settings: &TpmSettings, from: u64) -> Result<Vec<u8>, Error> {
    read(settings.ima_list.as_deref(), IMA_LIST, from, ima::MAX_BYTES)
}

/// Reads at most one byte past `limit`.
fn read(given: Option<&Path>, default: &str, from: u64, limit: usize) -> Result<Vec<u8>, Error> {
    let (path, mut bytes) = (given.unwrap_or(default.as_ref()), Vec::new());
    let mut read = || -> io::Result<_> {
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(from))?;
        file.take(limit as u64 + 1).read_to_end(&mut bytes)
    };
    match read() {
        Err(cause) if cause.kind() != ErrorKind::NotFound || given.is_some() => {
            Err(Error::File { path: path.into(), cause })
        }
        _ => Ok(bytes),
    }
}
