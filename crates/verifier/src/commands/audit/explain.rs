//! `audit explain` describes one record or one node's history.

use jiff::Timestamp;
use nodeproof_audit::Record;
use nodeproof_audit::query::explain::{self, NodeHistory};
use nodeproof_audit::query::{Filter, Finding};
use nodeproof_protocol::printable;
use nodeproof_system::Error;
use serde_json::{Value, json};

use super::Log;
use crate::commands::Report;

pub fn run(log: &Log, typed: &str) -> Result<Report, Error> {
    let subject = Filter::name(typed);
    let may_be_an_id =
        (8..=24).contains(&subject.len()) && subject.bytes().all(|byte| byte.is_ascii_hexdigit());
    if let Some(report) = may_be_an_id.then(|| of_record(log, &subject)).transpose()?.flatten() {
        return Ok(report);
    }
    let (mut life, now) = (NodeHistory::default(), Timestamp::now());
    log.each(&Filter { node: Some(subject.clone()), ..Filter::default() }, |record, _| {
        life.add(record);
        Ok(())
    })?;
    if life.episodes().is_empty() {
        let hint = match may_be_an_id {
            true => {
                "The record may be on another replica, or be a summary, which is written up to a minute later"
            }
            false => {
                "See `nodeproof nodes list`, or use `nodeproof audit query` with --address or --serial. An ID takes at least 8 digits"
            }
        };
        return Err(Error::Failed(format!("the log has nothing on {}. {hint}", printable(typed))));
    }
    let json = json!({ "node": subject, "standing": life.current_status(now), "story": life.episodes(), "fix": life.fix() });
    Ok(Report::done(life.render(&subject, now), json))
}

fn of_record(log: &Log, id: &str) -> Result<Option<Report>, Error> {
    let mut found = None;
    log.each(&Filter { id: Some(id.into()), ..Filter::default() }, |record, line| {
        match found.replace((record, serde_json::from_slice::<Value>(line).unwrap_or_default())) {
            Some(_) => {
                Err(Error::Usage(format!("several IDs start with {id}; give all 24 digits")))
            }
            None => Ok(()),
        }
    })?;
    let Some((record, whole)) = found else { return Ok(None) };
    let earlier = record.tpm().map(|_| join_before(log, &record)).transpose()?.flatten();
    let story = explain::record(&record, earlier.as_ref());
    let json = json!({ "record": whole, "summary": record.headline(), "finding": Finding::of(&record), "fix": record.fix(), "story": story });
    Ok(Some(Report::done(story, json)))
}

fn join_before(log: &Log, record: &Record) -> Result<Option<Record>, Error> {
    let (instance, events, mut last) =
        (record.instance().map(String::from), vec!["joined".into()], None);
    log.each(
        &Filter { instance, events, until: Some(record.time), ..Filter::default() },
        |record, _| {
            last = Some(record);
            Ok(())
        },
    )?;
    Ok(last)
}
