//! Host patterns: `node[01:50]`, `rack-[a:f]`, `198.18.0.[10:20:2]`, each with an optional port.

use nodeproof_protocol::parse_endpoint;

const FORM: &str = "write a range like [01:50], [a:f] or [0:50:2], with its lower end first";
const TOO_MANY: &str =
    "with this, the file names over 200,000 hosts, which is the limit. Check its ranges";
const TOO_LONG: &str = "this host's name is over the limit of 253 characters";

pub fn expand(pattern: &str, most: usize) -> Result<Vec<String>, &'static str> {
    let mut rest = match (parse_endpoint(pattern, 0), pattern.rsplit_once(':')) {
        (Ok(endpoint), _) => {
            return (most > 0).then(|| vec![endpoint.ip().to_string()]).ok_or(TOO_MANY);
        }
        (_, Some((host, port))) if port.parse::<u16>().is_ok() => host,
        _ => pattern,
    };
    if rest.len() > 253 {
        return Err(TOO_LONG);
    }
    let mut names = vec![String::new()];
    while let Some((before, after)) = rest.split_once('[') {
        let (range, after) = after.split_once(']').ok_or(FORM)?;
        let values = values(range, most / names.len())?;
        names = names
            .iter()
            .flat_map(|start| values.iter().map(move |value| format!("{start}{before}{value}")))
            .collect();
        rest = after;
    }
    names.iter_mut().for_each(|name| name.push_str(rest));
    if names.len() > most { Err(TOO_MANY) } else { Ok(names) }
}

fn values(range: &str, most: usize) -> Result<Vec<String>, &'static str> {
    let (first, last, step) = match range.split(':').collect::<Vec<_>>()[..] {
        [first, last] => (first, last, 1),
        [first, last, step] => {
            (first, last, step.parse().ok().filter(|step| *step > 0).ok_or(FORM)?)
        }
        _ => return Err(FORM),
    };
    let first = if first.is_empty() { "0" } else { first };
    let all: Box<dyn Iterator<Item = String>> = match (first.as_bytes(), last.as_bytes()) {
        (&[first], &[last]) if first.is_ascii_alphabetic() && last.is_ascii_alphabetic() => {
            Box::new((first..=last).step_by(step).map(|letter| char::from(letter).into()))
        }
        _ => {
            let width = if first.starts_with('0') { first.len().min(63) } else { 0 };
            let (first, last) = first.parse::<u32>().ok().zip(last.parse().ok()).ok_or(FORM)?;
            Box::new((first..=last).step_by(step).map(move |number| format!("{number:0width$}")))
        }
    };
    match Vec::from_iter(all.take(most + 1)) {
        values if values.is_empty() => Err(FORM),
        values if values.len() > most => Err(TOO_MANY),
        values => Ok(values),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_inclusive_and_keep_their_zeros() {
        for (pattern, names) in [
            ("n[08:10].lan:2222", "n08.lan n09.lan n10.lan"),
            ("[a:b]-[1:5:4]", "a-1 a-5 b-1 b-5"),
            ("198.18.0.[9:10]", "198.18.0.9 198.18.0.10"),
            ("n[:1]", "n0 n1"),
            ("[fd00::1]:22", "fd00::1"),
        ] {
            assert_eq!(expand(pattern, 4).unwrap().join(" "), names);
        }
    }

    #[test]
    fn a_range_that_is_broken_empty_or_huge_is_an_error() {
        for pattern in ["n[1:2", "n[2:1]", "n[1-5]", "n[1:5:0]", "n[a:9]"] {
            assert_eq!(expand(pattern, 100), Err(FORM), "{pattern}");
        }
        for pattern in ["n[0:4000000000]", "[0:10][0:9]"] {
            assert_eq!(expand(pattern, 100), Err(TOO_MANY), "{pattern}");
        }
    }
}
