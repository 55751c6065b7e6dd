//! Continuous attestation: whether a machine that has joined is still good, and what follows if it is not.
//!
//! | Question | Answered by |
//! |---|---|
//! | Is the caller the registered machine? | [`Session::open`] |
//! | Has anything changed? | [`Session::check`] |
//! | What does a policy make of the whole evidence? | [`Evidence`], which `audit replay` uses too |
//! | Has it been silent for too long? | [`silence`] |
//! | Who is tainted or denied? | [`consequences`] |

mod consequences;
mod evidence;
mod session;
mod silence;

pub use self::consequences::{Heartbeats, Review, consequences};
pub use self::evidence::Evidence;
pub use self::session::{Closed, Context, Round, Session};
pub use self::silence::{Silence, silence};
