//! Tests that need a store with a snapshot in it.

mod cache;
mod collect;
pub(crate) mod fixture;
mod pull;
mod server;
mod time_limited;
