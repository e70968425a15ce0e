//! Builds frames.

use std::time::Duration;

use crate::format::{HEADER_BYTES, header};

/// A frame that is being built. Each method appends a field that [`Fields`](crate::Fields) reads.
#[must_use]
pub struct Frame(Vec<u8>);

impl Frame {
    /// A frame of this type with no payload yet.
    pub fn new(kind: u8) -> Self {
        Self(header(kind, 0).into())
    }

    /// Appends bytes without their length, which the reader has to know.
    pub fn array(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    /// Appends one byte.
    pub fn u8(self, value: u8) -> Self {
        self.array(&[value])
    }

    /// Appends 1 or 0.
    pub fn flag(self, value: bool) -> Self {
        self.u8(value.into())
    }

    /// Appends a little-endian number.
    pub fn u32(self, value: u32) -> Self {
        self.array(&value.to_le_bytes())
    }

    /// Appends a little-endian number.
    pub fn u64(self, value: u64) -> Self {
        self.array(&value.to_le_bytes())
    }

    /// Appends a time as a `u64` of milliseconds, rounded up.
    pub fn millis(self, time: Duration) -> Self {
        self.u64(time.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX))
    }

    /// Appends a string: its length, and its bytes.
    pub fn bytes(self, bytes: &[u8]) -> Self {
        self.u32(bytes.len() as u32).array(bytes)
    }

    /// The bytes to send.
    pub fn finish(mut self) -> Vec<u8> {
        let header = header(self.0[0], self.0.len() - HEADER_BYTES);
        self.0[..HEADER_BYTES].copy_from_slice(&header);
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_follow_the_header_in_little_endian() {
        let frame = Frame::new(9).flag(true).u32(0x0102).u64(3).bytes(b"ab").array(b"c").finish();
        assert_eq!(frame, b"\x09\x14\0\0\x01\x02\x01\0\0\x03\0\0\0\0\0\0\0\x02\0\0\0abc");
    }
}
