use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};

use async_trait::async_trait;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::*;
use crate::lookup::Page;

/// A fake cloud with the servers `0..count`, 50 to a page. A call takes a second, and sees the
/// servers as they were when it began.
#[derive(Default)]
struct Cloud {
    count: AtomicU32,
    calls: AtomicUsize,
    broken_page: Option<u32>,
    broken_server: Option<u32>,
    single_reads: Option<usize>,
    is_held_back: bool,
    is_silent: bool,
}

fn id(n: u32) -> CloudInstance {
    format!("fake/{n}").parse().unwrap()
}

fn server(n: u32) -> Server {
    Server::new(id(n), "name", "fake://".into(), "on", "on")
}

impl Cloud {
    async fn call(&self) -> u32 {
        self.calls.fetch_add(1, Relaxed);
        let count = self.count.load(Relaxed);
        sleep(Duration::from_secs(if self.is_silent { 600 } else { 1 })).await;
        count
    }

    fn start(count: u32, broken_page: Option<u32>) -> (Arc<Self>, Arc<Coalescer>) {
        let cloud = Arc::new(Self { count: count.into(), broken_page, ..Self::default() });
        (cloud.clone(), Coalescer::new(Box::new(cloud)))
    }
}

#[async_trait]
impl Account for Arc<Cloud> {
    fn is_held_back(&self) -> bool {
        self.is_held_back
    }

    fn networks(&self) -> &[String] {
        &[]
    }

    fn place(&self, instance: &CloudInstance) -> Option<String> {
        instance.id().parse::<u32>().ok().map(|_| String::new())
    }

    async fn get(&self, instance: &CloudInstance) -> Answer {
        let n = instance.id().parse().unwrap();
        assert_ne!(n, u32::MAX);
        let count = self.call().await;
        if self.broken_server == Some(n) {
            return Err(CallError::Failed("boom".into()));
        }
        Ok((n < count).then(|| server(n)))
    }

    async fn list(&self, _: &[CloudInstance], cursor: Option<&str>) -> Result<Page, CallError> {
        let (page, count) = (cursor.map_or(0, |page| page.parse().unwrap()), self.call().await);
        if self.broken_page == Some(page) {
            return Err(CallError::Failed("boom".into()));
        }
        let end = (page + 1) * 50;
        let servers = (page * 50..end.min(count)).map(server).collect();
        Ok(Page { servers, next: (end < count).then(|| (page + 1).to_string()) })
    }

    fn single_reads(&self) -> Option<usize> {
        self.single_reads
    }

    async fn check(&self) -> Result<(), CallError> {
        Ok(())
    }
}

/// Looks up each ID. Each result says whether the server was found, or is `None` for an error.
fn ask(
    coalescer: &Arc<Coalescer>,
    ids: impl IntoIterator<Item = u32>,
) -> JoinSet<(u32, Option<bool>)> {
    let ask = |n| {
        let coalescer = coalescer.clone();
        async move { (n, coalescer.look_up(&id(n)).await.ok().map(|found| found.is_some())) }
    };
    ids.into_iter().map(ask).collect()
}

#[tokio::test(start_paused = true)]
async fn a_storm_costs_one_sweep_and_a_few_joins_a_call_each() {
    let (cloud, coalescer) = Cloud::start(500, None);
    assert!(
        ask(&coalescer, 0..5000)
            .join_all()
            .await
            .into_iter()
            .all(|(n, found)| found == Some(n < 500))
    );
    assert_eq!(cloud.calls.swap(0, Relaxed), 10);

    ask(&coalescer, 493..500).join_all().await;
    assert_eq!(cloud.calls.swap(0, Relaxed), 7, "fewer than the list's pages");
    ask(&coalescer, 0..50).join_all().await;
    assert_eq!(cloud.calls.swap(0, Relaxed), 1, "a list call ends when nobody waits");
    assert!(coalescer.look_up(&"fake/x".parse().unwrap()).await.unwrap().is_none());
    assert_eq!(cloud.calls.load(Relaxed), 0, "a malformed ID");
}

