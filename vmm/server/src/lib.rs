//! Serves sandboxes to other programs: over E2B's API as a [`Server`], and over the Model Context
//! Protocol with [`mcp::serve`]. `docs/guides/e2b.md` is the user's guide.
//!
//! This crate runs in the user's process, outside any jail, and acts on sandboxes through the public
//! API of `calve-sandbox`. It trusts its [`Config`] and its state directory. It trusts no request,
//! no guest and no store.
//!
//! One thread does all network I/O. The library's calls block, so each request is handled on a thread
//! of its own, and bounded channels carry its body and its reply.
//!
//! The server has no shutdown: whatever it has acknowledged is on disk, so a signal just ends it.

mod app;
mod builds;
mod config;
mod control;
mod credentials;
mod dispatch;
mod envd;
mod error;
mod fault;
mod http;
mod interpreter;
mod limits;
mod listener;
pub mod logging;
pub mod mcp;
mod network;
mod proxy;
mod sandboxes;
mod server;
mod state;
mod telemetry;
mod templates;
mod turns;

pub use config::{BuildSettings, Config, Limits, Offer, Transport};
pub use error::Error;
pub use server::Server;
