//! This module saves a chain's head outside the log, so that truncation of the log's files can be
//! detected.

use nodeproof_audit::{Checkpoint, Event};
use nodeproof_ledger::{Ledger, Stored, Swap};
use nodeproof_system::Error;

use super::Writer;

/// Saves the chain's head in the ledger, and returns the checkpoint that the ledger now has.
/// `known` is the checkpoint that this process saved last.
pub(crate) async fn keep(
    writer: &Writer,
    ledger: &dyn Ledger,
    archived: u64,
    known: Option<Checkpoint>,
) -> Result<Checkpoint, Error> {
    let head = writer.with(|chain| Ok(chain.head().clone())).await?;
    if let Some(known) =
        known.as_ref().filter(|known| known.head == head && known.archived >= archived)
    {
        return Ok(known.clone());
    }
    let Stored { value: kept, revision } = ledger.checkpoint(&head.chain).await?;
    let checkpoint = successor(writer, kept.as_ref(), kept == known, archived).await?;
    let to = Some(checkpoint.clone().into());
    ledger.swap(vec![Swap::Checkpoint { chain: head.chain, from: revision, to }]).await?;
    Ok(checkpoint)
}

/// Returns the checkpoint that replaces `kept`. Replacing it must not hide a truncation, so a
/// `HeadMismatch` is recorded first if the chain does not continue from `kept`.
pub(crate) async fn successor(
    writer: &Writer,
    kept: Option<&Checkpoint>,
    is_ours: bool,
    archived: u64,
) -> Result<Checkpoint, Error> {
    // The check is skipped only if this process saved `kept` and has held the chain open ever
    // since.
    let is_beyond_doubt = is_ours && matches!(writer, Writer::Live(_));
    let doubted = kept.filter(|_| !is_beyond_doubt).map(|kept| kept.head.clone());
    let archived = archived.max(kept.map_or(0, |kept| kept.archived));
    let work = writer.with(move |chain| {
        if let Some(head) = doubted
            && !chain.descends_from(&head)?
        {
            tracing::error!(
                "the audit log does not continue from its saved head {head}. Records were \
                 removed, a backup was restored, or another verifier has a copy of this audit key"
            );
            chain.record(Event::HeadMismatch { head })?;
        }
        Ok(chain.checkpoint(archived))
    });
    work.await
}
