//! The directories in `CALVE_HOME` through which clients and supervisors find each other.
//!
//! There is no daemon. A sandbox lives while its supervisor holds the lock on its directory, and
//! whoever finds a directory unlocked may clear it away. This code runs in clients and in
//! supervisors, never in a jail. It trusts the user who owns the home, but expects that other
//! hosts and other releases use the home too, so it deletes only what it can prove that calve made
//! on this host.

mod directory;
mod expired;
mod groups;
pub mod host;
mod location;
mod registry;
pub mod saved;
pub mod working_sets;

pub use directory::{Directory, LogFiles};
pub use expired::Expired;
pub use groups::{GroupLock, Turn};
pub use location::{cache_from_env, state_from_env, user_cache};
pub use registry::{POOL_PREFIX, Registry};
