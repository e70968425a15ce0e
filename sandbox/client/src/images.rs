//! The images that a home has, by their names.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::SystemTime;

use calve_image::{Cache, Named};

use crate::error::from_image;
use crate::{Home, Result};

/// An image that was built on this host or pulled to it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ImageInfo {
    /// Its name, with its tag or digest.
    pub name: String,
    /// `sha256:` and a digest of its configuration and layers. It is not the id that Docker gives.
    pub id: String,
    /// When it was built or pulled.
    pub created: SystemTime,
    /// Whether it was built here, and not pulled.
    pub is_built: bool,
    /// The size of its layers, which it may share with other images.
    pub layer_bytes: u64,
    /// What comes before its command.
    pub entrypoint: Vec<String>,
    /// Its command, if the user gives none.
    pub command: Vec<String>,
    /// Its variables, as `NAME=value`.
    pub env: Vec<String>,
    /// The directory in which its commands start.
    pub workdir: Option<String>,
    /// The user that its commands run as.
    pub user: Option<String>,
    /// The ports that it says it listens on, such as `80/tcp`.
    pub ports: Vec<String>,
    /// What its author says about it.
    pub labels: BTreeMap<String, String>,
}

impl ImageInfo {
    fn of(Named { name, id, created, is_built, layer_bytes, config }: Named) -> Self {
        let unless_empty = |text: String| (!text.is_empty()).then_some(text);
        Self {
            name,
            id,
            created,
            is_built,
            layer_bytes,
            entrypoint: config.entrypoint,
            command: config.cmd,
            env: config.env,
            workdir: unless_empty(config.working_dir),
            user: unless_empty(config.user),
            ports: config.exposed_ports.into_iter().collect(),
            labels: config.labels,
        }
    }
}

impl Home {
    /// The images that can be booted without a registry, the newest first. An image that has
    /// several names is there once for each.
    pub fn images(&self) -> Result<Vec<ImageInfo>> {
        let cache = Cache::new(self.image_cache()).map_err(from_image)?;
        Ok(cache.images().into_iter().map(ImageInfo::of).collect())
    }

    /// Removes an image's name or, given its id, all of its names. The disks and layers that no
    /// other image has go too. Sandboxes and snapshots of it are unharmed.
    pub fn remove_image(&self, name: &str) -> Result<()> {
        Cache::new(self.image_cache()).and_then(|it| it.remove_image(name)).map_err(from_image)
    }

    /// The directory that holds this host's images. Its layout may change in any release.
    pub fn image_cache(&self) -> PathBuf {
        self.cache_of("images")
    }
}
