//! A host is where a program runs: at a loopback address, or in its own network namespace.

use std::ffi::OsStr;
use std::fs::File;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

#[derive(Clone)]
pub struct Host {
    pub address: IpAddr,
    pub(crate) namespace: Option<Arc<File>>,
}

/// Each test gets its own /24 of loopback, so that all tests can use the real ports at once.
pub struct Subnet([u8; 2]);

impl Host {
    /// Returns a host in the calling thread's network namespace.
    pub fn here(address: IpAddr) -> Self {
        Self { address, namespace: None }
    }

    /// Returns a command that inherits only `PATH`, so no proxy or AWS account reaches the program.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(&program);
        if let Some(namespace) = self.namespace_path() {
            command = Command::new("nsenter");
            command.arg(format!("--net={namespace}")).arg(program);
        }
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap_or_default());
        // Not even root can create this home directory.
        command.env("HOME", "/proc/nowhere").env("AWS_EC2_METADATA_DISABLED", "true");
        command
    }

    pub(crate) fn namespace_path(&self) -> Option<String> {
        Some(format!("/proc/{}/fd/{}", std::process::id(), self.namespace.as_ref()?.as_raw_fd()))
    }
}

impl Subnet {
    pub fn fresh() -> Self {
        static TAKEN: AtomicU32 = AtomicU32::new(0);
        let n = std::process::id()
            .wrapping_mul(251)
            .wrapping_add(TAKEN.fetch_add(1, Ordering::Relaxed));
        Self([1 + (n / 256 % 254) as u8, n as u8])
    }

    pub fn host(&self, last: u8) -> Host {
        Host::here([127, self.0[0], self.0[1], last].into())
    }
}
