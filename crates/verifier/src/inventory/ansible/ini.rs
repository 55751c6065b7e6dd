//! Ansible's INI format.

use super::{Hosts, VARIABLES};
use crate::Error;
use crate::inventory::machines::Cell;
use crate::yaml::Source;

#[derive(Clone, Copy, PartialEq)]
enum Section {
    Hosts,
    Children,
    Vars,
}

pub fn from_ini(source: &Source) -> Result<Hosts, Error> {
    let (mut hosts, mut group, mut section) = (Hosts::default(), "ungrouped", Section::Hosts);
    let (mut defined, mut named) = (vec!["all", "ungrouped"], Vec::new());
    for (text, line) in source.text.lines().map(str::trim).zip(1..) {
        if text.is_empty() || text.starts_with(['#', ';']) {
            continue;
        }
        let error = |problem: &str| source.error_on(line, problem);
        if let Some(heading) = heading(text) {
            (group, section) = heading.map_err(error)?;
            match section {
                Section::Vars => named.push((group.to_owned(), line)),
                Section::Hosts | Section::Children => defined.push(group),
            }
            continue;
        }
        // A no-break space would join two words, and hide the second.
        let words = || {
            shlex::split(&text.replace('\u{a0}', " "))
                .ok_or_else(|| error("a quote that opens here is never closed"))
        };
        let pair = |text: &str| {
            let (key, value) = text.split_once('=').ok_or_else(|| {
                error("write a variable as key=value; after a host, with no blank around the =")
            })?;
            let key = VARIABLES.into_iter().find(|known| *known == key.trim());
            Ok::<_, Error>(key.map(|key| {
                (key, Cell { text: value.trim().trim_matches(['"', '\'']).into(), line })
            }))
        };
        match section {
            Section::Vars => hosts.group(group).variables.extend(pair(text)?),
            Section::Children => {
                let [child] = &words()?[..] else {
                    return Err(error("write one group's name on each line of this section"));
                };
                hosts.group(child).parents.push(group.into());
                named.push((child.clone(), line));
            }
            Section::Hosts => {
                let words = words()?;
                let Some((pattern, pairs)) =
                    words.split_first().filter(|(host, _)| !host.contains('='))
                else {
                    return Err(error(
                        "this line starts with no host. A group's variables go under [GROUP:vars]",
                    ));
                };
                let variables = pairs
                    .iter()
                    .filter_map(|text| pair(text).transpose())
                    .collect::<Result<_, _>>()?;
                hosts.add(&Cell { text: pattern.clone(), line }, group, &variables, source)?;
            }
        }
    }
    // As in Ansible. Here, a slip would move hosts into the default group, or drop their variables.
    match named.into_iter().find(|(child, _)| !defined.contains(&child.as_str())) {
        Some((child, line)) => Err(source
            .error_on(line, format!("no section defines the group {child:?}. Check its spelling"))),
        None => Ok(hosts),
    }
}

/// `None` for any other line, such as a host that starts with a range.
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
