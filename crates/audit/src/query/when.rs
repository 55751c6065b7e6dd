//! This module parses times in the forms that people type. A time without an offset is in UTC, like
//! every time that nodeproof prints.

use std::str::FromStr;

use jiff::civil::{Date, DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use nodeproof_protocol::Invalid;

const DAY: SignedDuration = SignedDuration::from_hours(24);
const RULE: &str = "write it like 2h, \"3 days ago\", yesterday, 14:30, 2026-12-24, \"24 Dec 14:30\" or \
                    2026-12-24T14:30:00+01:00; 12/03/2026 is ambiguous";
const DATES: [&str; 8] =
    ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d %b %Y", "%b %d %Y", "%d %B %Y", "%B %d %Y", "%Y%m%d"];
const TIMES: [&str; 4] = ["%H:%M:%S%.f", "%H:%M", "%I:%M%p", "%I%p"];

/// A moment, or a whole day.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct When {
    pub start: Timestamp,
    /// The end is exclusive, so that `--until` with a date includes that whole day.
    pub end: Timestamp,
}

impl When {
    pub fn parse(typed: &str, now: Timestamp) -> Option<Self> {
        // Times are printed to the second, so a time copied from the output must cover that whole
        // second to include its own record.
        let moment = |at: Timestamp| Self {
            start: at,
            end: at
                .checked_add(SignedDuration::from_secs((at.subsec_nanosecond() == 0).into()))
                .unwrap_or(at),
        };
        let as_date_prints = || {
            TimeZone::UTC
                .to_timestamp(DateTime::strptime("%a %b %e %H:%M:%S UTC %Y", typed.trim()).ok()?)
                .ok()
        };
        let exact =
            typed.trim().replace(" +", "+").replace(" -", "-").parse().ok().or_else(as_date_prints);
        if let Some(at) =
            exact.or_else(|| jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(typed).ok())
        {
            return Some(moment(at));
        }
        let lower =
            typed.to_lowercase().replace(',', " ").replace(" am", "am").replace(" pm", "pm");
        let mut words: Vec<_> = lower.split_whitespace().collect();
        words.retain(|word| !["utc", "gmt", "at", "ago"].contains(word));
        let text = words.join(" ");
        let seconds = text
            .strip_prefix('@')
            .or(Some(&text).filter(|text| text.len() == 10).map(String::as_str));
        if let Some(seconds) = seconds.and_then(|digits| digits.parse().ok()) {
            return Timestamp::from_second(seconds).ok().map(moment);
        }
        if text == "now" {
            return Some(moment(now));
        }
        // As in the config, `M` means months.
        let months = typed
            .trim()
            .trim_end_matches(" ago")
            .strip_suffix('M')
            .or(text.strip_suffix("mo"))
            .map(|count| format!("{count}months"));
        let span =
            months.filter(|span| !span.contains(['P', 'A'])).unwrap_or(text.replace("last ", "1 "));
        if let Ok(ago) = humantime::parse_duration(span.trim_start_matches('-')) {
            return now.checked_sub(ago).ok().map(moment);
        }

        let (today, in_utc) =
            (TimeZone::UTC.to_datetime(now).date(), |at| TimeZone::UTC.to_timestamp(at).ok());
        if let Some(day) = date(&text, today) {
            let start = in_utc(day.into())?;
            return Some(Self { start, end: start.checked_add(DAY).ok()? });
        }
        let (last, before) = words.split_last()?;
        let Some(time) = TIMES.iter().find_map(|format| Time::strptime(format, last).ok()) else {
            return in_utc(text.parse::<DateTime>().ok().filter(|_| !text.contains(['+', '[']))?)
                .map(moment);
        };
        if !before.is_empty() {
            return in_utc(date(&before.join(" "), today)?.to_datetime(time)).map(moment);
        }
        // A time without a date means its most recent occurrence.
        let at = in_utc(today.to_datetime(time))?;
        Some(moment(if at > now { at - DAY } else { at }))
    }
}

