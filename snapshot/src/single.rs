//! Publishes one file.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::error::{During, Result};
use crate::partial::Partial;

/// A file that appears whole or not at all. Dropping it removes it.
#[derive(Debug)]
pub struct NewFile(Partial);

impl NewFile {
    /// Starts an empty file that will be at `path`.
    pub fn create(path: &Path) -> Result<Self> {
        Partial::file(path).map(Self)
    }

    /// Where it will be.
    pub(crate) fn target(&self) -> &Path {
        &self.0.target
    }

    /// The file to write.
    pub fn file(&self) -> &File {
        &self.0.handle
    }

    /// Takes away the permission to write it, makes it durable and gives it its name.
    pub fn publish_read_only(self) -> Result<()> {
        let protect = || {
            let mut permissions = self.file().metadata()?.permissions();
            permissions.set_readonly(true);
            self.file().set_permissions(permissions)
        };
        protect().during(|| format!("write {:?}", self.0.target))?;
        self.publish()
    }

    /// Makes it durable and gives it its name, with the mode and, for root, the owner of the file
    /// that it replaces.
    pub fn publish_in_place(self) -> Result<()> {
        let inherit = self.0.target.metadata().and_then(|old| {
            let _ = std::os::unix::fs::fchown(self.file(), Some(old.uid()), Some(old.gid()));
            self.file().set_permissions(old.permissions())
        });
        inherit.during(|| format!("write {:?}", self.0.target))?;
        self.publish()
    }

    /// Makes it durable and gives it its name.
    pub fn publish(self) -> Result<()> {
        self.0.publish()
    }
}
