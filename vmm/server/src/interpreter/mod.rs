//! The code interpreter. Each context is a Python process in the guest, which runs `kernel.py`.
//!
//! The host keeps nothing about one: its tag and its directory describe it. So contexts outlast the
//! server, and are in every fork and snapshot.

mod contexts;
mod execution;
mod routes;

pub(crate) use self::contexts::{DEFAULT_CONTEXT, Interpreter, is_kernel_tag};
pub(crate) use self::routes::handle;
