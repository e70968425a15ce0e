//! Images made of layers: OCI layouts and the archives of `docker save`.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use serde::Deserialize;

use super::oci::{Config, ImageConfig, MAX_DOCUMENT, Manifest, Origin, check_size, several_images};
use super::{Builder, Role, check_unpacked};
use crate::digest::Digest;
use crate::error::{Context, invalid, quoted};
use crate::stream::{decompress, read_all, tap};
use crate::{Phase, Progress};

/// More than any image has platforms. The configuration of each has to be read.
const MAX_SAVED: usize = 64;

/// Where the files of an image are.
pub(crate) enum Files<'a> {
    Directory(&'a Path),
    /// An archive shows what it is only by its last entry, and a compressed one cannot seek. So
    /// each is unpacked as a root file system, from which any layers are then read.
    Archive(&'a mut Builder),
}

impl Files<'_> {
    /// Returns the content and its length.
    fn open(&mut self, path: &str) -> io::Result<(Box<dyn Read>, u64)> {
        match self {
            Self::Directory(root) => {
                let path = root.join(path);
                let stat = fs::metadata(&path)?;
                if !stat.is_file() {
                    return Err(invalid("it is not a regular file"));
                }
                Ok((Box::new(File::open(path)?), stat.len()))
            }
            Self::Archive(archive) => {
                let content = archive.tree.file(path.as_bytes())?;
                Ok((Box::new(archive.blocks.reader(content.clone())?), content.size))
            }
        }
    }

    fn document(&mut self, path: &str) -> io::Result<Vec<u8>> {
        let read = self.open(path).and_then(|(file, _)| read_all(file, MAX_DOCUMENT));
        read.with_context(|| quoted(path.as_bytes()))
    }
}

/// An element of the `manifest.json` that `docker save` writes.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    layers: Option<Vec<String>>,
}

/// The one image for this host. `docker save` lists each platform of an image as an image.
fn choose_saved(mut saved: Vec<Saved>, files: &mut Files) -> io::Result<Saved> {
    #[derive(Deserialize)]
    struct Variant {
        variant: Option<String>,
    }
    saved.sort_by(|one, other| one.config.cmp(&other.config));
    saved.dedup_by(|one, other| one.config == other.config);
    if saved.len() > MAX_SAVED {
        return Err(several_images());
    }
    let (mut baseline, mut demanding, mut wrong_platform) = (Vec::new(), Vec::new(), None);
    for image in saved {
        let config = files.document(&image.config)?;
        match ImageConfig::parse(&config) {
            Err(error) if error.kind() == ErrorKind::NotFound => wrong_platform = Some(error),
            Err(error) => return Err(error),
            Ok(_) => match serde_json::from_slice::<Variant>(&config)?.variant.as_deref() {
                None | Some("" | "v1" | "v8") => baseline.push(image),
                Some(_) => demanding.push(image),
            },
        }
    }
    let mut usable = if baseline.is_empty() { demanding } else { baseline };
    match (usable.pop(), wrong_platform) {
        (Some(image), _) if usable.is_empty() => Ok(image),
        (None, Some(error)) => Err(error),
        _ => Err(several_images()),
    }
}

struct Layer {
    path: String,
    digest: Digest,
    size: Option<u64>,
}

#[derive(Clone, Copy, PartialEq)]
enum DigestsOf {
    Stored,
    Decompressed,
}

pub(crate) struct Layers {
    config: Config,
    layers: Vec<Layer>,
    digests_of: DigestsOf,
}

impl Layers {
    /// The image that `files` hold, or `None` if they are a root file system themselves.
    pub(crate) fn find(files: &mut Files) -> io::Result<Option<Self>> {
        // Where there are both, Docker's list is the better guide: its index also names platforms
        // that were not saved. Its paths are arbitrary, so they are not followed on the host.
        if matches!(files, Files::Archive(_))
            && let Ok(list) = files.document("manifest.json")
            && let Ok(saved) = serde_json::from_slice::<Vec<Saved>>(&list)
            && !saved.is_empty()
        {
            return Self::of_saved(&choose_saved(saved, files)?, files).map(Some);
        }
        if files.open("oci-layout").is_err() {
            return Ok(None);
        }
        let index = files.document("index.json")?;
        let manifest = Manifest::resolve(index, Origin::Layout, &mut |digest| {
            files.document(&digest.blob_path())
        })?;
        let config = files.document(&manifest.config.digest.blob_path())?;
        Self::of_manifest(&manifest, &config).map(Some)
    }

    pub(crate) fn of_manifest(manifest: &Manifest, config: &[u8]) -> io::Result<Self> {
        manifest.config.verify(config).with_context(|| "its configuration")?;
        let layers = manifest.layers.iter().map(|blob| Layer {
            path: blob.digest.blob_path(),
            digest: blob.digest.clone(),
            size: Some(blob.size),
        });
        Ok(Self {
            config: ImageConfig::parse(config)?.config,
            layers: layers.collect(),
            digests_of: DigestsOf::Stored,
        })
    }

    fn of_saved(saved: &Saved, files: &mut Files) -> io::Result<Self> {
        let ImageConfig { config, rootfs, .. } =
            ImageConfig::parse(&files.document(&saved.config)?)?;
        let paths = saved.layers.clone().unwrap_or_default();
        if paths.len() != rootfs.diff_ids.len() {
            return Err(invalid("its manifest and its configuration list different layers"));
        }
        let layers = paths.into_iter().zip(rootfs.diff_ids);
        let layers = layers.map(|(path, digest)| Layer { path, digest, size: None }).collect();
        Ok(Self { config, layers, digests_of: DigestsOf::Decompressed })
    }

    /// Applies the layers in order, and verifies each.
    pub(crate) fn unpack(
        self,
        files: &mut Files,
        builder: &mut Builder,
        progress: &mut Progress,
    ) -> io::Result<Config> {
        let name = |layer: &Layer| format!("layer {}", quoted(layer.path.as_bytes()));
        let (mut done, mut total) = (0, 0);
        for layer in &self.layers {
            let size = files.open(&layer.path).with_context(|| name(layer))?.1;
            check_size(size, layer.size.unwrap_or(size)).with_context(|| name(layer))?;
            total += size;
            // A layer can be long, and yet unpack to nothing.
            check_unpacked(total, builder.max_unpacked)?;
        }
        for layer in &self.layers {
            let mut stored = tap(files.open(&layer.path)?.0, |bytes| {
                done += bytes.len() as u64;
                progress(Phase::Unpack, done, total);
                Ok(())
            });
            self.apply(layer, &mut stored, builder).with_context(|| name(layer))?;
        }
        Ok(self.config)
    }

    fn apply(&self, layer: &Layer, stored: &mut dyn Read, builder: &mut Builder) -> io::Result<()> {
        let mut hasher = layer.digest.hasher();
        let hash = |bytes: &[u8]| {
            hasher.update(bytes);
            Ok(())
        };
        match self.digests_of {
            DigestsOf::Stored => {
                builder.unpack(&mut decompress(&mut tap(stored, hash))?, Role::Layer)?;
            }
            DigestsOf::Decompressed => {
                builder.unpack(&mut tap(decompress(stored)?, hash), Role::Layer)?;
            }
        }
        layer.digest.verify(hasher)
    }
}
