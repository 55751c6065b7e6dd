//! Lists that come in pages.

use crate::CallError;

/// 50,000 servers, at the smallest page of any cloud.
pub(super) const MAX_PAGES: usize = 1000;

/// The page after `cursor`, where pages are counted from 1.
pub(crate) fn next_page(cursor: Option<&str>) -> String {
    (cursor.and_then(|page| page.parse().ok()).unwrap_or(1_u32) + 1).to_string()
}

/// All of a second list that a page needs, or an error. `page` takes a cursor and gives the next.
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
    Err(endless())
}

pub(super) fn endless() -> CallError {
    CallError::Failed("the cloud's list has no last page".into())
}
