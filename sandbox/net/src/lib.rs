//! A sandbox's user-mode network: the process that is its guest's gateway.
//!
//! The supervisor forks it, and it confines itself before it reads a frame. It has one thread, no
//! files and no privileges, and shares the sandbox's cgroups. It stays in the host's network
//! namespace, where it opens an ordinary socket for each flow that the policy allows.
//!
//! This crate is internal to calve and has no stable interface.

mod control;
mod dns;
mod egress;
mod gate;
mod group;
mod heap;
mod process;
mod proxy;
mod readiness;
mod secrets;
mod stack;

pub use process::NetSpec;
