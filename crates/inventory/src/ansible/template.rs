//! Evaluates the templates that need no Ansible facts: those that only refer to other variables.
//!
//! `{{ a }}`, `{{ a.b[0] }}`, `{{ a[inventory_hostname] }}` and
//! `{{ hostvars[inventory_hostname].a }}` work anywhere in a value. So does `| default(...)` after
//! a variable that is set. A variable that the inventory does not set may be a fact or a role's
//! default, so using its fallback would be a guess.

use super::budget::Budget;
use super::value::{Value, Variables};
use crate::row::{Cell, Line, short};

/// The longest valid value is a provider ID of 512 bytes.
const MAX_BYTES: usize = 1024;
/// In practice only variables that refer to each other in a loop nest deeper than this.
const MAX_DEPTH: usize = 32;

/// The sources of one host's variables.
pub struct Scope<'a> {
    pub host: &'a Cell,
    /// The layer with the highest precedence comes first.
    pub layers: Vec<&'a Variables>,
    pub budget: &'a Budget,
}

/// The result of evaluating an expression.
enum Found<'a> {
    Value(&'a Value),
    Text(String),
    /// `AllHosts` is `hostvars`, and `ThisHost` is this host's entry in `hostvars`.
    AllHosts,
    ThisHost,
}

impl<'a> Scope<'a> {
    pub fn get(&self, name: &str) -> Option<&'a (Value, Line)> {
        self.budget.work(self.layers.len() + 1);
        self.layers.iter().find_map(|layer| layer.get(name))
    }

    /// Evaluates a value to text. The error says what could not be evaluated.
    pub fn render(&self, value: &'a Value) -> Result<String, String> {
        self.text_of(Found::Value(value), 0)
    }

    fn text_of(&self, found: Found<'a>, depth: usize) -> Result<String, String> {
        match found {
            Found::Text(text) => Ok(text),
            Found::Value(Value::Text(text) | Value::Unsafe(text)) if text.len() > MAX_BYTES => {
                Err(too_long())
            }
            Found::Value(Value::Text(text)) => self.expand(text, depth),
            Found::Value(Value::Unsafe(text)) => Ok(text.to_string()),
            Found::Value(Value::Null) => Ok(String::new()),
            Found::Value(Value::Encrypted) => Err("it is encrypted with ansible-vault".into()),
            Found::Value(Value::List(_) | Value::Map(_)) | Found::AllHosts | Found::ThisHost => {
                Err("it is a list or a mapping, and not one value".into())
            }
        }
    }

    fn expand(&self, mut rest: &str, depth: usize) -> Result<String, String> {
        if rest.contains("{%") || rest.contains("{#") {
            return Err(unsupported(rest));
        }
        let mut text = String::new();
        while let Some((before, after)) = rest.split_once("{{") {
            let (expression, after) = after.split_once("}}").ok_or_else(|| unsupported(rest))?;
            text += before;
            text += &self.text_of(self.evaluate(expression, depth + 1)?, depth + 1)?;
            rest = after;
            if text.len() > MAX_BYTES {
                return Err(too_long());
            }
        }
        Ok(text + rest)
    }

    fn evaluate(&self, expression: &str, depth: usize) -> Result<Found<'a>, String> {
        self.budget.work(expression.len());
        if depth > MAX_DEPTH || self.budget.is_spent() {
            return Err("its variables name each other without end".into());
        }
        let (path, filter) = expression.split_once('|').unwrap_or((expression, "d()"));
        let fallback = ["default(", "d("].iter().find_map(|name| filter.trim().strip_prefix(name));
        // A second argument is not supported: it makes the fallback apply to a variable that is set
        // but empty.
        let is_plain = |fallback: &str| !fallback.contains(['|', ',', '(', ')']);
        if !fallback.and_then(|rest| rest.strip_suffix(')')).is_some_and(is_plain) {
            return Err(unsupported(expression));
        }
        let (name, mut rest) = split_name(path.trim());
        if name.is_empty() {
            return Err(unsupported(expression));
        }
        let mut found = self.variable(name)?;
        while !rest.is_empty() {
            let (key, after) = match (
                rest.strip_prefix('.'),
                rest.strip_prefix('[').and_then(|rest| rest.split_once(']')),
            ) {
                (Some(after), _) => (split_name(after).0.to_owned(), split_name(after).1),
                (_, Some((index, after))) => (self.index(index.trim(), depth)?, after),
                _ => return Err(unsupported(expression)),
            };
            (found, rest) = (self.child(found, &key, depth)?, after);
        }
        Ok(found)
    }

    fn variable(&self, name: &str) -> Result<Found<'a>, String> {
        let host = &self.host.text;
        let is_an_address = host.parse::<std::net::IpAddr>().is_ok();
        Ok(match (name, self.get(name)) {
            ("inventory_hostname", _) | ("ansible_host", None) => Found::Text(host.clone()),
            ("inventory_hostname_short", _) if is_an_address => Found::Text(host.clone()),
            ("inventory_hostname_short", _) => Found::Text(host.split('.').take(1).collect()),
            ("hostvars", _) => Found::AllHosts,
            (_, Some((value, _))) => Found::Value(value),
            (_, None) => return Err(format!("{} is not set in the inventory", short(name))),
        })
    }

    fn index(&self, text: &str, depth: usize) -> Result<String, String> {
        let quoted =
            ['\'', '"'].iter().find_map(|quote| text.strip_prefix(*quote)?.strip_suffix(*quote));
        match quoted.or(text.parse::<usize>().ok().map(|_| text)) {
            Some(literal) => Ok(literal.into()),
            None => self.text_of(self.evaluate(text, depth + 1)?, depth + 1),
        }
    }

    fn child(&self, parent: Found<'a>, key: &str, depth: usize) -> Result<Found<'a>, String> {
        let child = match parent {
            Found::AllHosts if key == self.host.text => return Ok(Found::ThisHost),
            Found::AllHosts => return Err("other hosts' variables are not read".into()),
            Found::ThisHost => return self.variable(key),
            Found::Value(Value::Map(entries)) => {
                self.budget.work(entries.len() / 16);
                entries.iter().rfind(|(own, _)| own == key).map(|(_, value)| value)
            }
            Found::Value(Value::List(items)) => {
                key.parse().ok().and_then(|index: usize| items.get(index))
            }
            // A template that is one expression keeps the type of its value.
            Found::Value(Value::Text(text)) => {
                match text.strip_prefix("{{").and_then(|rest| rest.strip_suffix("}}")) {
                    Some(expression) => {
                        return self.child(self.evaluate(expression, depth + 1)?, key, depth + 1);
                    }
                    None => None,
                }
            }
            Found::Value(_) | Found::Text(_) => None,
        };
        child.map(Found::Value).ok_or_else(|| format!("{} is not set in the inventory", short(key)))
    }
}

fn split_name(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len()))
}

fn unsupported(text: &str) -> String {
    format!(
        "\"{}\" does more than name a variable, and such templates are not run here",
        short(text.trim())
    )
}

fn too_long() -> String {
    format!("it is over the limit of {MAX_BYTES} bytes")
}