/// Parses a date. A date without a year means its most recent occurrence.
fn date(text: &str, today: Date) -> Option<Date> {
    let parse = |text: &str| {
        DATES
            .iter()
            .find_map(|format| Date::strptime(format, text).ok().filter(|date| date.year() >= 1970))
    };
    let in_year = |year: i16| parse(&format!("{text} {year}")).filter(|date| *date <= today);
    match text {
        "today" => Some(today),
        "yesterday" => today.yesterday().ok(),
        _ => parse(text)
            .or_else(|| with_slashes(text))
            .or_else(|| in_year(today.year()))
            .or_else(|| in_year(today.year() - 1)),
    }
}

/// Parses day/month/year or month/day/year, unless the two readings give different dates.
fn with_slashes(text: &str) -> Option<Date> {
    match ["%d/%m/%Y", "%m/%d/%Y"]
        .map(|format| Date::strptime(format, text).ok().filter(|date| date.year() >= 1970))
    {
        [Some(one), Some(other)] => (one == other).then_some(one),
        [one, other] => one.or(other),
    }
}

impl FromStr for When {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        Self::parse(text, Timestamp::now()).ok_or_else(|| Invalid::new("time", text, RULE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn when(typed: &str) -> Option<When> {
        When::parse(typed, "2026-03-10T12:00:00Z".parse().unwrap())
    }

    #[test]
    fn each_way_to_type_a_time_means_what_it_says() {
        for (typed, meant) in [
            ("now", "2026-03-10T12:00"),
            ("2h", "2026-03-10T10:00"),
            ("1h30m", "2026-03-10T10:30"),
            ("3 Days ago", "2026-03-07T12:00"),
            ("-90m", "2026-03-10T10:30"),
            ("1w", "2026-03-03T12:00"),
            ("last week", "2026-03-03T12:00"),
            ("1M", "2026-02-08T01:26:24"),
            ("1mo", "2026-02-08T01:26:24"),
            ("26/02/2026", "2026-02-26T00:00"),
            ("2026-03-01 08:15:00 +01:00", "2026-03-01T07:15"),
            ("Sun Mar  1 08:15:00 UTC 2026", "2026-03-01T08:15"),
            ("today", "2026-03-10T00:00"),
            ("Yesterday 14:30", "2026-03-09T14:30"),
            ("yesterday at 2 PM", "2026-03-09T14:00"),
            ("9:05", "2026-03-10T09:05"),
            ("14:30", "2026-03-09T14:30"),
            ("2026-03-01", "2026-03-01T00:00"),
            ("2026-3-1", "2026-03-01T00:00"),
            ("20260301", "2026-03-01T00:00"),
            ("2026/03/01 08:15", "2026-03-01T08:15"),
            ("1.3.2026", "2026-03-01T00:00"),
            ("Mar 1", "2026-03-01T00:00"),
            ("24 dec 14:30", "2025-12-24T14:30"),
            ("December 24, 2025", "2025-12-24T00:00"),
            ("2026-03-01T08:15", "2026-03-01T08:15"),
            ("2026-03-01 08:15:00 UTC", "2026-03-01T08:15"),
            ("2026-03-01T08:15:00+01:00", "2026-03-01T07:15"),
            ("2026-03-01 08:15-05:00", "2026-03-01T13:15"),
            ("Sun, 1 Mar 2026 08:15:00 -0500", "2026-03-01T13:15"),
            ("1772352900", "2026-03-01T08:15"),
            ("@1772352900", "2026-03-01T08:15"),
        ] {
            assert_eq!(
                when(typed).map(|when| when.start),
                format!("{meant}Z").parse().ok(),
                "{typed}"
            );
        }
    }

    #[test]
    fn a_day_lasts_until_its_end_and_what_is_unclear_is_refused() {
        assert_eq!(when("2026-03-01").unwrap().end.to_string(), "2026-03-02T00:00:00Z");
        for typed in
            ["", "2", "12/03/2026", "1/2/3", "2026-02-30", "25:00", "soon", "14:30 CET", "1.3.26"]
        {
            assert_eq!(when(typed), None, "{typed}");
        }
    }
}
