//! The wire format between the host and the guest's agent, which
//! `docs/reference/agent-protocol.md` specifies.
//!
//! This library runs at both ends: in the guest's init, which is this package's program, and in
//! each host process that uses `calve-agent`. It trusts nothing that it parses, because the guest's
//! root user can replace the init.

mod format;
mod frame;
pub mod layer;
pub mod relay;
pub mod request;
pub mod share;
mod sparse;

pub use format::*;
pub use frame::Frame;
pub use sparse::seek_to_data;
