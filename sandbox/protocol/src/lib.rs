//! The messages between the processes of a sandbox, and the types that they all share.
//!
//! | Module | Between |
//! |---|---|
//! | [`launch`] | The owner, which is the program that starts a sandbox, and its supervisor |
//! | [`control`] | Any client and a running supervisor |
//! | [`takeover`] | A supervisor, its successor and the client that starts that |
//! | [`worker`] | The supervisor and the worker, which is the jailed VMM |
//! | [`network`] | The supervisor and the network process |
//!
//! Every one of those processes runs this code. A guest may have taken the worker over, and a
//! snapshot may come from a stranger, so whatever is read here is bounded in size and checked, and
//! its text is made [`printable`].

pub mod channel;
pub mod control;
mod crash;
mod error;
mod fd;
pub mod group;
pub mod launch;
pub mod manifest;
pub mod network;
pub mod ports;
mod random;
pub mod record;
pub mod relaunch;
pub mod secrets;
pub mod settings;
pub mod snapshot;
pub mod stop;
mod subnet;
mod sync;
pub mod takeover;
mod text;
pub mod usage;
mod wire_error;
pub mod worker;

pub use crash::Crash;
pub use error::{During, Error, Result};
pub use fd::Fd;
pub use random::{random_hex, random_u32};
pub use subnet::Subnet;
pub use sync::lock;
pub use text::{Text, printable};
pub use wire_error::{WireError, io_error_with_message};
