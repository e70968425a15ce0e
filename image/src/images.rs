//! Images by their names: those that were built on this host, and those that came from registries.

use std::io;
use std::time::SystemTime;

use crate::cache::names::{Recipe, Tag, name_key};
use crate::cache::{Entry, LayerId, Work, ids_of};
use crate::digest::Digest;
use crate::error::{Context, invalid, not_found};
use crate::registry::{Reference, Registry};
use crate::source::check_unpacked;
use crate::source::oci::ImageConfig;
use crate::{Cache, Config, Error, Image, Layer, Options, Phase, Progress, Pull, ext4};

/// The fewest digits of an id that stand for it.
const SHORT_ID: usize = 12;

/// An image whose layers are in the cache.
#[derive(Clone, Debug, Default)]
pub struct Layered {
    /// How it wants its command to be run.
    pub config: Config,
    /// Its layers, from the lowest up.
    pub layers: Vec<Layer>,
}

impl Layered {
    fn recipe(&self) -> Recipe {
        Recipe { config: self.config.clone(), layers: ids_of(&self.layers) }
    }
}

/// An image that its id stands for. It cannot be pruned while this lives.
#[derive(Debug)]
pub struct Registered {
    /// `sha256:` and the digest of its configuration and its layers.
    pub id: String,
    _note: Entry,
    _layers: Vec<Layer>,
}

/// An image that has a name.
#[derive(Clone, Debug)]
pub struct Named {
    /// The name, as Docker shows it.
    pub name: String,
    /// As [`Registered::id`].
    pub id: String,
    /// When the name was given to it.
    pub created: SystemTime,
    /// Whether it was built here, and not pulled.
    pub is_built: bool,
    /// The size of its layers.
    pub layer_bytes: u64,
    /// How it wants its command to be run.
    pub config: Config,
}

/// What this host knows a name or an id to mean.
struct Known {
    recipe: Recipe,
    can_be_pulled: bool,
}

/// Checks a name that an image is to be given, and returns it with its tag.
pub fn full_name(name: &str) -> Result<String, Error> {
    let check = || match Reference::parse(name)? {
        _ if is_id(name) => Err(invalid("it would be taken for the id of an image")),
        Reference { digest: Some(_), .. } => Err(invalid("only a registry gives a digest")),
        reference => Ok(familiar(&reference)),
    };
    check().map_err(|cause| Error::new(format!("call an image {name:?}"), cause))
}

impl Cache {
    /// Makes a root disk of the image with this name or id, such as `python:3.13-slim`.
    /// [`Options::pull`] says when its registry is asked.
    pub fn pull(
        &self,
        name: &str,
        options: &Options,
        progress: &mut Progress,
    ) -> Result<Image, Error> {
        let mut pull = || {
            ext4::check_size(options.free_bytes)?;
            if let Some(Known { recipe, .. }) = self.known(name, options)?
                && let Some(image) = self.cached_disk(&recipe.layers, options)
            {
                return Ok(image.with_config(recipe.config));
            }
            self.with_layers(name, options, progress, |Layered { config, layers }, progress| {
                Ok(self.disk(&layers, None, options, progress)?.with_config(config))
            })
        };
        pull().map_err(|cause| Error::new(format!("pull {name:?}"), cause))
    }

    /// As [`Self::pull`], but gets the layers, and makes no disk.
    pub fn pull_layers(
        &self,
        name: &str,
        options: &Options,
        progress: &mut Progress,
    ) -> Result<Layered, Error> {
        self.with_layers(name, options, progress, |image, _| Ok(image))
            .map_err(|cause| Error::new(format!("pull {name:?}"), cause))
    }

    /// Lets [`Self::pull`] find an image by its id, until it is pruned.
    pub fn register(&self, image: &Layered) -> Result<Registered, Error> {
        let register = || {
            let recipe = image.recipe();
            let id = recipe.id()?;
            let note = match self.note::<Recipe>("image", &id) {
                Some((_, note)) => note,
                None => self.set_note("image", &id, &recipe)?,
            };
            Ok(Registered { id, _note: note, _layers: image.layers.clone() })
        };
        register().map_err(|cause| Error::new("store the image".into(), cause))
    }

