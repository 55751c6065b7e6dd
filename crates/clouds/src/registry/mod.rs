//! Every cloud but AWS. `docs/clouds.md` says how to add one.

mod alibaba;
mod azure;
mod digitalocean;
mod gce;
mod hetzner;
mod linode;
mod openstack;
mod scaleway;

macro_rules! register {
    ($($cloud:ident),*) => {
        #[cfg(feature = "evidence")]
        pub const HOSTS: &[&dyn crate::evidence::Host] = &[$(&$cloud::evidence::Host),*];
        #[cfg(feature = "lookup")]
        pub const KINDS: &[&crate::lookup::Kind] = &[$(&$cloud::lookup::KIND),*];
    };
}

// OpenStack is last: other clouds are built on it, and their firmware may say so.
register!(alibaba, azure, digitalocean, gce, hetzner, linode, scaleway, openstack);
