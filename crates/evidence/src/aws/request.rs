//! The one STS request that the agent signs and the verifier sends. Both build it from this module,
//! so only a key ID, a token and a signature pass from the caller to STS.

use nodeproof_protocol::{Binding, StsTarget};

pub const BODY: &str = "Action=GetCallerIdentity&Version=2011-06-15";

/// Returns the headers that nodeproof chooses. SigV4 adds `x-amz-date` and `x-amz-security-token`.
pub fn headers(target: &StsTarget, binding: Binding) -> [(&'static str, String); 3] {
    [
        ("content-type", "application/x-www-form-urlencoded; charset=utf-8".into()),
        ("host", target.host.clone()),
        ("x-nodeproof-binding", binding.hex()),
    ]
}
