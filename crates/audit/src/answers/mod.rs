//! What people ask of the log. Each answer takes in records one at a time, in bounded memory.
//!
//! Text in a record may be a caller's, or a forger's. Whatever is here for a terminal, a spreadsheet or
//! a page makes it harmless there.

pub mod explain;
mod filter;
mod finding;
pub mod ocsf;
pub mod replay;
pub mod report;
mod rows;
mod when;
mod words;

pub use filter::{Filter, Outcome, Serial};
pub use finding::Finding;
pub use rows::{Format, Rows};
pub use when::When;
