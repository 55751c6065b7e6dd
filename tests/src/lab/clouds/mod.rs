//! This module fakes the clouds in the registry. The fakes share their state and fault handling; a
//! [`Vendor`] presents both through its own API, following that vendor's published description.

mod alibaba;
mod azure;
mod digitalocean;
mod gce;
mod hetzner;
mod http;
mod linode;
mod openstack;
mod scaleway;
mod signer;
mod world;

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use axum::Router;
use axum::extract::Request;

pub use self::alibaba::Alibaba;
pub use self::azure::{Azure, Mode};
pub use self::digitalocean::DigitalOcean;
pub use self::gce::Gce;
pub use self::hetzner::Hetzner;
use self::http::{Answer, Call};
pub use self::linode::Linode;
pub use self::openstack::OpenStack;
pub use self::scaleway::Scaleway;
pub use self::signer::Signer;
pub(super) use self::world::Bucket;
pub use self::world::{Fault, Vm, World};
use super::{HUB, Web};
use crate::{Host, Machine, Site};

pub trait Vendor: Send + Sync + 'static {
    fn traits(&self) -> Traits;

    /// Returns the keys of the cloud's entry in `clouds`, except the credentials, as the inside of
    /// a YAML mapping. It also writes the files that the keys name.
    fn keys(&self, site: &Site, url: &str) -> String;

    /// Returns the config keys that name a file `credentials`, and that file's content.
    fn credentials(&self, world: &World) -> (&'static str, String) {
        ("token_file: credentials", format!("{}\n", world.secret))
    }

    /// Returns the VM's claim, node name and provider ID.
    fn identity(&self, vm: &Vm) -> [String; 3];

    fn metadata(&self, vm: &Vm, call: &Call) -> Option<Answer>;

    /// Answers calls that need no token: sign-in, public keys, and the verifier's own metadata
    /// service.
    fn public(&self, _: &mut World, _: &Call) -> Option<Answer> {
        None
    }

    fn is_authentic(&self, world: &World, call: &Call) -> bool {
        call.bearer() == world.secret
    }

    /// Answers an API call. `None` becomes a 404.
    fn api(&self, world: &mut World, call: &Call) -> Option<Answer>;

    /// Returns the vendor's equivalent of a 401, 403, 404, 429 or 500, which may have another
    /// status.
    fn error(&self, status: u16) -> Answer;
}

pub struct Traits {
    pub provider: &'static str,
    /// Only a VM with `is_member` passes this value of a group's `match`.
    pub members: &'static str,
    pub signs: bool,
    pub has_unique_names: bool,
    /// Each of the vendor's rate limits is a number of calls and the time that it takes to refill.
    pub limits: &'static [(u32, Duration)],
    /// The cloud's page in the docs gives this burst size.
    pub burst: usize,
}

const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);

pub struct FakeCloud {
    pub vendor: Arc<dyn Vendor>,
    world: Arc<Mutex<World>>,
    metadata: Web,
    _api: Web,
}

impl FakeCloud {
    /// Call this in a [`Lab`](super::Lab).
    pub fn start(vendor: Arc<dyn Vendor>) -> Self {
        let world = Arc::new(Mutex::new(World::new(vendor.traits().limits)));
        let serve = |answer: fn(&dyn Vendor, &mut World, &Call) -> Answer| {
            let (vendor, world) = (vendor.clone(), world.clone());
            Web::serve(Router::new().fallback(async move |request: Request| {
                let call = Call::read(request).await;
                let answer = answer(&*vendor, &mut world.lock().unwrap(), &call);
                let latency = world.lock().unwrap().latency;
                tokio::time::sleep(latency).await;
                answer
            }))
        };
        let (metadata, api) = (serve(ask_metadata), serve(ask_api));
        world.lock().unwrap().url = format!("http://{HUB}:{}", api.port);
        Self { vendor, world, metadata, _api: api }
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap()
    }

    /// Returns an entry for `clouds` whose endpoints all point at this fake.
    pub fn entry(&self, site: &Site, more: &str) -> String {
        let (provider, url) = (self.vendor.traits().provider, self.world().url.clone());
        format!(
            "{{provider: {provider}, insecure_http: true, {}, {more}}}",
            self.vendor.keys(site, &url)
        )
    }

    /// Writes the credentials to `file`, and returns the config keys that name it.
    pub fn install_credentials(&self, site: &Site, file: &str) -> String {
        let (keys, text) = self.vendor.credentials(&self.world());
        site.write(file, &text);
        keys.replace(": credentials", &format!(": {file}"))
    }

    pub fn metadata_of(&self, vm: &Vm) -> SocketAddr {
        SocketAddr::new(vm.metadata, self.metadata.port)
    }

    pub fn launch(&self, site: &Site, vm: Vm) -> Machine {
        let machine = self.reader(site, &vm, vm.address);
        self.world().vms.push(vm);
        machine
    }

    /// Returns a machine at `address` that reads the VM's metadata, and may not be the VM itself.
    pub fn reader(&self, site: &Site, vm: &Vm, address: IpAddr) -> Machine {
        let flags = format!(
            "--provider {} --metadata-endpoint {}",
            self.vendor.traits().provider,
            self.metadata_of(vm)
        );
        Machine::new(site, &Host::here(address), &flags)
    }
}

fn ask_metadata(vendor: &dyn Vendor, world: &mut World, call: &Call) -> Answer {
    let dialed = call.header("host").parse::<SocketAddr>().unwrap().ip();
    let vm = world.vms.iter().find(|vm| vm.metadata == dialed);
    vm.and_then(|vm| vendor.metadata(vm, call))
        .unwrap_or(Answer::text("not found").with_status(404))
}

fn ask_api(vendor: &dyn Vendor, world: &mut World, call: &Call) -> Answer {
    if let Some(answer) = vendor.public(world, call) {
        world.public_calls.push(call.path.clone());
        return answer;
    }
    world.calls.push(call.path.clone());
    if !vendor.is_authentic(world, call) {
        world.turned_away += 1;
        return vendor.error(401);
    }
    if !world.is_within_limits() {
        return vendor.error(429);
    }
    let answer = vendor.api(world, call).unwrap_or_else(|| vendor.error(404));
    world.vms.iter_mut().for_each(|vm| vm.unseen_for = vm.unseen_for.saturating_sub(1));
    match world.fault.filter(|_| call.path.contains(world.faulty_path)) {
        None => answer,
        Some(Fault::Throttled(seconds)) => vendor.error(429).with_header("retry-after", seconds),
        Some(Fault::Status(status)) => vendor.error(status),
        Some(Fault::Page(status, text)) => Answer::text(text).with_status(status),
        Some(Fault::Cut) => Answer::text(&answer.body[..answer.body.len() / 2]),
    }
}

/// Returns a UUID that depends only on the two numbers.
fn uuid(kind: u8, n: u32) -> String {
    format!("{n:08x}-{kind:04x}-4abc-8def-0123456789ab")
}
