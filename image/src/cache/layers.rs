//! Layers, which are kept once under their digests, and the notes of which build step made which.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::Arc;

use ring::digest::{Context, SHA256};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Cache, Entry, Slot};
use crate::digest::{Digest, Key};
use crate::source::check_unpacked;
use crate::stream::BUFFER;
use crate::{Error, Options};

const LAYER: &str = "layer";
const NOTE: &str = "note";

/// The digest and the size of a layer as it is stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LayerId {
    pub(crate) digest: Digest,
    pub(crate) size: u64,
}

impl LayerId {
    pub(super) fn slot_key(&self) -> Key {
        Key::new().bytes("layer").bytes(self.digest.to_string())
    }
}

/// A tar archive of changes to a file system, which stays in the cache for as long as this lives.
#[derive(Clone, Debug)]
pub struct Layer {
    pub(crate) id: LayerId,
    entry: Arc<Entry>,
}

impl Layer {
    /// The digest of its file, as `algorithm:hex`.
    pub fn digest(&self) -> String {
        self.id.digest.to_string()
    }

    /// The length of its file.
    pub fn size(&self) -> u64 {
        self.id.size
    }

    /// Its file, which may be compressed if it came from a registry.
    pub fn open(&self) -> io::Result<File> {
        File::open(self.entry.path(LAYER))
    }

    fn cached(slot: &Slot, id: &LayerId) -> Option<Self> {
        let entry = slot.current().filter(|it| it.record::<LayerId>(LAYER).as_ref() == Some(id))?;
        Some(Self { id: id.clone(), entry: Arc::new(entry) })
    }
}

pub(crate) fn ids_of(layers: &[Layer]) -> Vec<LayerId> {
    layers.iter().map(|layer| layer.id.clone()).collect()
}

impl Cache {
    /// Stores the layer that `write` writes.
    pub fn add_layer<E: From<Error>>(
        &self,
        options: &Options,
        write: impl FnOnce(&mut dyn Write) -> Result<(), E>,
    ) -> Result<Layer, E> {
        let failed = |cause| Error::new("store a layer".into(), cause);
        let slot = self.temporary_slot().map_err(failed)?;
        let work = slot.lock(&mut || {}).map_err(failed)?;
        let file = work.create(LAYER).map_err(failed)?;
        let (hasher, limit) = (Context::new(&SHA256), options.max_unpacked_bytes);
        let mut out = BufWriter::with_capacity(BUFFER, Hashed { file, hasher, size: 0, limit });
        write(&mut out)?;
        let Hashed { hasher, size, .. } = out.into_inner().map_err(|it| failed(it.into_error()))?;
        let id = LayerId { digest: Digest::sha256(hasher.finish()), size };
        let mut take = |path: &Path| fs::rename(work.scratch().join(LAYER), path);
        Ok(self.layer_or(&id, &mut take).map_err(failed)?)
    }

    /// The layer that the build step with this key made, if the cache still has it.
    pub fn recall_step(&self, key: &str) -> Option<Layer> {
        self.layer(&self.note("step", key)?.0)
    }

    /// Notes that the build step with this key makes `layer`.
    pub fn remember_step(&self, key: &str, layer: &Layer) -> Result<(), Error> {
        let noted = self.set_note("step", key, &layer.id);
        noted.map(drop).map_err(|cause| Error::new("store the result of a step".into(), cause))
    }

    pub(crate) fn layer(&self, id: &LayerId) -> Option<Layer> {
        Layer::cached(&self.slot(id.slot_key()), id)
    }

    /// Unless the cache has the layer, `make` puts it at a path, and verifies it.
    pub(crate) fn layer_or(
        &self,
        id: &LayerId,
        make: &mut dyn FnMut(&Path) -> io::Result<()>,
    ) -> io::Result<Layer> {
        let slot = self.slot(id.slot_key());
        if let Some(layer) = Layer::cached(&slot, id) {
            return Ok(layer);
        }
        let work = slot.lock(&mut || {})?;
        if let Some(layer) = Layer::cached(&slot, id) {
            return Ok(layer);
        }
        make(&work.scratch().join(LAYER))?;
        let entry = work.publish(&Key::new().finish(), LAYER, id)?;
        Ok(Layer { id: id.clone(), entry: Arc::new(entry) })
    }

    /// What [`Self::set_note`] stored, unless it has been pruned.
    pub(crate) fn note<T: DeserializeOwned>(&self, kind: &str, key: &str) -> Option<(T, Entry)> {
        let entry = self.slot(Key::new().bytes(kind).bytes(key)).current()?;
        Some((entry.record(NOTE)?, entry))
    }

    /// Stores a small value as an entry of its own.
    pub(crate) fn set_note(
        &self,
        kind: &str,
        key: &str,
        value: &impl Serialize,
    ) -> io::Result<Entry> {
        let slot = self.slot(Key::new().bytes(kind).bytes(key));
        let work = slot.lock(&mut || {})?;
        work.create(NOTE)?;
        work.publish(&Key::new().bytes(serde_json::to_vec(value)?).finish(), NOTE, value)
    }

    /// It stays if another process is using it.
    pub(crate) fn remove_note(&self, note: Entry) {
        let directory = note.0.path.clone();
        drop(note);
        self.remove_unless_held(&directory);
    }

    /// An empty file that has no name.
    pub(crate) fn scratch_file(&self) -> io::Result<File> {
        self.temporary_slot()?.lock(&mut || {})?.create("scratch")
    }

    fn temporary_slot(&self) -> io::Result<Slot> {
        let mut random = [0; 16];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
        Ok(self.slot(Key::new().bytes(random)))
    }
}

/// Hashes and counts what goes into a file.
struct Hashed {
    file: File,
    hasher: Context,
    size: u64,
    limit: u64,
}

impl Write for Hashed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        check_unpacked(self.size + bytes.len() as u64, self.limit)?;
        let len = self.file.write(bytes)?;
        self.hasher.update(&bytes[..len]);
        self.size += len as u64;
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
