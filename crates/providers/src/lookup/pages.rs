//! Helpers for paginated lists.

use crate::CallError;

/// This limit allows 50,000 servers at the smallest page size of any cloud.
pub(super) const MAX_PAGES: usize = 1000;

/// Returns the page number after `cursor`. Pages are counted from 1.
pub(crate) fn next_page(cursor: Option<&str>) -> String {
    (cursor.and_then(|page| page.parse().ok()).unwrap_or(1_u32) + 1).to_string()
}

/// Reads every page of a list, or fails. It serves secondary lists, such as the addresses for a
/// page of servers. `page` takes a cursor, and returns the items and the next cursor.
pub(crate) async fn all_pages<T, F>(page: impl Fn(Option<String>) -> F) -> Result<Vec<T>, CallError>
where
    F: Future<Output = Result<(Vec<T>, Option<String>), CallError>>,
{
    let (mut all, mut cursor) = (Vec::new(), None);
    for _ in 0..MAX_PAGES {
        let (items, next) = page(cursor).await?;
        all.extend(items);
        cursor = next;
        if cursor.is_none() {
            return Ok(all);
        }
    }
    Err(too_many_pages())
}

pub(super) fn too_many_pages() -> CallError {
    CallError::Failed("the cloud's list has no last page".into())
}
