//! The names of images, a file each, and the removal of what a name alone was keeping.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use super::layers::LayerId;
use super::{CURRENT, Cache, ENTRIES, Work, create_directory, keyed_paths};
use crate::Config;
use crate::digest::{Digest, Key};
use crate::error::invalid;

const NAMES: &str = "names";
/// Raise this when the same source gives a different disk, so that cached ones are replaced.
const DISK_FORMAT: u64 = 2;

/// All that an image is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Recipe {
    pub(crate) config: Config,
    pub(crate) layers: Vec<LayerId>,
}

impl Recipe {
    pub(crate) fn id(&self) -> io::Result<String> {
        Ok(Digest::sha256(digest(&SHA256, &serde_json::to_vec(self)?)).to_string())
    }
}

/// What a name stands for.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Tag {
    pub(crate) name: String,
    pub(crate) id: String,
    pub(crate) created: SystemTime,
    /// Then no registry has its layers, so they are never pruned.
    pub(crate) is_built: bool,
    pub(crate) recipe: Recipe,
}

/// The key of the root disk of a source in this state.
pub(crate) fn disk_key(state: &str) -> String {
    Key::new().number(DISK_FORMAT).bytes(state).finish()
}

/// The state of a source that is made of these layers.
pub(crate) fn state_of(layers: &[LayerId]) -> String {
    layers.iter().fold(Key::new(), |key, layer| key.bytes(layer.digest.to_string())).finish()
}

pub(crate) fn name_key(name: &str) -> Key {
    Key::new().bytes("name").bytes(name)
}

impl Cache {
    pub(crate) fn read_tag(&self, name: &str) -> io::Result<Option<Tag>> {
        match fs::read(self.tag_path(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            json => Ok(Some(serde_json::from_slice(&json?).map_err(|_| {
                invalid("the record of its name is damaged; remove it with `calve rmi`")
            })?)),
        }
    }

    pub(crate) fn tags(&self) -> Vec<Tag> {
        let read = |path: PathBuf| serde_json::from_slice(&fs::read(path).ok()?).ok();
        keyed_paths(&self.dir.join(NAMES)).filter_map(read).collect()
    }

    /// Gives a name to an image. `work` is the lock on that name.
    pub(crate) fn write_tag(&self, work: &Work, tag: &Tag) -> io::Result<()> {
        let mut file = work.create("tag")?;
        file.write_all(&serde_json::to_vec(tag)?)?;
        file.sync_all()?;
        create_directory(&self.dir.join(NAMES))?;
        fs::rename(work.scratch().join("tag"), self.tag_path(&tag.name))?;
        File::open(self.dir.join(NAMES))?.sync_all()
    }

    /// Returns whether there was such a name. It needs no free disk space.
    pub(crate) fn delete_tag(&self, name: &str) -> io::Result<bool> {
        match fs::remove_file(self.tag_path(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            removed => removed.map(|()| true),
        }
    }

    /// Whether there is a root disk of these layers, or they are all there to make one of.
    pub(crate) fn can_boot(&self, layers: &[LayerId]) -> bool {
        layers.iter().all(|layer| self.slot_of(layer).join(CURRENT).exists())
            || self.disks_of(layers).next().is_some()
    }

    /// Removes the root disks of these layers, unless an image with a name has the same layers. A
    /// sandbox that runs on one has it open, and goes on.
    pub(crate) fn remove_unnamed_disks(&self, layers: &[LayerId]) {
        if self.tags().iter().all(|tag| tag.recipe.layers != layers) {
            self.disks_of(layers).for_each(|disk| self.remove_unless_held(&disk));
        }
    }

    /// Removes those of these layers that no image with a name has.
    pub(crate) fn remove_unnamed_layers(&self, layers: &[LayerId]) {
        let tags = self.tags();
        for layer in layers {
            if tags.iter().all(|tag| !tag.recipe.layers.contains(layer)) {
                keyed_paths(&self.slot_of(layer)).for_each(|entry| self.remove_unless_held(&entry));
            }
        }
    }

    /// Whether this entry is a layer of an image that was built and has a name.
    pub(super) fn is_built_layer(&self, entry: &Path) -> bool {
        let mut layers =
            self.tags().into_iter().filter(|tag| tag.is_built).flat_map(|tag| tag.recipe.layers);
        layers.any(|layer| entry.parent() == Some(&self.slot_of(&layer)))
    }

    /// There is one for each amount of free space, and all have the same key.
    fn disks_of(&self, layers: &[LayerId]) -> impl Iterator<Item = PathBuf> + use<> {
        let key = disk_key(&state_of(layers));
        let places = keyed_paths(&self.dir.join(ENTRIES)).map(move |slot| slot.join(&key));
        places.filter(|place| place.exists())
    }

    fn slot_of(&self, layer: &LayerId) -> PathBuf {
        self.dir.join(ENTRIES).join(layer.slot_key().finish())
    }

    fn tag_path(&self, name: &str) -> PathBuf {
        self.dir.join(NAMES).join(name_key(name).finish())
    }
}