    /// Gives a name to an image that was built. An image that had the name loses it.
    pub fn tag(&self, name: &str, image: &Layered) -> Result<(), Error> {
        let name = full_name(name)?;
        let tag = || {
            let slot = self.slot(name_key(&name));
            self.retag(&slot.lock(&mut || {})?, &name, image.recipe(), true)
        };
        tag().map_err(|cause| Error::new(format!("call the image {name:?}"), cause))
    }

    /// Removes the root disks that were made of these layers, unless an image with a name has them.
    pub fn discard_disks(&self, layers: &[Layer]) {
        self.remove_unnamed_disks(&ids_of(layers));
    }

    /// The images that have names and need no registry, the newest first.
    pub fn images(&self) -> Vec<Named> {
        let mut tags = self.tags();
        tags.retain(|tag| tag.is_built || self.can_boot(&tag.recipe.layers));
        tags.sort_by(|a, b| (b.created, &a.name).cmp(&(a.created, &b.name)));
        let describe = |Tag { name, id, created, is_built, recipe }| Named {
            name,
            id,
            created,
            is_built,
            layer_bytes: recipe.layers.iter().map(|layer| layer.size).sum(),
            config: recipe.config,
        };
        tags.into_iter().map(describe).collect()
    }

    /// Removes a name, or each name of the image with this id. The disks and layers that no other
    /// name needs go too.
    pub fn remove_image(&self, name: &str) -> Result<(), Error> {
        let remove = || {
            let full = familiar(&Reference::parse(name)?);
            let mut tags = Vec::from_iter(self.read_tag(&full).ok().flatten());
            if !self.delete_tag(&full)? {
                tags = self.tags_with_id(name);
                if !self.remove_by_id(name) && tags.is_empty() {
                    return Err(not_found("no image has that name; `calve images` lists them"));
                }
            }
            for tag in tags {
                self.delete_tag(&tag.name)?;
                self.remove_unnamed_disks(&tag.recipe.layers);
                self.remove_unnamed_layers(&tag.recipe.layers);
            }
            Ok(())
        };
        remove().map_err(|cause| Error::new(format!("remove the image {name:?}"), cause))
    }

    /// Removes what [`Self::register`] stored, and returns whether there was any.
    fn remove_by_id(&self, id: &str) -> bool {
        let Some((recipe, note)) = self.note::<Recipe>("image", id) else { return false };
        self.remove_note(note);
        self.remove_unnamed_disks(&recipe.layers);
        self.remove_unnamed_layers(&recipe.layers);
        true
    }

    /// Gets an image's layers for `work`. A pulled image gets its name only if that succeeds.
    fn with_layers<T>(
        &self,
        name: &str,
        options: &Options,
        progress: &mut Progress,
        work: impl FnOnce(Layered, &mut Progress) -> io::Result<T>,
    ) -> io::Result<T> {
        if let Some(image) = self.local(name, options)? {
            return work(image, progress);
        }
        if is_id(name) {
            return Err(not_found("this host has no image with that id"));
        }
        let reference = Reference::parse(name)?;
        if options.pull == Pull::Never {
            return Err(not_found("it is not on this host, and --pull is `never`"));
        }
        let full = familiar(&reference);
        let slot = self.slot(name_key(&full));
        let lock = slot.lock(&mut || progress(Phase::Wait, 0, 0))?;
        if let Some(image) = self.local(name, options)? {
            return work(image, progress);
        }
        let image = self.download(&reference, options, progress)?;
        let (recipe, _held) = (image.recipe(), image.layers.clone());
        let result = work(image, progress)?;
        self.retag(&lock, &full, recipe, false).map(|()| result)
    }

    fn known(&self, name: &str, options: &Options) -> io::Result<Option<Known>> {
        if !is_id(name) {
            let full = familiar(&Reference::parse(name)?);
            if options.pull == Pull::Always {
                return Ok(None);
            }
            if let Some(Tag { recipe, is_built, .. }) = self.read_tag(&full)? {
                return Ok(Some(Known { recipe, can_be_pulled: !is_built }));
            }
        }
        let recipe = match self.note("image", name) {
            Some((recipe, _)) => Some(recipe),
            None => self.tags_with_id(name).pop().map(|tag| tag.recipe),
        };
        Ok(recipe.map(|recipe| Known { recipe, can_be_pulled: false }))
    }

