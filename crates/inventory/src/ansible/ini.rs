//! Reads Ansible's INI format.

use nodeproof_config::yaml::Source;
use nodeproof_system::Error;

use super::Hosts;
use super::value::{Value, Variables};
use crate::row::{Line, short};

/// A line of many short variables takes this many bytes of memory for each byte of text.
const MEMORY_PER_BYTE: usize = 24;

#[derive(Clone, Copy, PartialEq)]
enum Section {
    Hosts,
    Children,
    Vars,
}

impl Hosts {
    pub fn read_ini(&mut self, source: &Source) -> Result<(), Error> {
        let (mut group, mut section) = (self.groups.define("ungrouped"), Section::Hosts);
        let mut named = Vec::new();
        for (text, number) in source.text.lines().map(str::trim).zip(1..) {
            if text.is_empty() || text.starts_with(['#', ';']) {
                continue;
            }
            let line = Line::of(source, number);
            self.budget.store(MEMORY_PER_BYTE * text.len());
            self.budget.check(&line)?;
            if let Some(heading) = heading(text) {
                let (name, kind) = heading.map_err(|problem| line.error(problem))?;
                (group, section) = (self.group(name, &line)?, kind);
                match section {
                    Section::Vars => named.push((group, line)),
                    Section::Hosts | Section::Children => self.groups[group].is_defined = true,
                }
                continue;
            }
            // A no-break space would join two words, so the second would be missed.
            let words = || {
                let words = shlex::split(&text.replace('\u{a0}', " "));
                words.ok_or_else(|| line.error("a quote that opens here is never closed"))
            };
            match section {
                Section::Vars => set(&mut self.groups[group].variables, text, &line)?,
                Section::Children => {
                    let [child] = &words()?[..] else {
                        return Err(
                            line.error("write one group's name on each line of this section")
                        );
                    };
                    let child = self.group(child, &line)?;
                    self.groups[child].parents.insert(group);
                    named.push((child, line));
                }
                Section::Hosts => {
                    let (words, mut variables) = (words()?, Variables::default());
                    let Some((pattern, pairs)) =
                        words.split_first().filter(|(host, _)| !host.contains('='))
                    else {
                        return Err(line.error("this line starts with no host. A group's variables go under [GROUP:vars]"));
                    };
                    pairs.iter().try_for_each(|pair| set(&mut variables, pair, &line))?;
                    self.add_pattern(&line.cell(pattern), group, variables)?;
                }
            }
        }
        // An undefined group is an error, as in Ansible. Otherwise a typo would move hosts into the
        // default group, or drop their variables.
        named.iter().find(|(id, _)| !self.groups[*id].is_defined).map_or(Ok(()), |(id, line)| {
            let name = short(&self.groups[*id].name);
            Err(line.error(format!("no section defines the group \"{name}\". Check its spelling")))
        })
    }
}

fn set(variables: &mut Variables, pair: &str, line: &Line) -> Result<(), Error> {
    let form =
        || line.error("write a variable as key=value; after a host, with no blank around the =");
    let (name, text) = pair.split_once('=').ok_or_else(form)?;
    variables.set(name.trim().into(), literal(text.trim()), line);
    Ok(())
}

/// Parses a value as Ansible does: as a Python literal if it is one, and otherwise as text.
fn literal(text: &str) -> Value {
    let is_comment = |rest: &str| rest.is_empty() || rest.trim_start().starts_with('#');
    let quoted = |quote: char| {
        text.strip_prefix(quote)?.split_once(quote).filter(|(_, rest)| is_comment(rest))
    };
    if let Some((inner, _)) = quoted('"').or(quoted('\'')) {
        return Value::text(inner);
    }
    let bare = text.split('#').next().unwrap_or_default().trim_end();
    let is_decimal = bare.contains('.') && bare.chars().all(|c| c.is_ascii_digit() || c == '.');
    match bare.parse::<f64>() {
        Ok(number) if is_decimal => Value::float(number),
        _ if bare == "None" => Value::Null,
        _ if ["True", "False"].contains(&bare) || bare.parse::<u64>().is_ok() => Value::text(bare),
        _ => Value::text(text),
    }
}

/// Parses a section heading. Returns `None` for any other line, such as a host pattern that starts
/// with a range.
fn heading(text: &str) -> Option<Result<(&str, Section), &'static str>> {
    const FORM: &str = "write a section as [GROUP], [GROUP:children] or [GROUP:vars]";
    let Some((inner, rest)) = text.strip_prefix('[')?.split_once(']') else {
        return Some(Err(FORM));
    };
    if !rest.is_empty() && !rest.trim_start().starts_with(['#', ';']) {
        return None;
    }
    let (group, section) = match inner.trim().split_once(':') {
        None => (inner.trim(), Section::Hosts),
        Some((group, "hosts")) => (group, Section::Hosts),
        Some((group, "children")) => (group, Section::Children),
        Some((group, "vars")) => (group, Section::Vars),
        Some(_) => return Some(Err(FORM)),
    };
    Some(if group.is_empty() || group.contains(char::is_whitespace) {
        Err(FORM)
    } else {
        Ok((group, section))
    })
}
