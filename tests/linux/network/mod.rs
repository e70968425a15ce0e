//! The user network. No packet can leave the namespaces that these tests make.

pub(crate) mod internet;
mod policy;
mod secrets;
mod servers;
mod transport;