    /// `None` if the registry has to be asked.
    fn local(&self, name: &str, options: &Options) -> io::Result<Option<Layered>> {
        let Some(Known { recipe, can_be_pulled }) = self.known(name, options)? else {
            return Ok(None);
        };
        match recipe.layers.iter().map(|id| self.layer(id)).collect() {
            Some(layers) => Ok(Some(Layered { config: recipe.config, layers })),
            None if can_be_pulled => Ok(None),
            // A stranger's image may have that name in a registry.
            None => Err(invalid("one of its layers is missing or damaged; build it again")),
        }
    }

    fn tags_with_id(&self, start: &str) -> Vec<Tag> {
        let start = start.strip_prefix("sha256:").unwrap_or(start);
        if start.len() < SHORT_ID || !start.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Vec::new();
        }
        let start = format!("sha256:{start}");
        self.tags().into_iter().filter(|tag| tag.id.starts_with(&start)).collect()
    }

    fn download(
        &self,
        reference: &Reference,
        options: &Options,
        progress: &mut Progress,
    ) -> io::Result<Layered> {
        let mut registry = Registry::connect(reference, options)?;
        let manifest = registry.manifest()?;
        let config = registry.config(&manifest)?;
        manifest.config.verify(&config).with_context(|| "its configuration")?;
        let config = ImageConfig::parse(&config)?.config;
        let total = manifest.layers.iter().fold(0_u64, |sum, layer| sum.saturating_add(layer.size));
        check_unpacked(total, options.max_unpacked_bytes)?;

        let (mut layers, mut done) = (Vec::new(), 0);
        for blob in &manifest.layers {
            let id = LayerId { digest: blob.digest.clone(), size: blob.size };
            let report = &mut |received| progress(Phase::Download, done + received, total);
            layers
                .push(self.layer_or(&id, &mut |path| registry.download_layer(blob, path, report))?);
            done += blob.size;
        }
        Ok(Layered { config, layers })
    }

    fn retag(&self, lock: &Work, name: &str, recipe: Recipe, is_built: bool) -> io::Result<()> {
        let (id, old) = (recipe.id()?, self.read_tag(name).ok().flatten());
        if old.as_ref().is_some_and(|old| old.id == id && old.is_built == is_built) {
            return Ok(());
        }
        let created = SystemTime::now();
        self.write_tag(lock, &Tag { name: name.into(), id, created, is_built, recipe })?;
        if let Some(old) = old {
            self.remove_unnamed_disks(&old.recipe.layers);
            // Those of a build are still the results of its steps.
            if !old.is_built {
                self.remove_unnamed_layers(&old.recipe.layers);
            }
        }
        Ok(())
    }
}

fn is_id(name: &str) -> bool {
    Digest::try_from(name.to_owned()).is_ok()
}

/// The shortest form of a name that has its tag.
fn familiar(reference: &Reference) -> String {
    let full = reference.to_string();
    let short = full.split_once('/').map_or(&*full, |(_, path)| path);
    let is_same = |name: &&str| Reference::parse(name).is_ok_and(|it| it.to_string() == full);
    [short.strip_prefix("library/").unwrap_or(short), short]
        .into_iter()
        .find(is_same)
        .unwrap_or(&full)
        .into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_to_write_a_name_has_one_short_form() {
        for (name, short) in [
            ("app", "app:latest"),
            ("docker.io/library/app:1", "app:1"),
            ("docker.io/team/app", "team/app:latest"),
            ("docker.io/library/a/b", "library/a/b:latest"),
            ("localhost:5000/library/app", "localhost:5000/library/app:latest"),
        ] {
            assert_eq!(full_name(name).unwrap(), short);
        }
        let digest = format!("sha256:{}", "a".repeat(64));
        for name in ["App", &digest, &format!("app@{digest}")] {
            assert!(full_name(name).is_err(), "{name}");
        }
    }
}
