//! These tests archive closed audit files in moto's S3.

use nodeproof_tests::lab::{Lab, Moto};
use nodeproof_tests::{Finished, Machine, Run, Site, binary, wait_until};

const PERMISSIONS: [&str; 2] = ["s3:*", "ec2:DescribeInstances"];
const NO_LOCK: &str = "x-amz-acl: private";

fn set_up(bucket_header: &str, keys: &str, archive_keys: &str) -> (Moto, Site, Machine) {
    let (lab, mut moto) = (Lab::new(), Moto::start());
    let mut site = Site::init(&lab.host("198.18.0.5"), "");
    moto.serve_site(&mut site, &PERMISSIONS, "every_instance_in_vpc: true");
    moto.s3("PUT /logs", bucket_header, "<CreateBucketConfiguration><LocationConstraint>eu-west-1</LocationConstraint></CreateBucketConfiguration>");
    moto.check_callers(false);
    let url = Moto::url();
    site.prepend(&format!("audit: {{{keys} archive: {{{archive_keys} url: 's3://logs/prod', endpoint: '{url}', insecure_http: true}}}}"));
    let worker = site.list("worker-1", &lab.host("198.18.0.11"));
    (moto, site, worker)
}

/// Runs an `audit` command as someone who has only the bucket and the public key.
fn from_the_bucket(site: &Site, words: &str) -> Finished {
    let mut command = site.host.command(binary("nodeproof"));
    command.envs(site.environment.clone()).env("AWS_ENDPOINT_URL_S3", Moto::url());
    command
        .words(&format!(
            "audit {words} --log s3://logs/prod --key {}",
            site.path("audit.pub").display()
        ))
        .run()
}

fn key_of(file: &str) -> String {
    file.replace("audit/", "/logs/prod/")
}

#[test]
fn a_replaced_machine_s_log_is_whole_and_locked_in_the_archive_and_every_command_reads_it() {
    let (moto, site, worker) =
        set_up("x-amz-bucket-object-lock-enabled: true", "segment_size: 2KiB,", "");
    assert!(site.run("check").stdout.contains("locked in GOVERNANCE mode for 365 days"));
    let verifier = site.serve();
    worker.join().assert_success();
    site.run("nodes revoke worker-1").assert_success();
    worker.renew().fails(1, "revoked");
    verifier.stop().assert_success();
    assert_eq!(
        site.run("audit verify --complete").assert_success().matches("intact and signed").count(),
        4
    );
    let (files, all) = (site.log_files("verifier"), site.run("audit query --json").json());
    assert!(
        moto.s3(&format!("HEAD {}", key_of(&files[0])), NO_LOCK, "")
            .to_lowercase()
            .contains("x-amz-object-lock-mode: governance")
    );

    std::fs::remove_dir_all(site.path("audit")).unwrap();
    from_the_bucket(&site, "verify --complete").assert_success();
    assert_eq!(from_the_bucket(&site, "query --json").json(), all);
    assert_eq!(site.run("audit query --json --since 1h").json(), all);
    for (command, words) in [
        ("explain worker-1", "revoke by"),
        ("replay", "in force at the time: 1. Would change: 0. Not known: 0."),
        ("export", "\"class_uid\":3002"),
        ("report --out -", "\"is_intact\":true"),
    ] {
        from_the_bucket(&site, command).fails(0, words);
    }
    assert!(site.run("audit reconcile").assert_success().contains("live certificates: 1"));

    // Object Lock keeps each version, but a later version or a delete marker can still hide it.
    let first = moto
        .s3(&format!("GET {}", key_of(&files[0])), NO_LOCK, "")
        .split_once("\r\n\r\n")
        .unwrap()
        .1
        .to_owned();
    moto.put(&key_of(&files[0])[1..], &first);
    from_the_bucket(&site, "verify").assert_success();
    for content in ["another history", &first] {
        moto.put(&key_of(&files[0])[1..], content);
    }
    from_the_bucket(&site, "verify").fails(1, "000001.jsonl was written over or deleted");
    moto.s3(&format!("DELETE {}", key_of(&files[files.len() - 2])), NO_LOCK, "");
    from_the_bucket(&site, "verify").fails(1, "is missing: the saved head");
    let checkpoint =
        key_of(&files[0]).replace("-000001.jsonl", ".json").replace("prod/", "prod/checkpoints/");
    let json = moto
        .s3(&format!("GET {checkpoint}"), NO_LOCK, "")
        .split_once("\r\n\r\n")
        .unwrap()
        .1
        .replace("\"archived\":", "\"archived\":0,\"was\":");
    moto.put(&checkpoint[1..], &json);
    from_the_bucket(&site, "verify").fails(1, "was forged");
}

