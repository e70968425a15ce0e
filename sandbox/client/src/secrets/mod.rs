//! Secrets that a guest can use but never sees: their values, and what the host keeps of them.
//!
//! The values, their hosts and the CA's key come only from the caller and the home. A snapshot
//! chooses nothing but the placeholders, the guest's own roots and the names in a message.

mod given;
pub(crate) mod guest;
pub(crate) mod keys;
mod roots;
mod sealed;
mod secret;

pub(crate) use self::given::{Given, Inherited, as_flags};
pub(crate) use self::roots::RootPaths;
pub(crate) use self::sealed::Vault;
pub use self::secret::Secret;
