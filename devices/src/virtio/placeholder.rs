//! An MMIO slot that holds no device yet. The specification has a driver ignore it in silence.

use calve_snapshot::StateWriter;
use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_MAGIC_VALUE, VIRTIO_MMIO_VERSION};

use crate::{Device, StopRequest};

/// The registers of a device whose id is 0.
#[derive(Debug)]
pub struct Placeholder;

impl Device for Placeholder {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let register = match u32::try_from(offset) {
            Ok(VIRTIO_MMIO_MAGIC_VALUE) => *b"virt",
            Ok(VIRTIO_MMIO_VERSION) => 2_u32.to_le_bytes(),
            _ => [0; 4],
        };
        data.iter_mut().zip(register).for_each(|(byte, value)| *byte = value);
    }

    fn write(&self, _: u64, _: &[u8]) -> Option<StopRequest> {
        None
    }

    fn save(&self, _: &mut StateWriter) {}
}
