//! Checks that a device stays within its buffers, logs its writes, and completes each request once.
//! That holds for a driver whose rings and buffers do not overlap.

use std::collections::BTreeMap;

use calve_memory::PageSet;
use vm_memory::{Bytes, GuestAddress};

use crate::virtio::conformance::requests::Piece;
use crate::virtio::conformance::rig::Rig;
use crate::virtio::conformance::ring::{Descriptor, Ring, SIZE};

/// The guard byte after each buffer.
const FENCE: u8 = 0x5a;
/// Well before the rig uses the space for buffers again.
const MAX_BYTES: usize = 2 << 20;

/// The requests since the last set-up.
#[derive(Default)]
pub(super) struct Audit {
    /// By queue and head.
    requests: BTreeMap<(usize, u32), Vec<(Descriptor, Piece)>>,
    descriptors: usize,
    /// Since the device was new.
    bytes: usize,
    dirty: PageSet,
    /// Set once the driver may have overwritten its own things, or had the device do so.
    pub(super) is_disabled: bool,
}

impl Audit {
    pub(super) fn offer(
        &mut self,
        rig: &mut Rig,
        queue: usize,
        pieces: Vec<Piece>,
        is_indirect: bool,
    ) {
        let chain: Vec<_> = pieces.iter().map(|piece| rig.place(piece)).collect();
        for piece in &chain {
            let _ = rig.memory.write_obj(FENCE, GuestAddress(piece.address + u64::from(piece.len)));
            self.bytes += piece.len as usize + 32;
        }
        self.descriptors += chain.len();
        self.is_disabled |= self.descriptors > SIZE.into() || self.bytes > MAX_BYTES;
        let offer = if is_indirect { Rig::offer_table } else { Rig::offer_chain };
        let head = offer(rig, queue, chain.clone());
        self.requests.insert((queue, head.into()), chain.into_iter().zip(pieces).collect());
    }

    /// Takes the device's dirty log, which its clone will not have.
    pub(super) fn take_log(&mut self, rig: &Rig) {
        rig.pause();
        self.dirty.merge(&rig.instance.core.take_dirty_pages());
        self.dirty.merge(&rig.instance.core.freed_pages());
    }

    /// Checks and forgets the requests. Returns, for each queue, how many were and were not used.
    pub(super) fn close(&mut self, rig: &mut Rig) -> Vec<(usize, usize)> {
        self.take_log(rig);
        let (mut requests, dirty) = (std::mem::take(&mut self.requests), self.dirty.runs());
        self.descriptors = 0;
        if self.is_disabled {
            return Vec::new();
        }
        for (Descriptor { address, len, .. }, piece) in requests.values().flatten() {
            let mut bytes = vec![0; *len as usize + 1];
            rig.memory.read_slice(&mut bytes, GuestAddress(*address)).unwrap();
            assert_eq!(bytes.pop(), Some(FENCE), "the device wrote past a buffer");
            if let Piece::Readable(data) = piece {
                assert!(bytes == *data, "the device wrote to a readable buffer");
            } else if let Some(offset) = bytes.iter().position(|&byte| byte != 0xee) {
                let page = (address + offset as u64) / 4096;
                assert!(dirty.iter().any(|run| run.contains(&page)), "a write was not logged");
            }
        }
        let close_queue = |(queue, ring): (usize, &mut _)| {
            let mut used = 0;
            while let Some([head, len]) = Ring::take_element(ring) {
                let request = requests.remove(&(queue, head)).expect("it is not with the device");
                let writable =
                    request.iter().filter(|(_, piece)| matches!(piece, Piece::Writable(_)));
                assert!(
                    len <= writable.map(|(descriptor, _)| descriptor.len).sum(),
                    "{len} bytes do not fit"
                );
                used += 1;
            }
            (used, requests.keys().filter(|key| key.0 == queue).count())
        };
        rig.rings.iter_mut().enumerate().map(close_queue).collect()
    }
}
