//! From a source to a cached root disk.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Seek};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::cache::names::{disk_key, state_of};
use crate::cache::{Entry, LayerId, Slot, Work, ids_of};
use crate::digest::{Key, wait_for_next_tick};
use crate::error::invalid;
use crate::source::directory::Listing;
use crate::source::layers::{Files, Layers};
use crate::source::{Builder, Role, tar};
use crate::stream::{Compression, decompress, read_up_to, tap};
use crate::{Cache, Config, Error, Layer, Options, Phase, Progress, Unpacked, ext4};

const BASE: &str = "base.qcow2";

/// A root disk in the cache.
///
/// A newer conversion of the same source removes `base`, but not while this value lives. Keep it
/// until the file is open or has another link.
#[derive(Debug)]
pub struct Image {
    /// An immutable base layer for `calve_disk`, which holds an ext4 file system.
    pub base: PathBuf,
    /// How the image wants its command to be run.
    pub config: Config,
    _entry: Entry,
}

impl Image {
    pub(crate) fn with_config(self, config: Config) -> Self {
        Self { config, ..self }
    }

    fn cached(slot: &Slot, key: &str) -> Option<Self> {
        let entry = slot.current().filter(|entry| entry.has_key(key))?;
        Some(Self { base: entry.path(BASE), config: entry.record(BASE)?, _entry: entry })
    }
}

/// A raw disk image and its configuration.
type Raw = (File, Config);

impl Cache {
    /// Makes a root disk of a directory, an ext4 image, a tar archive, a `docker save` archive or
    /// an OCI layout, unless the cache has one of the source as it is now.
    pub fn rootfs(
        &self,
        path: impl AsRef<Path>,
        options: &Options,
        progress: &mut Progress,
    ) -> Result<Image, Error> {
        let path = path.as_ref();
        self.convert(path, options, progress)
            .map_err(|cause| Error::new(format!("make a root disk of {path:?}"), cause))
    }

    /// Makes a root disk of layers, unless the cache has one. `unpacked` may have the first of them.
    pub fn make_disk(
        &self,
        layers: &[Layer],
        unpacked: Option<Unpacked>,
        options: &Options,
        progress: &mut Progress,
    ) -> Result<(), Error> {
        let made = self.disk(layers, unpacked, options, progress);
        made.map(drop).map_err(|cause| Error::new("make the image's root disk".into(), cause))
    }

    fn convert(
        &self,
        path: &Path,
        options: &Options,
        progress: &mut Progress,
    ) -> io::Result<Image> {
        ext4::check_size(options.free_bytes)?;
        let path = path.canonicalize()?;
        let name = Key::new().bytes("path").bytes(path.as_os_str().as_bytes());
        let stat = fs::metadata(&path)?;
        if stat.is_dir() {
            let listing = Listing::walk(&path, self.dir(), options.max_entries)?;
            let slot = self.slot(name.number(options.free_bytes));
            return cached_or(&slot, &listing.key(), progress, &mut |work, progress| {
                listing.wait_for_next_tick();
                from_directory(&path, &listing, work, options, progress)
            });
        }
        if !stat.is_file() {
            return Err(invalid(format!("it is not a regular file; {}", tar::ACCEPTED)));
        }

        let mut file = File::open(&path)?;
        let stat = file.metadata()?;
        let start = read_up_to(&file, 2048)?;
        file.rewind()?;
        // The two bytes that mark ext4 can also turn up in an archive.
        let is_archive = tar::is_header(&start) || Compression::of(&start).is_some();
        let is_ext4 = ext4::is_file_system(&start) && !is_archive;
        if is_ext4 && options.must_be_sized {
            return Err(invalid("an ext4 image keeps its own size; change that with resize2fs"));
        }
        if is_ext4 {
            ext4::check_is_complete(&start, stat.len())?;
        }
        let slot = self.slot(if is_ext4 { name } else { name.number(options.free_bytes) });
        cached_or(&slot, &Key::new().stat(&stat).finish(), progress, &mut |work, progress| {
            wait_for_next_tick(&stat);
            if is_ext4 {
                return Ok((file.try_clone()?, Config::default()));
            }
            from_archive(&file, &|name| work.create(name), options, progress)
        })
    }

