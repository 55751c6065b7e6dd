//! One machine as read from any format, before validation.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use nodeproof_config::yaml::Source;
use nodeproof_protocol::printable;
use nodeproof_system::Error;

/// A line of one of the inventory's files.
#[derive(Clone)]
pub struct Line {
    file: Arc<Path>,
    /// An object has no lines, and its `file` is its kind and name.
    number: Option<u64>,
}

/// A value as it is written in a file, with its line.
#[derive(Clone)]
pub struct Cell {
    pub text: String,
    pub line: Line,
}

pub struct Row {
    pub name: Cell,
    pub hostname: Option<Cell>,
    /// This is the name that kubespray gives the Node, if it overrides `name`.
    pub node_name: Option<Cell>,
    pub addresses: Vec<Cell>,
    pub subnet: Option<Cell>,
    pub callback_address: Option<Cell>,
    pub is_dual_stack: bool,
    pub extra_addresses: Vec<Cell>,
    pub group: Option<Cell>,
    pub provider_id: Option<Cell>,
    pub endorsement_key: Option<Cell>,
}

impl Line {
    pub fn of(source: &Source, number: u64) -> Self {
        Self { file: source.path.clone(), number: (!source.is_object()).then_some(number) }
    }

    pub fn cell(&self, text: impl Into<String>) -> Cell {
        Cell { text: text.into(), line: self.clone() }
    }

    pub fn error(&self, problem: impl Display) -> Error {
        Error::Usage(match self.number {
            Some(number) => {
                format!("{}:{number}: {problem}", printable(&self.file.to_string_lossy()))
            }
            None => problem.to_string(),
        })
    }

    pub fn is_in(&self, source: &Source) -> bool {
        Arc::ptr_eq(&self.file, &source.path)
    }

    /// Describes this line's location for a message about `other`. The file is named only if it
    /// differs.
    pub fn seen_from(&self, other: &Self) -> String {
        let file = printable(&self.file.to_string_lossy());
        match self.number {
            None => format!("the {file}"),
            Some(number) if self.file == other.file => format!("line {number}"),
            Some(number) => format!("line {number} of {file}"),
        }
    }
}

impl Row {
    pub fn named(name: Cell) -> Self {
        Self {
            name,
            hostname: None,
            node_name: None,
            addresses: Vec::new(),
            subnet: None,
            callback_address: None,
            is_dual_stack: false,
            extra_addresses: Vec::new(),
            group: None,
            provider_id: None,
            endorsement_key: None,
        }
    }
}

/// Formats the first few names for a message, with a count of the rest.
pub fn some(names: &[&str]) -> String {
    let shown = Vec::from_iter(names.iter().take(8).map(|name| short(name)));
    match names.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// Returns enough of a value to recognise it in a message.
pub fn short(text: &str) -> String {
    printable(&String::from_iter(text.chars().take(80)))
}