#[test]
fn an_archive_that_is_down_stops_no_join_and_nothing_is_removed_before_it_has_caught_up() {
    let (mut moto, site, worker) = set_up(NO_LOCK, "segment_age: 1s, retention: 1s,", "");
    assert!(site.run("check").stdout.contains("none is locked"));
    let mut verifier = site.serve();
    wait_until("it has listed the bucket", || {
        moto.s3("GET /logs", NO_LOCK, "").contains("checkpoints/")
    });
    moto.allow("User", "verifier", &["s3:List*", "s3:Get*"]);
    moto.check_callers(true);
    worker.join().assert_success();
    let first = site
        .log_files("verifier")
        .into_iter()
        .find(|file| site.read(file).contains("joined"))
        .unwrap();
    verifier.wait_for("this needs s3:PutObject");
    wait_until("five files are closed", || {
        worker.renew().assert_success();
        site.log_files("verifier").len() > 5
    });
    assert!(site.path(&first).exists());

    let joins = site.records("joined").len();
    moto.allow("User", "verifier", &PERMISSIONS);
    wait_until("the first file is archived and removed", || !site.path(&first).exists());
    verifier.stop().assert_success();
    moto.check_callers(false);
    assert_eq!(
        site.run("audit query --json --outcome joined").json().as_array().unwrap().len(),
        joins
    );
    site.run("audit verify").assert_success();
    moto.s3(&format!("DELETE {}", key_of(&first)), NO_LOCK, "");
    site.run("audit verify").fails(1, "a file is missing");
}

#[test]
fn the_archive_shows_a_log_and_a_ledger_that_were_rolled_back_together_and_gets_no_key() {
    let (moto, site, worker) = set_up(NO_LOCK, "", "");
    site.serve().stop().assert_success();
    let copy = |from: &str, to: &str| {
        std::process::Command::new("cp")
            .arg("-aT")
            .args([site.path(from), site.path(to)])
            .run()
            .assert_success()
    };
    copy("audit", "audit.old");
    copy("ledger.db", "ledger.old");
    let verifier = site.serve();
    worker.join().assert_success();
    verifier.stop().assert_success();

    std::fs::remove_dir_all(site.path("audit")).unwrap();
    copy("audit.old", "audit");
    copy("ledger.old", "ledger.db");
    for link in [format!("policies/{}.json", "0".repeat(64)), "verifier.0-000001.jsonl".into()] {
        std::os::unix::fs::symlink(site.path("audit.key"), site.path(&format!("audit/{link}")))
            .unwrap();
    }
    let mut verifier = site.serve();
    verifier.wait_for("does not continue from");
    verifier.stop().assert_success();
    let listed = moto.s3("GET /logs", NO_LOCK, "");
    assert!(!listed.contains("policies/0000") && !listed.contains("verifier.0-"), "{listed}");
}

#[test]
fn a_lock_that_is_asked_for_and_cannot_be_had_fails_the_check() {
    let (_moto, site, _) = set_up(NO_LOCK, "", "lock: compliance,");
    site.run("check").fails(2, "has no Object Lock");
}
