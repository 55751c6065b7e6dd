//! These tests recover from a ledger that is outdated, truncated, damaged or missing.

use std::fs;

use nodeproof_tests::fixtures::assert_kept;
use nodeproof_tests::{Machine, Run, Site, Subnet, fixtures, wait_until};
use rusqlite::Connection;
use serde_json::Value;

use crate::World;

const TPM: &str = "sha256:abababababababababababababababababababababababababababababababab";

/// These machines are in each state that an admin action or a join can leave. The backup has only
/// their first joins.
struct Past {
    world: World,
    forgotten: Machine,
    enrolled: Machine,
    late: Machine,
}

impl Past {
    fn make() -> Self {
        let world = World::start();
        let World { site, worker, net, .. } = &world;
        let [mut forgotten, enrolled, late] =
            [2, 3, 4].map(|n| site.list(&format!("worker-{n}"), &net.host(10 + n)));
        worker.join().assert_success();
        forgotten.join().assert_success();
        site.run(&format!("ledger backup --out {}", site.path("backup.db").display()))
            .assert_success();

        late.join().assert_success();
        for order in [
            "revoke worker-4",
            "reinstate worker-4",
            "revoke worker-1 --note stolen",
            "forget worker-2",
        ] {
            site.run(&format!("nodes {order}")).assert_success();
        }
        site.run(&format!("nodes enroll worker-3 --endorsement-key {TPM}")).assert_success();
        forgotten.wipe();
        Self { world, forgotten, enrolled, late }
    }

    fn stop(self) -> (Site, [Machine; 4]) {
        let Self { world: World { site, worker, verifier, .. }, forgotten, enrolled, late } = self;
        verifier.stop().assert_success();
        // The audit log is now the only source to restore from.
        fs::remove_file(site.path("deny-list.json")).unwrap();
        (site, [worker, forgotten, enrolled, late])
    }
}

fn assert_nothing_is_undone(site: &Site, [revoked, forgotten, enrolled, late]: [&Machine; 4]) {
    revoked.renew().fails(1, "revoked");
    enrolled.join().fails(1, "tpm_required");
    site.claimant("worker-4", &late.host).join().fails(1, "identity_conflict");
    late.agent("status").run().assert_success();
    forgotten.join().assert_success();
    assert_eq!(site.run("nodes show worker-1 --json").json()["revocation"]["note"], "stolen");
}

/// Removes the dates of admin actions, because a restore takes them from audit records, which are
/// written at a slightly different time.
fn without_admin_action_dates(mut nodes: Value) -> Value {
    for node in nodes.as_array_mut().unwrap() {
        for path in [
            "/enrolled_at",
            "/reinstated_at",
            "/revocation/at",
            "/forgotten_at",
            "/enrolled_key_at",
        ] {
            node.pointer_mut(path).into_iter().for_each(|date| *date = date.is_null().into());
        }
    }
    nodes
}

pub fn sql(site: &Site, statement: &str) {
    assert_eq!(Connection::open(site.path("ledger.db")).unwrap().execute(statement, []), Ok(1));
}

#[test]
fn a_backup_that_is_copied_into_place_is_caught_up_at_the_start() {
    let (site, machines) = Past::make().stop();
    fs::copy(site.path("backup.db"), site.path("ledger.db")).unwrap();
    // A command in between must not make the ledger look current.
    site.run("nodes revoke inventory/other").assert_success();
    assert!(site.run("check").assert_success().contains("4 records are older than the audit log"));

    let _verifier = site.serve();

    assert_nothing_is_undone(&site, machines.each_ref());
    assert_eq!(site.records("ledger_restored")[0]["records"], 4);
}

#[test]
fn a_backup_that_is_restored_under_a_running_verifier_undoes_nothing() {
    let Past { world: World { site, worker, .. }, forgotten, enrolled, late } = &Past::make();

    let mut ledger = Connection::open(site.path("ledger.db")).unwrap();
    ledger.restore("main", site.path("backup.db"), None::<fn(_)>).unwrap();

    assert_nothing_is_undone(site, [worker, forgotten, enrolled, late]);
}

