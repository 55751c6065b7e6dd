//! Keeping a chain's head in the ledger, where cutting the log's files does not reach it.

use nodeproof_audit::{Checkpoint, Event};

use super::Writer;
use crate::Error;
use crate::ledger::{Ledger, Stored, Swap};

/// Returns what the ledger then has. `known` is what this process last put there.
pub(super) async fn keep(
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
    let archived = archived.max(kept.as_ref().map_or(0, |kept| kept.archived));
    let unchecked = kept.filter(|kept| Some(kept) != known.as_ref()).map(|kept| kept.head);
    let checkpoint = writer.with(move |chain| {
        // Or a restart would hide a cut, by putting the new head in the old one's place.
        if let Some(head) = unchecked
            && !chain.descends_from(&head)?
        {
            tracing::error!(
                "the audit log does not lead on from {head}, which the ledger has. Records were \
                 removed, a backup was restored, or another verifier has a copy of this audit key"
            );
            chain.record(Event::HeadMismatch { head })?;
        }
        Ok(chain.checkpoint(archived))
    });
    let checkpoint = checkpoint.await?;
    let to = Some(checkpoint.clone().into());
    ledger.swap(vec![Swap::Checkpoint { chain: head.chain, from: revision, to }]).await?;
    Ok(checkpoint)
}
