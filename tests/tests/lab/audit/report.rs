//! These tests open the report in Chromium, with no network and no mouse.

use nodeproof_audit::{Chain, Role};
use nodeproof_tests::lab::{Browser, Lab};
use nodeproof_tests::sample::{self, Sample};
use nodeproof_tests::{Site, wait_until};
use serde_json::json;

const HOSTILE: &str = "</script><img src=x onerror=\"document.title='owned'\"><!--";

#[test]
fn the_report_shows_the_log_as_text_and_works_by_keyboard_in_light_and_dark() {
    let site = Site::init(&Lab::new().host("198.18.0.5"), "");
    let (home, mut sample) =
        (sample::home(&site.path("audit"), "control-1"), Sample::of_fleet(2000));
    sample.write(&home, 6000);
    Chain::open(&home, Role::Verifier)
        .unwrap()
        .record(sample.refused(7, "evidence_invalid", HOSTILE))
        .unwrap();
    site.run(&format!("audit report --out {}", site.path("report.html").display()))
        .assert_success();
    let (page, count) = (Browser::start(), |flags: &str| {
        site.run(&format!("audit query --format jsonl {flags}")).assert_success().lines().count()
    });
    page.open(&site.path("report.html"));

    assert_eq!(page.texts("h2")[0], "Findings");
    assert_eq!(page.texts("#integrity summary"), ["The log is intact and signed."]);
    let totals: Vec<usize> = page
        .texts("#totals dd")
        .iter()
        .map(|total| total.replace(',', "").parse().unwrap())
        .collect();
    assert_eq!(
        [totals[0], totals[2] + totals[3], totals[4]],
        ["--findings", "--outcome joined", "--outcome refused"].map(count)
    );
    assert_eq!(page.texts("#coverage tbody td:first-child"), ["databases", "ingress", "workers"]);
    assert_eq!(page.texts("#agents tbody td:first-child"), ["0.2.0", "0.1.0"]);
    assert_eq!(page.texts("#reasons tbody td:first-child")[0], "instance_not_found");
    let states = page.texts("#expiring tbody td:nth-child(2)");
    assert!(
        !states.is_empty()
            && states.iter().all(|state| ["expired", "near expiry"].contains(&state.as_str()))
    );

    page.press("/onerror".chars());
    assert_eq!(page.texts("#findings td.long"), [format!("evidence_invalid: {HOSTILE}")]);
    assert_eq!(page.texts("#nodes [role=status]"), ["Nothing matches"]);
    page.press([Browser::BACKSPACE; 7]);

    let background = || page.evaluate("getComputedStyle(document.body).backgroundColor");
    let light = background();
    page.press([Browser::TAB, Browser::ENTER]);
    let dark = background();
    assert_ne!(light, dark);

    // The keys skip five links, follow the link to the records, set the filter, and turn the page.
    page.press([Browser::TAB; 6].into_iter().chain([Browser::ENTER, Browser::TAB, Browser::DOWN]));
    assert!(page.texts("#recent tbody td:nth-child(2)").iter().all(|event| event == "refused"));
    page.press([Browser::TAB, Browser::TAB, Browser::ENTER]);
    assert!(page.texts("#recent [role=status]")[0].starts_with("26 to 50 of"));
    page.press([Browser::TAB, Browser::ENTER]);
    assert!(page.texts("#recent tbody td:first-child").is_sorted());

    let outside = "[document.images.length, performance.getEntriesByType('resource').length]";
    assert_eq!((page.evaluate(outside), page.complaints()), (json!([0, 0]), json!([])));
    page.prefer("dark");
    page.open(&site.path("report.html"));
    wait_until("it follows the system", || background() == dark);
}
