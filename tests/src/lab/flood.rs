//! Simulates hostile callers, from addresses on the hub that no node has. Each kind of caller runs
//! until the flood is dropped, and for five minutes at most.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::FakeAws;
use super::fleet::{Fleet, Member, dial};

const LONGEST: Duration = Duration::from_secs(300);
/// These bytes start a TLS record that is never finished.
const DRIPS: &[u8] = b"\x16\x03\x01\x3f\xff\x01\x00\x3f\xfb\x03\x03";

pub struct Flood {
    fleet: Fleet,
    tasks: JoinSet<()>,
    /// These count the connections made and the claims that got an answer.
    counts: Arc<[AtomicUsize; 2]>,
}

impl Flood {
    pub fn on(fleet: &Fleet) -> Self {
        Self { fleet: fleet.clone(), tasks: JoinSet::new(), counts: Arc::default() }
    }

    pub fn connections(&self) -> usize {
        self.counts[0].load(Ordering::Relaxed)
    }

    pub fn claims(&self) -> usize {
        self.counts[1].load(Ordering::Relaxed)
    }

    /// Holds connections open. Half send nothing, and half send an occasional byte. A closed
    /// connection is opened again.
    pub fn hold(&mut self, connections: u32, sources: u32) {
        for n in 0..connections {
            let (server, counts) = (self.fleet.server(), self.counts.clone());
            self.spawn(async move {
                sleep(Duration::from_micros(200) * n).await;
                loop {
                    if let Ok(mut tcp) = dial(source(n % sources), server).await {
                        counts[0].fetch_add(1, Ordering::Relaxed);
                        let mut drips = DRIPS.chunks(1).take(n as usize % 2 * DRIPS.len());
                        while tcp.write_all(drips.next().unwrap_or_default()).await.is_ok()
                            && timeout(Duration::from_secs(4), tcp.read(&mut [0])).await.is_err()
                        {
                        }
                    }
                    sleep(Duration::from_millis(500)).await;
                }
            });
        }
    }

    /// Claims instances that do not exist, with evidence that STS refuses. Each caller makes one
    /// claim at a time, and at most two per second.
    pub fn invent(&mut self, callers: u32, sources: u32) {
        for n in 0..callers {
            let forged = Member {
                source: source(n % sources),
                signature: FakeAws::FORGED.into(),
                ..Member::claiming(0)
            };
            self.claim(forged, Duration::from_millis(500), |member| {
                member.number = fastrand::u32(1 << 24..)
            });
        }
    }

    /// Claims an instance continuously, like a pod that has its credentials but another address.
    pub fn pose_as(&mut self, number: u32, callers: u32, sources: u32) {
        for n in 0..callers {
            self.claim(
                Member { source: source(n % sources), ..Member::claiming(number) },
                Duration::from_millis(10),
                |_| {},
            );
        }
    }

    fn claim(&mut self, mut member: Member, period: Duration, change: fn(&mut Member)) {
        let (fleet, counts) = (self.fleet.clone(), self.counts.clone());
        self.spawn(async move {
            sleep(period.mul_f64(fastrand::f64())).await;
            loop {
                change(&mut member);
                let attempt = async {
                    let mut caller = fleet.hello(&member, fleet.server()).await?;
                    caller.connection.ask(&caller.proof(member.evidence())).await
                };
                let (result, ()) = tokio::join!(attempt, sleep(period));
                counts[1].fetch_add(
                    result.is_err_and(|error| error.refusal().is_some()).into(),
                    Ordering::Relaxed,
                );
            }
        });
    }

    fn spawn(&mut self, work: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(async { drop(timeout(LONGEST, work).await) });
    }
}

fn source(n: u32) -> IpAddr {
    Member::address(64_999 - n)
}