#[test]
fn a_lost_ledger_comes_back_the_same_from_a_backup_or_from_the_log_alone() {
    let (site, machines) = Past::make().stop();
    let nodes = || without_admin_action_dates(site.ledger());
    let (before, whole) = (nodes(), fs::read(site.path("ledger.db")).unwrap());

    for from in [format!("--from {}", site.path("backup.db").display()), String::new()] {
        for length in [whole.len() - 1, whole.len() - 1000, whole.len() - 4096, 100, 1] {
            fs::write(site.path("ledger.db"), &whole[..length]).unwrap();
            for command in ["check", "serve", "nodes list", "ledger create"] {
                site.run(command).fails(2, "run `nodeproof ledger restore`");
            }
        }
        assert!(
            site.run(&format!("ledger restore {from}"))
                .assert_success()
                .contains("The damaged ledger is kept as")
        );
        assert_eq!(nodes(), before);
        assert_eq!(site.run("ledger restore --json").json()["restored"], 0);
    }

    fs::remove_file(site.path("ledger.db")).unwrap();
    site.run("ledger restore").assert_success();
    let verifier = site.serve();
    assert_nothing_is_undone(&site, machines.each_ref());
    site.run("audit verify").assert_success();
    verifier.stop().assert_success();
}

#[test]
fn the_first_release_s_log_is_enough_to_restore_its_ledger() {
    let site = Site::empty(&Subnet::fresh().host(1), 3988);
    fixtures::copy("verifier", &site.path(""));
    let essentials = || {
        let paths = [
            "/instance",
            "/pin/identity_key",
            "/pin/profile/verified_labels",
            "/pin/tpm",
            "/certificates",
            "/enrolled_key",
            "/revocation/note",
        ];
        let nodes = site.ledger();
        Vec::from_iter(
            nodes
                .as_array()
                .unwrap()
                .iter()
                .map(|node| paths.map(|path| node.pointer(path).cloned())),
        )
    };
    let before = essentials();
    assert_eq!(site.run("ledger restore --json").json()["restored"], 0);

    fs::remove_file(site.path("ledger.db")).unwrap();
    site.run("ledger restore").assert_success();

    assert_kept(&serde_json::json!(before), &serde_json::json!(essentials()));
}

#[test]
fn a_log_that_was_edited_restores_nothing_unless_the_operator_accepts_the_gap() {
    let (site, _) = Past::make().stop();
    site.edit(&site.log_files("admin")[0], "\"action\":\"forget\"", "\"action\":\"enroll\"");
    site.run("check").fails(1, "record 4 of admin.");
    fs::copy(site.path("backup.db"), site.path("ledger.db")).unwrap();

    site.run("serve")
        .fails(2, "the ledger is older than the audit log, in which records 4 to 4 of admin.");
    site.run("ledger restore").fails(1, "nothing was restored");
    assert!(
        site.run("ledger restore --incomplete")
            .assert_success()
            .contains("It may lack admin actions")
    );

    site.serve().stop().assert_success();
    let [revoked, edited] =
        ["worker-1", "worker-2"].map(|name| site.run(&format!("nodes show {name} --json")).json());
    assert_eq!((&revoked["state"], &edited["enrolled_at"]), (&"revoked".into(), &Value::Null));
    assert_eq!(
        site.run("audit query --reason state_dropped --json").json()[0]["event"],
        "ledger_restored"
    );
}

#[test]
fn a_ledger_that_an_operator_has_made_empty_stays_so() {
    let (site, _) = Past::make().stop();
    fs::remove_file(site.path("ledger.db")).unwrap();
    site.run("ledger create").assert_success();

    (0..2).for_each(|_| drop(site.serve().stop().assert_success()));

    assert_eq!(site.ledger(), serde_json::json!([]));
}

#[test]
fn a_backup_overwrites_nothing_and_one_that_is_cut_is_refused() {
    let World { site, .. } = &World::start();
    let path = site.path("backup.db").display().to_string();
    site.run(&format!("ledger backup --out {path}")).assert_success();
    site.run(&format!("ledger backup --out {path}")).fails(2, "overwrites nothing");

    fs::write(&path, &fs::read(&path).unwrap()[..9000]).unwrap();

    site.run(&format!("ledger restore --from {path}")).fails(2, "not a complete backup");
}

