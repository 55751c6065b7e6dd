//! Checks PCR 4, which measures the programs that the firmware and shim started.
//!
//! Their order matters. If any order were allowed, an allowed kernel could be started without a
//! loader, and root could then extend the PCRs with the loader and a harmless command line.

use super::Measured;
use crate::{Result, Sha256, error};

pub(super) fn check(chains: &[Vec<Sha256>], images: &[Measured]) -> Result<()> {
    let booted = || images.iter().map(|image| &image.digest);
    if chains.iter().any(|chain| booted().eq(chain)) {
        return Ok(());
    }
    let in_common = |chain: &Vec<Sha256>| booted().zip(chain).take_while(|(a, b)| a == b).count();
    Err(match images.get(chains.iter().map(in_common).max().unwrap_or(0)) {
        None => error!("PCR 4 ends before any chain of the policy's applications does"),
        Some(image) if chains.iter().any(|chain| chain.contains(&image.digest)) => {
            error!("{} is out of the order of the policy's applications", image.named())
        }
        Some(image) => error!("{} is not among the policy's applications", image.named()),
    })
}
