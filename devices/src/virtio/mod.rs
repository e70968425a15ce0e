//! Virtio 1.x, in three layers.
//!
//! A transport ([`Mmio`] or [`Pci`]) decodes the guest's register accesses. The core ([`Virtio`])
//! owns the queues, and does feature negotiation, interrupts, pausing, dirty logging and queue
//! state once for all devices. A [`Backend`] implements one kind of device, and borrows the queues
//! from the core for one turn at a time.
//!
//! To add a device, implement [`Backend`] and add a variant to
//! [`DeviceConfig`](crate::config::DeviceConfig), [`AnyBackend`] and [`SavedBackend`]. The compiler
//! then lists every place that needs an arm for it.

mod any_backend;
mod backend;
mod balloon;
mod block;
mod buffers;
#[cfg(test)]
mod conformance;
mod core;
mod counters;
mod entropy;
mod interrupts;
mod limiter;
mod memory;
mod mmio;
mod net;
mod pci;
mod placeholder;
mod pmem;
mod queue;
mod registers;
mod saved;
pub mod share;
mod vsock;

pub use self::any_backend::{AnyBackend, SavedBackend};
pub use self::backend::Backend;
use self::backend::{CoreHandle, Wake};
pub use self::balloon::{Balloon, Hinting};
pub use self::block::Block;
pub use self::core::Virtio;
pub use self::counters::{DeviceCounters, Flow};
pub(crate) use self::limiter::Limiter;
pub use self::mmio::{IoEventFd, Mmio};
pub use self::net::{
    FrameSocket, Link, TAP_ATTACH_IOCTLS, TAP_IOCTLS, Tap, frame_socket, metadata,
};
pub use self::pci::{Hypervisor, Pci, PciBus};
pub use self::placeholder::Placeholder;
use self::queue::Queues;
pub use self::saved::SavedDevice;
pub use self::vsock::{VsockConnector, VsockHost};

/// How the driver broke the protocol. The device stops until the driver resets it.
#[derive(Debug, PartialEq)]
pub struct Violation(&'static str);

type Result<T> = std::result::Result<T, Violation>;

/// The mask of one feature bit, if `is_on`.
fn feature(bit: u32, is_on: bool) -> u64 {
    u64::from(is_on) << bit
}

fn has_feature(features: u64, bit: u32) -> bool {
    features >> bit & 1 == 1
}

/// The little-endian field of `N` bytes at `offset` in a structure of known size.
fn field<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    *bytes[offset..].first_chunk().expect("the field lies within its structure")
}
