//! This module holds a fake cloud's state, independent of any vendor.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};

/// A VM's metadata service describes the VM regardless of what the API reports.
#[derive(Clone)]
pub struct Vm {
    pub n: u32,
    pub name: String,
    pub address: IpAddr,
    /// The cloud also reports this address for the VM, and puts it first. It is an alias, or an
    /// address in another network.
    pub pod_address: IpAddr,
    pub public_address: IpAddr,
    pub metadata: IpAddr,
    pub started: Timestamp,
    pub is_foreign: bool,
    pub is_in_network: bool,
    pub has_address: bool,
    pub is_member: bool,
    pub is_running: bool,
    /// The API does not find the VM for this many calls.
    pub unseen_for: u32,
    /// The VM's evidence carries this binding instead of the requested one.
    pub stale_binding: Option<String>,
    /// The VM has these tags in addition to its role. A cloud whose tags have no values uses the
    /// keys.
    pub tags: Vec<(String, String)>,
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The API answers 429 with this `Retry-After`.
    Throttled(u32),
    /// The API answers with the vendor's own error for this status.
    Status(u16),
    Page(u16, &'static str),
    /// The API sends only the first half of the correct reply.
    Cut,
}

pub struct World {
    pub url: String,
    pub vms: Vec<Vm>,
    /// The verifier authenticates with this token, password or key.
    pub secret: String,
    /// If this is set, `secret` belongs to another account.
    pub is_secret_foreign: bool,
    /// Each sign-in adds a session token and its expiry.
    pub sessions: Vec<(String, Instant)>,
    pub session_life: Duration,
    pub fault: Option<Fault>,
    /// The fault affects only paths that contain this text.
    pub faulty_path: &'static str,
    pub largest_page: usize,
    pub hides_lists: bool,
    pub latency: Duration,
    /// Each call is recorded by its path.
    pub calls: Vec<String>,
    pub public_calls: Vec<String>,
    pub later_pages: usize,
    pub turned_away: usize,
    pub over_the_limit: usize,
    buckets: Vec<Bucket>,
}

pub struct Bucket {
    interval: Duration,
    depth: Duration,
    full_at: Instant,
}

impl Vm {
    pub const DELETED: u32 = u32::MAX;

    /// Returns a healthy member of the group, with loopback addresses.
    pub fn new(n: u32) -> Self {
        let at = |start: [u8; 4]| Ipv4Addr::from(u32::from_be_bytes(start) + n).into();
        Self {
            n,
            name: format!("worker-{n}"),
            address: at([127, 10, 0, 0]),
            pod_address: at([127, 11, 0, 0]),
            public_address: at([198, 19, 0, 0]),
            metadata: at([127, 12, 0, 0]),
            started: Timestamp::now() - SignedDuration::from_mins(1),
            is_foreign: false,
            is_in_network: true,
            has_address: true,
            is_member: true,
            is_running: true,
            unseen_for: 0,
            stale_binding: None,
            tags: Vec::new(),
        }
    }

    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub(super) fn pairs(&self) -> BTreeMap<&str, &str> {
        let role = if self.is_member { "worker" } else { "database" };
        self.tags
            .iter()
            .map(|(key, value)| (key.as_str(), value.as_str()))
            .chain([("role", role)])
            .collect()
    }

    pub(super) fn words(&self) -> Vec<&str> {
        self.tags.iter().map(|(key, _)| key.as_str()).chain([self.pairs()["role"], "k8s"]).collect()
    }

    pub(super) fn private(&self) -> Option<IpAddr> {
        self.has_address.then_some(self.address)
    }

    pub(super) fn bound(&self, asked: String) -> String {
        self.stale_binding.clone().unwrap_or(asked)
    }
}

impl World {
    pub(super) fn new(limits: &[(u32, Duration)]) -> Self {
        Self {
            url: String::new(),
            vms: Vec::new(),
            secret: "s3cret-1".into(),
            is_secret_foreign: false,
            sessions: Vec::new(),
            session_life: Duration::from_secs(3600),
            fault: None,
            faulty_path: "",
            largest_page: usize::MAX,
            hides_lists: false,
            latency: Duration::ZERO,
            calls: Vec::new(),
            public_calls: Vec::new(),
            later_pages: 0,
            turned_away: 0,
            over_the_limit: 0,
            buckets: limits.iter().map(|&(calls, time)| Bucket::new(calls, time)).collect(),
        }
    }

    pub fn vm(&mut self, n: u32) -> &mut Vm {
        self.vms.iter_mut().find(|vm| vm.n == n).unwrap()
    }

    /// Returns the VMs that the verifier's credentials can see, in arbitrary order.
    pub(super) fn visible(&self) -> Vec<Vm> {
        let mut vms: Vec<_> = self
            .vms
            .iter()
            .filter(|vm| vm.unseen_for == 0 && vm.is_foreign == self.is_secret_foreign)
            .cloned()
            .collect();
        vms.sort_by_key(|vm| vm.n.wrapping_mul(0x9e37_79b9));
        vms
    }

    pub(super) fn find(&self, is_it: impl Fn(&Vm) -> bool) -> Option<Vm> {
        self.visible().into_iter().find(is_it)
    }

    /// Returns up to `size` items from `start` on, and where the next page starts.
    pub(super) fn page<T>(
        &mut self,
        items: Vec<T>,
        start: usize,
        size: usize,
    ) -> (Vec<T>, Option<usize>) {
        let end = start + size.min(self.largest_page);
        self.later_pages += usize::from(start > 0);
        let next = (end < items.len()).then_some(end);
        (items.into_iter().take(if self.hides_lists { 0 } else { end }).skip(start).collect(), next)
    }

    /// Returns the page numbered `page`, counting from 1, and the number of pages.
    pub(super) fn numbered_page<T>(
        &mut self,
        items: Vec<T>,
        page: usize,
        size: usize,
    ) -> (Vec<T>, usize) {
        let size = size.min(self.largest_page);
        let pages = items.len().div_ceil(size).max(1);
        (self.page(items, (page - 1) * size, size).0, pages)
    }

    pub(super) fn open_session(&mut self) -> String {
        let token = format!("s3cret-session-{}", fastrand::u64(..));
        self.sessions.push((token.clone(), Instant::now() + self.session_life));
        token
    }

    pub(super) fn has_session(&self, token: &str) -> bool {
        self.sessions.iter().any(|(own, end)| own == token && Instant::now() < *end)
    }

    pub(super) fn is_within_limits(&mut self) -> bool {
        let is_within = self.buckets.iter_mut().all(Bucket::take);
        self.over_the_limit += usize::from(!is_within);
        is_within
    }
}

impl Bucket {
    /// Returns a bucket that holds `calls` tokens and takes `depth` to refill.
    pub fn new(calls: u32, depth: Duration) -> Self {
        Self { interval: depth / calls, depth, full_at: Instant::now() }
    }

    pub fn take(&mut self) -> bool {
        let now = Instant::now();
        let next = self.full_at.max(now) + self.interval;
        (next - now <= self.depth).then(|| self.full_at = next).is_some()
    }
}
