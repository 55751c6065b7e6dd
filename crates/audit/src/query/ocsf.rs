//! This module converts records to events of the Open Cybersecurity Schema Framework (OCSF).
//! `docs/audit.md` describes the mapping.

use nodeproof_decision::Action;
use serde_json::{Value, json};

use super::Finding;
use crate::{Denied, Event, Record};

pub const VERSION: &str = "1.6.0";

const AUTHENTICATION: (u64, &str) = (3002, "Authentication");
const ACCOUNT_CHANGE: (u64, &str) = (3001, "Account Change");
const ENTITY_MANAGEMENT: (u64, &str) = (3004, "Entity Management");
const LIFECYCLE: (u64, &str) = (6002, "Application Lifecycle");
const DETECTION: (u64, &str) = (2004, "Detection Finding");
const BASE: (u64, &str) = (0, "Base Event");
const OTHER: u64 = 99;

/// Returns one event for the record, and a second event if the record is a finding.
pub fn events(record: &Record, line: &[u8]) -> impl Iterator<Item = Value> {
    let mut event = activity(record);
    event["unmapped"] = serde_json::from_slice(line).unwrap_or_else(|_| json!({}));
    [event].into_iter().chain(Finding::of(record).map(|finding| detection(record, finding)))
}

fn activity(record: &Record) -> Value {
    let node = json!({ "name": record.subject().unwrap_or("unknown"), "uid": record.instance() });
    let actor = record.user().map(|name| json!({ "user": { "name": name } }));
    let account =
        |activity| base(record, ACCOUNT_CHANGE, activity, json!({ "user": node, "actor": actor }));
    let entity = |activity, name: &str| {
        base(
            record,
            ENTITY_MANAGEMENT,
            activity,
            json!({ "entity": { "name": name }, "actor": actor }),
        )
    };
    let lifecycle = |activity| base(record, LIFECYCLE, activity, json!({ "app": product(record) }));
    match (&record.event, record.action()) {
        (
            Event::Joined { .. }
            | Event::Refused { .. }
            | Event::Abandoned { .. }
            | Event::Summary { .. },
            _,
        ) => authentication(record, (1, "Logon"), node),
        (Event::Admitted { .. } | Event::Approved(_), _) => {
            authentication(record, (6, "Preauth"), node)
        }
        (Event::Issued { .. }, _) => authentication(record, (3, "Authentication Ticket"), node),
        (Event::Denied { .. } | Event::Configured { .. } | Event::Rebooted { .. }, _) => {
            authentication(record, (OTHER, &record.name), node)
        }
        (_, Some(Action::Enroll(_))) => account((1, "Create")),
        (_, Some(Action::Reimage { .. })) => account((4, "Password Reset")),
        (_, Some(Action::Reinstate)) => account((2, "Enable")),
        (_, Some(Action::Revoke { .. })) => account((5, "Disable")),
        (_, Some(Action::Forget { .. } | Action::Remove)) | (Event::Collected { .. }, _) => {
            account((6, "Delete"))
        }
        (Event::AttestationChanged(change), _) => entity((3, "Update"), change.node.as_str()),
        (Event::Published { node, .. }, _) => entity((3, "Update"), node.as_str()),
        (Event::InventoryLoaded { .. }, _) => entity((3, "Update"), "inventory"),
        (Event::LedgerCreated(_), _) => entity((1, "Create"), "ledger"),
        (Event::LedgerRestored { .. }, _) => entity((3, "Update"), "ledger"),
        (Event::Migrated { .. }, _) => entity((5, "Move"), "ledger"),
        (Event::Started { .. }, _) => lifecycle((3, "Start")),
        (Event::Stopped, _) => lifecycle((4, "Stop")),
        _ => base(record, BASE, (OTHER, &record.name), json!({})),
    }
}

fn authentication(record: &Record, activity: (u64, &str), mut user: Value) -> Value {
    let (has_failed, detail, count) = match &record.event {
        Event::Refused { detail, .. } => (true, Some(detail), 1),
        Event::Denied { denied: Denied { detail, .. }, count } => (true, Some(detail), *count),
        Event::Summary { count, .. } => (true, None, *count),
        Event::Abandoned { .. } => (true, None, 1),
        _ => (false, None, 1),
    };
    if let Some(name) = record.user() {
        user["name"] = json!(name);
    }
    let certificate = record.all_certificates().next().map(|one| {
        json!({
            "issuer": "the cluster's CA",
            "serial_number": one.serial,
            "expiration_time": one.expires_at.as_millisecond(),
            "fingerprints": [{ "algorithm_id": 3, "algorithm": "SHA-256", "value": one.fingerprint.hex() }],
        })
    });
    let fields = json!({
        "user": user,
        "service": { "name": "nodeproof" },
        "src_endpoint": record.source().map(|source| json!({ "ip": source.ip(), "port": source.port() })),
        "status_id": if has_failed { 2 } else { 1 },
        "status": if has_failed { "Failure" } else { "Success" },
        "status_code": record.reason(),
        "status_detail": detail,
        "severity_id": if has_failed { 2 } else { 1 },
        "count": Some(count).filter(|count| *count > 1),
        "certificate": certificate,
    });
    base(record, AUTHENTICATION, activity, fields)
}

fn detection(record: &Record, finding: Finding) -> Value {
    let fields = json!({
        "severity_id": if finding.is_grave() { 4 } else { 2 },
        "finding_info": { "uid": record.id, "title": finding.title(), "types": [finding], "desc": record.headline() },
        "remediation": { "desc": finding.advice() },
        "resources": record.subject().map(|name| json!([{ "name": name, "uid": record.instance() }])),
    });
    let mut event = base(record, DETECTION, (1, "Create"), fields);
    event["metadata"]["uid"] = json!(format!("{}-finding", record.id));
    event
}

fn base(
    record: &Record,
    (class, class_name): (u64, &str),
    (activity, activity_name): (u64, &str),
    fields: Value,
) -> Value {
    let mut event = json!({
        "category_uid": class / 1000,
        "class_uid": class,
        "class_name": class_name,
        "activity_id": activity,
        "activity_name": activity_name,
        "type_uid": class * 100 + activity,
        "time": record.time.as_millisecond(),
        "severity_id": 1,
        "message": record.headline(),
        "metadata": {
            "version": VERSION,
            "product": product(record),
            "uid": record.id,
            "correlation_uid": record.id,
            "event_code": record.name,
            "log_name": record.chain,
            "log_provider": record.replica,
            "sequence": record.seq,
        },
    });
    if let (Value::Object(event), Value::Object(fields)) = (&mut event, fields) {
        event.extend(fields);
    }
    drop_nulls(&mut event);
    event
}

fn product(record: &Record) -> Value {
    json!({ "name": "nodeproof", "vendor_name": "nodeproof", "version": record.version })
}

/// Removes null fields, which OCSF does not allow.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}
