//! The lab runs hosts in network namespaces on one bridge, with no route out and no resolver.
//!
//! [`Lab::new`] moves the calling thread into a new namespace, the hub. Each test therefore has its
//! own network, and whatever the test dials or starts stays in it. The hub plays the cloud.

mod browser;
pub mod clouds;
mod enforced;
mod fake_aws;
pub mod fleet;
pub mod flood;
pub mod images;
mod imds;
pub mod keylime;
pub mod kops;
mod kubeadm;
pub mod kubelets;
mod kubernetes;
mod moto;
mod node;
mod openssl;
pub mod release;
mod swtpm;
mod vm;
mod web;
mod webhook;

use std::cell::Cell;
use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::process::Command;

use nix::sched::{CloneFlags, setns, unshare};

pub use self::browser::Browser;
pub use self::enforced::Enforced;
pub use self::fake_aws::{FakeAws, FakeInstance, Nic, VPC};
pub use self::imds::{Credentials, Imds};
pub use self::kubeadm::Kubeadm;
pub use self::kubernetes::{API_NAME, Kubernetes, Request};
pub use self::moto::{Moto, text_of};
pub use self::node::Booted;
pub use self::openssl::Openssl;
pub use self::swtpm::Swtpm;
pub use self::vm::Vm;
pub use self::web::Web;
pub use self::webhook::Webhook;
use crate::{Host, Run};

pub const HUB: Ipv4Addr = Ipv4Addr::new(198, 18, 255, 254);
pub const HUB_IPV6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 0xfffe);
/// moto uses this account ID.
pub const ACCOUNT: &str = "123456789012";
pub const REGION: &str = "eu-west-1";

const OWN_NAMESPACE: &str = "/proc/thread-self/ns/net";

pub struct Lab {
    hosts: Cell<u32>,
}

/// The thread stays in a host's network namespace until this value is dropped.
pub struct Visit(File);

impl Lab {
    #[expect(clippy::new_without_default, reason = "it moves the thread, which a default must not")]
    pub fn new() -> Self {
        unshare(CloneFlags::CLONE_NEWNET).expect("the lab needs root; see tests/run");
        for line in [
            "link set lo up",
            // The MAC address is fixed. By default it changes as hosts are added, which makes their
            // neighbour entries stale.
            "link add hub address 02:00:00:00:00:01 type bridge mcast_snooping 0",
            &format!("address add {HUB}/16 dev hub"),
            &format!("address add {HUB_IPV6}/64 dev hub nodad"),
            "link set hub up",
        ] {
            Command::new("ip").words(line).run().assert_success();
        }
        Self { hosts: Cell::new(0) }
    }

    /// Creates a host with these addresses from 198.18.0.0/16 and fd00::/64. The first is its main
    /// one.
    pub fn host(&self, addresses: &str) -> Host {
        let create = || {
            unshare(CloneFlags::CLONE_NEWNET).unwrap();
            File::open(OWN_NAMESPACE).unwrap()
        };
        let namespace = Some(std::thread::spawn(create).join().unwrap().into());
        let addresses: Vec<IpAddr> = addresses.split(' ').map(|a| a.parse().unwrap()).collect();
        let host = Host { address: addresses[0], namespace };

        let (port, path) =
            (self.hosts.replace(self.hosts.get() + 1), host.namespace_path().unwrap());
        let cable =
            format!("link add port{port} master hub up type veth peer name eth0 netns {path}");
        Command::new("ip").words(&cable).run().assert_success();
        host.ip("link set lo up");
        host.ip("link set eth0 up");
        for address in addresses {
            host.ip(&match address {
                IpAddr::V4(_) => format!("address add {address}/16 dev eth0"),
                IpAddr::V6(_) => format!("address add {address}/64 dev eth0 nodad"),
            });
        }
        host
    }
}

impl Host {
    #[track_caller]
    pub fn ip(&self, words: &str) {
        self.command("ip").words(words).run().assert_success();
    }

    #[track_caller]
    pub fn nft(&self, script: &str) {
        self.command("nft").arg(script).run().assert_success();
    }

    pub fn visit(&self) -> Visit {
        let home = Visit(File::open(OWN_NAMESPACE).unwrap());
        setns(self.namespace.as_deref().unwrap_or(&home.0), CloneFlags::CLONE_NEWNET).unwrap();
        home
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
    }
}