    pub(crate) fn cached_disk(&self, layers: &[LayerId], options: &Options) -> Option<Image> {
        let state = state_of(layers);
        Image::cached(&self.disk_slot(&state, options), &disk_key(&state))
    }

    /// Images that differ only in their configuration share it.
    pub(crate) fn disk(
        &self,
        layers: &[Layer],
        mut unpacked: Option<Unpacked>,
        options: &Options,
        progress: &mut Progress,
    ) -> io::Result<Image> {
        let state = state_of(&ids_of(layers));
        cached_or(&self.disk_slot(&state, options), &state, progress, &mut |_, progress| {
            let mut files = unpacked.take().map_or_else(|| Unpacked::create(self, options), Ok)?;
            files.add_layers(layers, progress)?;
            Ok((files.builder.finish(options.free_bytes)?, Config::default()))
        })
    }

    fn disk_slot(&self, state: &str, options: &Options) -> Slot {
        self.slot(Key::new().bytes("layers").bytes(state).number(options.free_bytes))
    }
}

fn cached_or(
    slot: &Slot,
    key: &str,
    progress: &mut Progress,
    make: &mut dyn FnMut(&Work, &mut Progress) -> io::Result<Raw>,
) -> io::Result<Image> {
    let key = &disk_key(key);
    if let Some(image) = Image::cached(slot, key) {
        return Ok(image);
    }
    let work = slot.lock(&mut || progress(Phase::Wait, 0, 0))?;
    if let Some(image) = Image::cached(slot, key) {
        return Ok(image);
    }
    let raw = make(&work, progress)?;
    store(work, key, raw, progress)
}

fn from_directory(
    path: &Path,
    listing: &Listing,
    work: &Work,
    options: &Options,
    progress: &mut Progress,
) -> io::Result<Raw> {
    let mut files = Files::Directory(path);
    if let Some(layers) = Layers::find(&mut files)? {
        return from_layers(layers, files, work.create("layers.ext4")?, options, progress);
    }
    let mut builder = Builder::new(work.create("directory.ext4")?, options);
    listing.copy_into(&mut builder, progress)?;
    Ok((builder.finish(options.free_bytes)?, Config::default()))
}

/// `create` makes a scratch file of the given name.
pub(crate) fn from_archive(
    file: &File,
    create: &dyn Fn(&str) -> io::Result<File>,
    options: &Options,
    progress: &mut Progress,
) -> io::Result<Raw> {
    let (mut done, total) = (0, file.metadata()?.len());
    let mut builder = Builder::new(create("archive.ext4")?, options);
    let report = |bytes: &[u8]| {
        done += bytes.len() as u64;
        progress(Phase::Unpack, done, total);
        Ok(())
    };
    builder.unpack(&mut decompress(&mut tap(file, report))?, Role::Archive)?;
    builder.require_content()?;

    let mut files = Files::Archive(&mut builder);
    match Layers::find(&mut files)? {
        Some(layers) => from_layers(layers, files, create("layers.ext4")?, options, progress),
        None => Ok((builder.finish(options.free_bytes)?, Config::default())),
    }
}

fn from_layers(
    layers: Layers,
    mut files: Files,
    image: File,
    options: &Options,
    progress: &mut Progress,
) -> io::Result<Raw> {
    let mut builder = Builder::new(image, options);
    let config = layers.unpack(&mut files, &mut builder, progress)?;
    Ok((builder.finish(options.free_bytes)?, config))
}

fn store(work: Work, key: &str, (raw, config): Raw, progress: &mut Progress) -> io::Result<Image> {
    let total = raw.metadata()?.blocks() * 512;
    progress(Phase::Store, 0, total);
    calve_disk::import(&raw, &work.create(BASE)?).map_err(|error| match error {
        calve_disk::Error::NoSpace { cause, .. } | calve_disk::Error::Io { cause, .. } => cause,
        other => io::Error::new(ErrorKind::InvalidData, other),
    })?;
    let entry = work.publish(key, BASE, &config)?;
    progress(Phase::Store, total, total);
    Ok(Image { base: entry.path(BASE), config, _entry: entry })
}