#[test]
fn a_verifier_whose_shared_memory_is_removed_issues_nothing_and_loses_no_admin_action() {
    let World { site, worker, verifier, .. } = World::start();
    worker.join().assert_success();

    fs::remove_file(site.path("ledger.db-shm")).unwrap();
    site.run("nodes revoke worker-1").assert_success();

    worker.renew().fails(3, "unavailable");
    site.refusal("unavailable", "ledger.db-shm was moved or replaced");
    verifier.stop().assert_success();
    assert_eq!(site.run("nodes show worker-1 --json").json()["state"], "revoked");
}

#[test]
fn a_record_that_cannot_be_read_stops_only_its_own_machine_until_it_is_restored() {
    let World { site, worker, net, .. } = &World::start();
    let damaged = site.list("worker-2", &net.host(12));
    [worker, &damaged].iter().for_each(|machine| drop(machine.join().assert_success()));
    site.run("nodes revoke worker-2").assert_success();

    sql(site, "UPDATE objects SET value = '{}' WHERE key = 'inventory/worker-2'");

    let listed = site.run("nodes list").fails(1, "record inventory/worker-2 is damaged");
    assert!(listed.contains("worker-1  joined"));
    site.run("check").fails(1, "run `nodeproof ledger restore`");
    worker.renew().assert_success();
    damaged.renew().fails(3, "unavailable");
    site.run("nodes revoke worker-1").assert_success();
    assert!(site.read("deny-list.json").contains(r#""worker-2":"revoked""#));

    site.run("ledger restore").assert_success();
    site.run("nodes reinstate worker-2").assert_success();
    damaged.renew().assert_success();
}

#[test]
fn a_lock_that_no_record_needs_is_collected() {
    let World { site, worker, .. } =
        &World::with(|site| site.prepend("collection: {interval: 1s}"));
    worker.join().assert_success();
    let ledger = Connection::open(site.path("ledger.db")).unwrap();
    let names = || {
        ledger.query_row("SELECT group_concat(key) FROM objects WHERE kind = 'name'", [], |row| {
            row.get::<_, String>(0)
        })
    };

    sql(
        site,
        r#"INSERT INTO objects SELECT kind, 'orphan', 1, replace(value, 'worker-1', 'gone') FROM objects WHERE kind = 'name'"#,
    );

    wait_until("only the name that is in use is left", || names().unwrap() == "worker-1");
    worker.renew().assert_success();
}

#[test]
fn init_leaves_a_state_directory_that_is_in_use_alone() {
    let World { site, verifier, .. } = World::start();
    verifier.stop().assert_success();
    fs::rename(site.path("ledger.db"), site.path("elsewhere")).unwrap();

    let init = format!(
        "init --cluster c --advertise 198.18.0.1 --dir {} --state-dir {}",
        site.path("new").display(),
        site.path("").display()
    );

    site.offline(&init).fails(2, "to make only a new join CA, leave it out");
    assert!(!site.path("ledger.db").exists() && !site.path("new").exists());
}

#[test]
fn a_restore_says_so_if_the_admin_log_was_lost_with_the_ledger() {
    let (site, _machines) = Past::make().stop();
    std::process::Command::new("sh")
        .args(["-c", "rm ledger.db audit/admin*"])
        .current_dir(site.path(""))
        .run()
        .assert_success();
    let restore = format!("ledger restore --from {}", site.path("backup.db").display());
    site.run(&restore).fails(1, "no admin.* files");
    site.run(&format!("{restore} --incomplete")).assert_success();
}

#[test]
fn another_cluster_s_backup_is_refused() {
    let (site, _machines) = Past::make().stop();
    site.edit("nodeproof.yaml", "cluster: \"", "cluster: \"other-");
    let restore =
        format!("ledger restore --incomplete --from {}", site.path("backup.db").display());
    site.run(&restore).fails(1, "a backup of cluster");
}
