//! These modules build queries, explanations, reports and exports from the log. Each processes one
//! record at a time, in bounded memory.
//!
//! A caller or a forger may control the text in a record, so all output is escaped for its
//! destination: a terminal, a spreadsheet or an HTML page.

pub mod explain;
mod filter;
mod finding;
pub mod ocsf;
pub mod replay;
pub mod report;
mod rows;
mod summary;
mod when;

pub use filter::{Filter, Outcome, Serial};
pub use finding::Finding;
pub use rows::{Format, Rows};
pub use when::When;
