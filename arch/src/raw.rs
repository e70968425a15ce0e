//! Stores one of KVM's structures as its bytes, which the kernel's ABI keeps stable.

use serde::de::{Error, Unexpected};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The bindings' own serde code pads or cuts a value of the wrong length. This refuses it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Raw<T>(pub(crate) T);

impl<T: IntoBytes + Immutable> Serialize for Raw<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0.as_bytes())
    }
}

impl<'de, T: FromBytes> Deserialize<'de> for Raw<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = Vec::<u8>::deserialize(deserializer)?;
        T::read_from_bytes(&bytes).map(Self).map_err(|_| {
            let found = Unexpected::Unsigned(bytes.len() as u64);
            D::Error::invalid_value(found, &"the length of a KVM structure")
        })
    }
}

impl<T> std::fmt::Debug for Raw<T> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(std::any::type_name::<T>())
    }
}
