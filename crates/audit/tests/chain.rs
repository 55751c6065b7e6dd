use std::fs;
use std::ops::ControlFlow;
use std::path::PathBuf;

use jiff::Timestamp;
use nodeproof_audit::*;
use nodeproof_protocol::{AuditId, Fingerprint};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

struct Directory {
    dir: TempDir,
    home: LogDir,
    head: Head,
}

fn record(text: &str) -> (AuditId, Event) {
    (AuditId::fresh(), Event::InventoryRejected { detail: text.into() })
}

fn at(second: usize) -> Timestamp {
    Timestamp::from_second(second as i64).unwrap()
}

/// Recomputes the hashes, as an attacker would who can write the files but lacks the key.
fn rehash(lines: &mut [String]) {
    let mut previous: Option<String> = None;
    for line in lines {
        if let Some(previous) = &previous {
            let from = line.find(r#""prev":""#).unwrap() + 8;
            line.replace_range(from..from + 71, previous);
        }
        line.truncate(line.rfind(r#","hash":"#).unwrap());
        let hash = previous.insert(Fingerprint::of(line.as_bytes()).to_string());
        *line += &format!(",\"hash\":\"{hash}\"}}\n");
    }
}

impl Directory {
    /// Record n is written at second n.
    fn with_files(files: usize, records_in_each: usize) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let home = LogDir {
            directory: dir.path().join("audit"),
            signer: Signer::open(&dir.path().join("audit.key")).unwrap().into(),
            stamp: WriterInfo { replica: "one".into(), version: "1", policy: None },
            segment_bytes: 1 << 20,
        };
        let mut chain = Chain::open(&home, Role::Verifier).unwrap();
        for n in 0..files * records_in_each {
            if n % records_in_each == 0 {
                chain.close_segment().unwrap();
            }
            chain.append(&[record(&format!("n{n}."))], at(n + 1)).unwrap();
        }
        Self { head: chain.head().clone(), home, dir }
    }

    fn with_records(count: usize) -> Self {
        Self::with_files(1, count)
    }

    fn file(&self, number: usize) -> PathBuf {
        self.home.directory.join(format!("{}-{number:06}.jsonl", self.head.chain))
    }

    fn lines(&self, file: usize) -> Vec<String> {
        fs::read_to_string(self.file(file))
            .unwrap()
            .split_inclusive('\n')
            .map(String::from)
            .collect()
    }

    fn edit(&self, file: usize, edit: impl FnOnce(&mut Vec<String>)) {
        let mut lines = self.lines(file);
        edit(&mut lines);
        fs::write(self.file(file), lines.concat()).unwrap();
    }

    fn trust(&self, heads: &[Head]) -> Trust {
        Trust {
            keys: PublicKey::read_all(&self.dir.path().join("audit.pub")).unwrap(),
            heads: heads
                .iter()
                .map(|head| Expected { head: head.clone(), reaches: head.seq })
                .collect(),
            kept_since: None,
        }
    }

    fn report(&self, trust: &Trust) -> ChainReport {
        Sources::directory(&self.home.directory).verify(trust, &drop).unwrap().pop().unwrap()
    }

    /// Returns the number of the last valid record, and any damage.
    fn verify(&self, heads: &[Head]) -> (u64, Option<Damage>) {
        let report = self.report(&self.trust(heads));
        (report.head.seq, report.damage)
    }

    fn verify_with_head(&self) -> (u64, Option<Damage>) {
        self.verify(std::slice::from_ref(&self.head))
    }

    fn reopen(&self) -> Result<Chain, Error> {
        Chain::open(&self.home, Role::Verifier)
    }

    fn read(&self, cursor: &mut Cursor, prefilter: &Prefilter, at_most: usize) -> Vec<String> {
        let mut details = Vec::new();
        let take = |line: &[u8]| {
            let Event::InventoryRejected { detail } = Record::parse(line).unwrap().event else {
                panic!("another event")
            };
            details.push(detail);
            if details.len() < at_most { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        Sources::directory(&self.home.directory).read(cursor, prefilter, &drop, take).unwrap();
        details
    }
}

#[test]
fn a_chain_goes_on_across_restarts_and_keeps_text_on_its_line() {
    let (directory, text) =
        (Directory::with_records(2), "\"}\n{\"event\":\"joined\"\u{9b}2J\u{202e}\u{1f600}\u{7f}");
    directory.reopen().unwrap().append(&[record(text)], at(3)).unwrap();
    assert_eq!(directory.verify_with_head(), (3, None));
    assert!(directory.lines(1)[2].trim_end().bytes().all(|byte| matches!(byte, b' '..=b'~')));
    assert_eq!(directory.read(&mut Cursor::default(), &Prefilter::default(), 9)[2], text);
    assert_eq!(directory.head.to_string().parse(), Ok(directory.head.clone()));
}

#[test]
fn a_full_file_is_closed_and_the_chain_goes_on_also_from_an_empty_one() {
    let mut directory = Directory::with_records(1);
    directory.home.segment_bytes = 500;
    (0..4).for_each(|_| directory.reopen().unwrap().record(Event::Stopped).unwrap());
    directory.reopen().unwrap().close_segment().unwrap();
    directory.reopen().unwrap().record(Event::Stopped).unwrap();
    assert_eq!([1, 2, 3, 4].map(|file| directory.lines(file).len()), [2, 2, 1, 1]);
    assert_eq!(directory.verify_with_head(), (6, None));
}

#[test]
fn each_kind_of_damage_is_named_with_its_place() {
    let foreign = Directory::with_records(8).lines(1);
    let check = |edit: &dyn Fn(&mut Vec<String>), line: u64, damage: Damage| {
        let directory = Directory::with_files(3, 4);
        directory.edit(2, edit);
        let report = directory.report(&directory.trust(&[]));
        assert_eq!(
            (PathBuf::from(report.file), report.line, report.damage),
            (directory.file(2), line, Some(damage))
        );
    };
    let forge = |lines: &mut Vec<String>, through: usize| {
        lines[1] = lines[1].replace("n5.", "n9.");
        rehash(&mut lines[1..through]);
    };
    check(&|l| l[3] = l[3].replace("n7.", "n9."), 4, Damage::Edited);
    check(&|l| forge(l, 2), 2, Damage::Forged);
    check(&|l| forge(l, 4), 2, Damage::Forged);
    check(&|l| l[1] = l[1].replace("\"sig\":", "\"was\":"), 2, Damage::Unsigned);
    check(&|l| drop(l.remove(0)), 1, Damage::OutOfOrder { found: 6 });
    check(&|l| l.swap(1, 2), 2, Damage::OutOfOrder { found: 7 });
    check(&|l| l[2] = foreign[6].clone(), 3, Damage::OtherChain);
    check(&|l| l[1] = l[1].replace('\n', "\r\n"), 2, Damage::Reencoded);
    check(&|l| l[3].truncate(40), 4, Damage::CutInside);
    check(&|l| l.insert(1, "\n".into()), 2, Damage::NotARecord);
    check(&|l| l.insert(1, "x".repeat(2 << 20)), 2, Damage::NotARecord);
    check(&|l| l[1] = l[1].replace("\"v\":1", "\"v\":2"), 2, Damage::UnknownVersion { version: 2 });
}

#[test]
fn records_of_two_histories_that_the_key_did_sign_do_not_fit_together() {
    for (file, line) in [(2, 0), (2, 1)] {
        let directory = Directory::with_files(2, 2);
        let first_history = directory.lines(file)[line].clone();
        fs::remove_file(directory.file(2)).unwrap();
        directory.edit(1, |lines| lines.truncate(1));
        let mut chain = directory.reopen().unwrap();
        chain.record(Event::Stopped).unwrap();
        chain.close_segment().unwrap();
        chain.append(&[record("a"), record("b")], at(9)).unwrap();
        directory.edit(file, |lines| lines[line] = first_history);
        assert_eq!(directory.verify(&[]), (2 + line as u64, Some(Damage::BrokenLink)));
    }
}

#[test]
fn a_chain_needs_its_own_key() {
    let (directory, other) = (Directory::with_records(2), Directory::with_records(0));
    assert_eq!(directory.report(&other.trust(&[])).damage, Some(Damage::UnknownKey));

    let mut checkpoint = directory.reopen().unwrap().checkpoint(1);
    assert!(checkpoint.is_genuine());
    checkpoint.archived = 0;
    assert!(!checkpoint.is_genuine());
    (checkpoint.archived, checkpoint.head.seq) = (1, 1);
    assert!(!checkpoint.is_genuine());
}

#[test]
fn a_cut_rewritten_or_deleted_chain_shows_only_against_a_head() {
    let directory = Directory::with_records(4);
    assert!(directory.reopen().unwrap().descends_from(&directory.head).unwrap());
    directory.edit(1, |lines| lines.truncate(2));
    assert_eq!(directory.verify(&[]), (2, None));
    assert_eq!(directory.verify_with_head(), (2, Some(Damage::CutShort { head: 4 })));

    let mut chain = directory.reopen().unwrap();
    let kept = chain.head().clone();
    assert!(!chain.descends_from(&directory.head).unwrap());
    chain.append(&[record("a"), record("b"), record("c")], at(9)).unwrap();
    assert!(!chain.descends_from(&directory.head).unwrap() && chain.descends_from(&kept).unwrap());
    assert_eq!(directory.verify_with_head(), (3, Some(Damage::Rewritten)));
    chain.record(Event::HeadMismatch { head: directory.head.clone() }).unwrap();
    assert_eq!(directory.verify(&[]), (6, Some(Damage::Lost { head: 4 })));

    fs::remove_file(directory.file(1)).unwrap();
    assert_eq!(directory.verify_with_head(), (0, Some(Damage::CutShort { head: 4 })));
}

#[test]
fn retention_leaves_a_chain_that_verifies_and_excuses_no_other_removal() {
    let directory = Directory::with_files(4, 2);
    let prune = |cutoff, archived| {
        directory.home.prune(
            &directory.head.chain,
            (at(cutoff), std::time::Duration::ZERO),
            archived,
            |event| directory.reopen()?.record(event),
        )
    };
    assert_eq!(prune(2, None).unwrap(), 0, "its last record is not older");
    assert_eq!(prune(99, Some(1)).unwrap(), 0, "the archive lacks it");
    let heads = [1, 2].map(|number| {
        directory
            .home
            .last_record(&SegmentName { chain: directory.head.chain.clone(), number })
            .unwrap()
            .unwrap()
            .0
    });
    assert_eq!(prune(5, Some(99)).unwrap(), 2);
    assert_eq!(directory.verify(&heads[..1]).1, Some(Damage::HeadRemoved { head: 2 }));
    assert_eq!(directory.verify(&heads[1..]).1, None);
    assert_eq!(
        directory.verify(&[Head { hash: heads[0].hash, ..heads[1].clone() }]).1,
        Some(Damage::Rewritten)
    );
    assert!(!directory.file(2).exists());
    assert_eq!(directory.verify_with_head(), (9, None));

    let of_archive = |since| {
        directory.report(&Trust { kept_since: Some(at(since)), ..directory.trust(&[]) }).damage
    };
    assert_eq!((of_archive(4), of_archive(5)), (Some(Damage::StartMissing { found: 5 }), None));

    let third = directory.lines(3);
    fs::remove_file(directory.file(3)).unwrap();
    assert_eq!(directory.verify(&[]).1, Some(Damage::StartMissing { found: 7 }));

    let mut backdated = third.iter().map(|line| line.replace("1970", "1960")).collect::<Vec<_>>();
    rehash(&mut backdated);
    fs::write(directory.file(3), backdated.concat()).unwrap();
    assert!(matches!(prune(1, None), Err(Error::Damaged { damage: Damage::Forged, .. })));
}

#[test]
fn a_line_that_a_crash_tore_is_no_damage_and_is_kept_by_the_next_start() {
    for (whole, kept, zeros) in
        [(0, 20, 0), (2, 20, 0), (2, 3, 4096), (2, 0, 4096), (2, usize::MAX, 0)]
    {
        let directory = Directory::with_records(whole + 1);
        directory.edit(1, |lines| {
            let line = lines[whole].trim_end();
            lines[whole] = format!("{}{}", &line[..kept.min(line.len())], "\0".repeat(zeros));
        });
        let (report, torn) =
            (directory.report(&directory.trust(&[])), directory.lines(1).remove(whole));
        assert!(report.torn_tail && report.damage.is_none());

        directory.reopen().unwrap();
        assert_eq!(directory.verify(&[]), (whole as u64 + 1, None));
        assert_eq!(
            serde_json::from_str::<serde_json::Value>(&directory.lines(1)[whole]).unwrap()["text"],
            torn
        );
    }
}

#[test]
fn an_end_that_no_crash_could_leave_is_damage_and_blocks_no_start() {
    for edit in [|line: &str| line.replace('\n', " "), |_: &str| "hello".to_owned()] {
        let directory = Directory::with_records(2);
        directory.edit(1, |lines| lines[1] = edit(&lines[1]));
        assert!(directory.verify(&[]).1.is_some());
        directory.reopen().unwrap();
        assert_eq!(directory.verify(&[]), (2, Some(Damage::WrittenOver)));
    }
}

#[test]
fn a_damaged_or_forged_last_record_is_not_built_on() {
    let directory = Directory::with_records(2);
    directory.edit(1, |lines| lines[1] = lines[1].replace("n1.", "n9."));
    assert!(matches!(directory.reopen(), Err(Error::Damaged { damage: Damage::Edited, .. })));
    directory.edit(1, |lines| rehash(lines));
    assert!(matches!(directory.reopen(), Err(Error::Damaged { damage: Damage::Forged, .. })));
}

#[test]
fn a_second_copy_of_a_file_must_be_the_start_of_the_first() {
    let directory = Directory::with_records(3);
    let (lines, copy) = (directory.lines(1), directory.home.directory.join("a.jsonl"));
    fs::write(&copy, &lines.concat()[..900]).unwrap();
    assert_eq!(directory.verify_with_head(), (3, None));
    fs::write(&copy, lines.concat().replace("n1.", "n9.")).unwrap();
    assert!(matches!(directory.verify(&[]).1, Some(Damage::CopiesDiffer { .. })));

    fs::write(&copy, lines.concat()).unwrap();
    directory.edit(1, |lines| lines.truncate(1));
    assert_eq!(directory.verify_with_head(), (1, Some(Damage::CutShort { head: 3 })));
}

#[test]
fn a_writer_follows_no_link_in_its_directory() {
    let directory = Directory::with_records(1);
    let secret = directory.dir.path().join("token");
    fs::write(&secret, "s3cret").unwrap();
    std::os::unix::fs::symlink(&secret, directory.file(2)).unwrap();
    assert!(directory.reopen().is_err() && fs::read(secret).unwrap() == b"s3cret");
}

#[test]
fn a_directory_has_one_verifier() {
    let directory = Directory::with_records(1);
    let _first = directory.reopen().unwrap();
    assert!(matches!(directory.reopen(), Err(Error::InUse { .. })));
}

#[tokio::test]
async fn there_is_no_receipt_once_the_file_is_deleted_replaced_or_cut() {
    let changes: [fn(&Directory); 3] = [
        |f| fs::remove_file(f.file(1)).unwrap(),
        |f| {
            fs::copy(f.file(1), f.dir.path().join("copy")).unwrap();
            fs::rename(f.dir.path().join("copy"), f.file(1)).unwrap();
        },
        |f| fs::write(f.file(1), "").unwrap(),
    ];
    for change in changes {
        let directory = Directory::with_records(1);
        let log = Log::start(directory.reopen().unwrap());
        change(&directory);
        assert!(log.append(AuditId::fresh(), Event::Stopped).await.is_err());
        assert!(log.failure().is_some() && log.with_chain(Chain::close_segment).is_err());
        assert_eq!(log.head(), directory.head);
    }
}

#[tokio::test]
async fn every_receipt_is_for_a_record_in_the_file() {
    let directory = Directory::with_records(0);
    let log = Log::start(directory.reopen().unwrap());
    let mut writers = tokio::task::JoinSet::new();
    for _ in 0..200 {
        let (log, file) = (log.clone(), directory.file(1));
        writers.spawn(async move {
            let id = log.append(AuditId::fresh(), Event::Stopped).await.unwrap();
            assert!(fs::read_to_string(file).unwrap().contains(id.as_str()));
        });
    }
    writers.join_all().await;
    assert_eq!(directory.verify(&[log.head()]), (200, None));
}

#[test]
fn a_deleted_chain_shows_beside_one_that_is_whole() {
    let directory = Directory::with_records(2);
    let mut admin = Chain::open(&directory.home, Role::Admin).unwrap();
    admin.record(Event::Stopped).unwrap();
    let trust = directory.trust(&[directory.head.clone(), admin.head().clone()]);
    let damage = || -> Vec<_> {
        Sources::directory(&directory.home.directory)
            .verify(&trust, &drop)
            .unwrap()
            .into_iter()
            .map(|chain| chain.damage)
            .collect()
    };
    assert_eq!(damage(), [None, None]);
    fs::remove_file(directory.file(1)).unwrap();
    assert_eq!(damage(), [None, Some(Damage::CutShort { head: 2 })]);
}

#[test]
fn a_writer_does_not_write_over_what_someone_else_appended() {
    let directory = Directory::with_records(1);
    let mut chain = directory.reopen().unwrap();
    directory.edit(1, |lines| lines.push("theirs\n".into()));
    assert!(chain.record(Event::Stopped).is_err());
    assert_eq!(directory.lines(1)[1], "theirs\n");
}

#[test]
fn chains_are_read_in_the_order_of_time_and_a_cursor_misses_and_repeats_nothing() {
    let directory = Directory::with_files(2, 2);
    Chain::open(&directory.home, Role::Admin).unwrap().append(&[record("admin")], at(3)).unwrap();
    let (mut cursor, all) = (Cursor::default(), Prefilter::default());
    assert_eq!(directory.read(&mut cursor, &all, 3), ["n0.", "n1.", "admin"]);
    assert_eq!(directory.read(&mut cursor, &all, 9), ["n2.", "n3."]);
    assert_eq!(cursor, Sources::directory(&directory.home.directory).end().unwrap());

    directory.reopen().unwrap().append(&[record("new")], at(9)).unwrap();
    let (mut durable, whole) = (all.clone(), directory.lines(2));
    durable.durable = Some(directory.head.clone());
    assert_eq!(directory.read(&mut cursor, &durable, 9), [""; 0]);
    directory.edit(2, |lines| lines[2].truncate(50));
    assert_eq!(directory.read(&mut cursor, &all, 9), [""; 0]);
    directory.edit(2, |lines| *lines = whole);
    assert_eq!(directory.read(&mut cursor, &all, 9), ["new"]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    /// A saved head is needed only to detect truncation at the very end of the chain.
    #[test]
    fn every_edit_deletion_swap_cut_and_forgery_is_found_where_it_is(
        file in 1..=3usize, other in 1..=3usize, at: Index, to: Index, flip in 1..=255u8, kind in 0..11,
    ) {
        let directory = Directory::with_files(3, 3);
        let (before, mut lines) = ([1, 2, 3].map(|n| directory.lines(n)).concat().concat(), directory.lines(file));
        let (mut bytes, line) = (lines.concat().into_bytes(), at.index(3));
        let byte = at.index(bytes.len());
        match kind {
            0 => bytes[byte] ^= flip,
            1 => drop(bytes.remove(byte)),
            2 => bytes.insert(byte, flip),
            3 => bytes.truncate(byte),
            4 => drop(lines.remove(line)),
            5 => lines.swap(line, (line + 1 + to.index(2)) % 3),
            6 => lines.insert(line, directory.lines(other)[to.index(3)].clone()),
            7 => {
                lines[line] = lines[line].replace("\"detail\":\"n", "\"detail\":\"m");
                rehash(&mut lines[line..]);
            }
            8 => {
                let other = directory.file(file % 3 + 1);
                lines = vec![fs::read_to_string(&other).unwrap()];
                fs::write(other, &bytes).unwrap();
            }
            _ => lines.clear(),
        }
        fs::write(directory.file(file), if kind < 4 { bytes } else { lines.concat().into() }).unwrap();
        let after: Vec<u8> = (1..=3).flat_map(|n| fs::read(directory.file(n)).unwrap()).collect();
        if kind == 10 {
            fs::remove_file(directory.file(file)).unwrap();
        }

        let (good, damage) = directory.verify_with_head();
        prop_assert!(damage.is_some());
        let same = before.bytes().zip(&after).take_while(|(a, b)| a == *b).count();
        if !matches!(damage, Some(Damage::StartMissing { .. })) && kind != 8 {
            prop_assert_eq!(good, before[..same].matches('\n').count() as u64, "{:?}", damage);
        }
        let is_cut = before.as_bytes().starts_with(after.strip_suffix(b"\0").unwrap_or(&after));
        prop_assert!(is_cut || directory.verify(&[]).1.is_some());
    }
}

#[test]
fn an_event_of_any_size_gives_a_record_that_verifies() {
    let directory = Directory::with_files(1, 1);
    let changes = |count, text: &str| {
        (0..count).map(|n| (format!("n{n}").parse().unwrap(), text.to_owned())).collect()
    };
    for event in [
        Event::InventoryRejected { detail: "\u{1f600}".repeat(2 << 20) },
        Event::InventoryLoaded { nodes: 1, changes: changes(100_000, "was removed") },
        Event::InventoryLoaded { nodes: 1, changes: changes(1000, &"\u{1f600}".repeat(1000)) },
    ] {
        directory.reopen().unwrap().record(event).unwrap();
    }

    assert_eq!(directory.verify(&[]), (4, None));
    for line in &directory.lines(1)[1..] {
        let record = Record::parse(line.as_bytes()).unwrap();
        assert!(line.contains("\"truncated\":true") && record.headline().len() > 200);
    }
}

#[test]
fn only_records_that_the_key_signed_are_handed_over_and_each_gap_is_named() {
    let read = |change: &dyn Fn(&mut Vec<String>), after| {
        let directory = Directory::with_files(1, 5);
        let mut lines = directory.lines(1);
        let event = Record::parse(lines[0].as_bytes()).unwrap().name;
        change(&mut lines);
        fs::write(directory.file(1), lines.concat()).unwrap();
        let (name, key, mut taken) =
            (&directory.head.chain, &directory.home.signer.public(), Vec::new());
        let files = &Sources::directory(&directory.home.directory).chains().unwrap()[name];
        let gaps = SignedChain { name, files, key }
            .read(after, &[&event], &|_| {}, |record| taken.push(record.seq));
        (taken, Vec::from_iter(gaps.unwrap().iter().map(|gap| (gap.first, gap.last))))
    };
    let forge = |from: &'static str, to: &'static str| {
        move |lines: &mut Vec<String>| {
            lines[2] = lines[2].replacen(from, to, 1);
            rehash(&mut lines[2..3]);
        }
    };

    assert_eq!(read(&|_| {}, 2), (vec![3, 4, 5], vec![]));
    assert_eq!(read(&|lines| drop(lines.remove(2)), 0), (vec![1, 2, 4, 5], vec![(3, 3)]));
    assert_eq!(read(&|lines| drop(lines.remove(0)), 1), (vec![2, 3, 4, 5], vec![]));
    assert_eq!(read(&|lines| lines.push(lines[0].clone()), 0), (vec![1, 2, 3, 4, 5], vec![]));
    assert_eq!(read(&forge("1970", "1971"), 0), (vec![1, 2, 4, 5], vec![(3, 3)]));
    assert_eq!(
        read(&forge("\"event\":\"", "\"event\":\"hidden_"), 0),
        (vec![1, 2, 4, 5], vec![(1, 3)])
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 24, ..ProptestConfig::default() })]

    /// Each entry is a record of one of two chains: the length of its text, the seconds since the one before, and
    /// whether it starts a file.
    #[test]
    fn reading_backwards_gives_the_same_lines_in_reverse_and_none_after_the_cursor(
        entries in prop::collection::vec((0_usize..2, prop_oneof![0_usize..900, 60_000_usize..140_000], 0_usize..2, prop::bool::weighted(0.2)), 0..20),
    ) {
        let (log, mut second) = (Directory::with_records(0), 1);
        let mut chains = [Role::Verifier, Role::Admin].map(|role| Chain::open(&log.home, role).unwrap());
        for (chain, length, pause, starts_file) in &entries {
            second += pause;
            if *starts_file {
                chains[*chain].close_segment().unwrap();
            }
            chains[*chain].append(&[record(&"x".repeat(*length))], at(second)).unwrap();
        }
        let (sources, all) = (Sources::directory(&log.home.directory), Prefilter::default());
        let (mut forwards, mut backwards, end) = (Vec::new(), Vec::new(), sources.end().unwrap());
        let keep = |lines: &mut Vec<Vec<u8>>, line: &[u8]| {
            lines.push(line.to_vec());
            ControlFlow::Continue(())
        };
        sources.read(&mut Cursor::default(), &all, &|_| {}, |line| keep(&mut forwards, line)).unwrap();
        chains[0].append(&[record("later")], at(second)).unwrap();
        chains[1].close_segment().unwrap();
        chains[1].append(&[record("later")], at(second)).unwrap();
        let unreadable = sources.read_backwards(&end, &all, &|_| {}, |line| keep(&mut backwards, line)).unwrap();
        backwards.reverse();
        prop_assert!(unreadable == 0 && forwards.len() == entries.len() && backwards == forwards);
    }
}

#[test]
fn reading_backwards_stops_at_once_and_gets_past_a_line_that_is_too_long() {
    let log = Directory::with_files(2, 2);
    fs::write(log.file(1), log.lines(1).join(&("x".repeat(3 << 20) + "\n"))).unwrap();
    let sources = Sources::directory(&log.home.directory);
    let read = |most: usize| {
        let mut count = 0;
        let take = |_: &[u8]| {
            count += 1;
            if count < most { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        let unreadable =
            sources.read_backwards(&sources.end().unwrap(), &Prefilter::default(), &|_| {}, take);
        (count, unreadable.unwrap())
    };
    assert_eq!((read(3), read(9)), ((3, 0), (4, 1)));
}
