//! The clouds that the config's `clouds` section can name. `docs/clouds.md` says how to add one.

use crate::lookup::Kind;
use crate::{alibaba, azure, digitalocean, gce, hetzner, linode, openstack, scaleway};

pub const KINDS: &[&Kind] = &[
    &alibaba::lookup::KIND,
    &azure::lookup::KIND,
    &digitalocean::lookup::KIND,
    &gce::lookup::KIND,
    &hetzner::lookup::KIND,
    &linode::lookup::KIND,
    &scaleway::lookup::KIND,
    &openstack::lookup::KIND,
];
