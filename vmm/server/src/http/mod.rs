//! Requests and replies for handlers that block, on top of hyper's.

mod reply;
mod request;

pub(crate) use self::reply::{Reply, Response, Sink};
pub(crate) use self::request::{Body, Extra, Request, parse_json};
