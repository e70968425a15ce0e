//! Sandboxes of Linux, with Debian's Python.

mod containers;
mod copies;
mod exec;
mod files;
mod forks;
mod life;
mod network;
mod pools;
mod ports;
mod processes;
pub(crate) mod python;
mod sources;
mod stores;
pub(crate) mod unprivileged;
mod wheel;
pub(crate) mod workers;