#[tokio::test(start_paused = true)]
async fn half_a_list_answers_those_in_it_and_calls_nobody_absent() {
    let (_, coalescer) = Cloud::start(500, Some(2));
    for (n, found) in ask(&coalescer, 0..600).join_all().await {
        assert_eq!(found, (n < 100).then_some(true));
    }
}

#[tokio::test(start_paused = true)]
async fn a_single_read_that_fails_is_an_error_for_its_own_instance_and_for_no_other() {
    let (broken_server, single_reads) = (Some(7), Some(12));
    let cloud =
        Arc::new(Cloud { count: 20.into(), broken_server, single_reads, ..Cloud::default() });
    let (coalescer, start) = (Coalescer::new(Box::new(cloud.clone())), Instant::now());
    for (n, found) in ask(&coalescer, 0..30).join_all().await {
        assert_eq!(found, (n != 7).then_some(n < 20), "{n}");
    }
    assert_eq!(cloud.calls.load(Relaxed), 30, "one call each, and no list");
    assert_eq!(start.elapsed(), Duration::from_secs(3), "twelve at once");
    assert_eq!(coalescer.look_up(&id(7)).await.unwrap_err(), CallError::Failed("boom".into()));
}

#[tokio::test(start_paused = true)]
async fn a_flood_that_keeps_long_sweeps_going_shuts_out_no_page() {
    // At 3 requests a second, a backlog of single calls would never be longer than the list.
    for rate in [3, 100] {
        let (_, coalescer) = Cloud::start(3000, None);
        let flood = async {
            let mut strangers = vec![ask(&coalescer, 3000..3100)];
            for tick in 0..600 {
                strangers.push(ask(&coalescer, (0..rate).map(|n| 10_000 + tick * rate + n)));
                sleep(Duration::from_millis(800)).await;
            }
        };
        let keep_trying =
            async |n| while !matches!(coalescer.look_up(&id(n)).await, Ok(Some(_))) {};
        let honest = async {
            sleep(Duration::from_secs(200)).await;
            let start = Instant::now();
            tokio::join!(keep_trying(0), keep_trying(1000), keep_trying(2999));
            start.elapsed()
        };
        assert!(tokio::join!(flood, honest).1 < Duration::from_secs(130));
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_a_cloud_s_module_fails_only_those_that_waited() {
    let (_, coalescer) = Cloud::start(1, None);
    assert!(coalescer.look_up(&id(u32::MAX)).await.is_err());
    assert!(coalescer.look_up(&id(0)).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn the_queue_is_bounded() {
    let (_, coalescer) = Cloud::start(1, None);
    let answers = ask(&coalescer, 0..MAX_QUEUED as u32 + 7).join_all().await;
    assert_eq!(answers.iter().filter(|(_, found)| found.is_none()).count(), 7);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    /// Each step creates or deletes servers, and then looks some of them up.
    #[test]
    fn no_answer_is_older_than_its_request(
        grows: bool,
        steps in prop::collection::vec((0..1500_u64, 0..20_u32, 1..12_u32), 1..12),
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        runtime.unwrap().block_on(async {
            let (cloud, coalescer) = Cloud::start(if grows { 30 } else { 260 }, None);
            let mut asked = Vec::new();
            for (pause, change, joins) in steps {
                sleep(Duration::from_millis(pause)).await;
                let count = cloud.count.load(Relaxed).strict_add_signed(change as i32 * if grows { 1 } else { -1 });
                cloud.count.store(count, Relaxed);
                asked.push(ask(&coalescer, if grows { count - joins..count } else { count..count + joins }));
            }
            for joins in asked {
                assert!(joins.join_all().await.iter().all(|(_, found)| *found == Some(grows)));
            }
        });
    }
}

#[tokio::test(start_paused = true)]
async fn a_timeout_behind_the_verifier_s_own_rate_limit_is_not_blamed_on_the_cloud() {
    for is_held_back in [true, false] {
        let cloud = Arc::new(Cloud { is_silent: true, is_held_back, ..Cloud::default() });
        let answer = Coalescer::new(Box::new(cloud)).look_up(&id(1)).await;
        assert_eq!(matches!(answer.err().unwrap(), CallError::Throttled(_)), is_held_back);
    }
}
