//! The JSON documents of an image: indexes, manifests and the configuration.
//!
//! Docker's documents have the same fields as OCI's.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::digest::Digest;
use crate::error::{Context, invalid, not_found, quoted, too_large};

pub(crate) const MAX_DOCUMENT: u64 = 4 << 20;
const MAX_LAYERS: usize = 1000;
const MAX_NESTING: usize = 4;

pub(crate) const MANIFEST_TYPES: [&str; 4] = [
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
];
const CONFIG_TYPES: [&str; 2] =
    ["application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json"];

/// How an image wants its command to be run. Every field is empty for other sources.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Config {
    /// Variables as `NAME=value`.
    #[serde(deserialize_with = "or_default")]
    pub env: Vec<String>,
    /// What comes before the command.
    #[serde(deserialize_with = "or_default")]
    pub entrypoint: Vec<String>,
    /// The command, if the user gives none.
    #[serde(deserialize_with = "or_default")]
    pub cmd: Vec<String>,
    /// The directory to start in.
    #[serde(deserialize_with = "or_default")]
    pub working_dir: String,
    /// `user` or `user:group`, each a name or a number.
    #[serde(deserialize_with = "or_default")]
    pub user: String,
    /// The signal that asks its command to end, as a name or a number.
    #[serde(deserialize_with = "or_default")]
    pub stop_signal: String,
    /// What a Dockerfile's commands in shell form are passed to.
    #[serde(deserialize_with = "or_default")]
    pub shell: Vec<String>,
    /// The instructions that a build from this image runs first.
    #[serde(deserialize_with = "or_default")]
    pub on_build: Vec<String>,
    /// The ports that its command listens on, such as `80/tcp`.
    #[serde(deserialize_with = "keys")]
    pub exposed_ports: BTreeSet<String>,
    /// The directories in which its command keeps data.
    #[serde(deserialize_with = "keys")]
    pub volumes: BTreeSet<String>,
    /// What its author says about it.
    #[serde(deserialize_with = "labels")]
    pub labels: BTreeMap<String, String>,
}

/// Go writes a set as the keys of an object, and calve as an array.
fn keys<'a, D: Deserializer<'a>>(from: D) -> Result<BTreeSet<String>, D::Error> {
    Ok(match Value::deserialize(from)? {
        Value::Object(set) => set.into_iter().map(|(key, _)| key).collect(),
        other => serde_json::from_value(other).unwrap_or_default(),
    })
}

/// An image runs all the same if its labels are malformed.
fn labels<'a, D: Deserializer<'a>>(from: D) -> Result<BTreeMap<String, String>, D::Error> {
    Ok(serde_json::from_value(Value::deserialize(from)?).unwrap_or_default())
}

/// Tools that are written in Go put `null` for what is empty.
fn or_default<'a, D: Deserializer<'a>, T: Deserialize<'a> + Default>(
    from: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

/// The blob that a manifest's `config` names.
#[derive(Deserialize)]
pub(crate) struct ImageConfig {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
    #[serde(default, deserialize_with = "or_default")]
    pub(crate) config: Config,
    pub(crate) rootfs: RootFs,
}

#[derive(Deserialize)]
pub(crate) struct RootFs {
    #[serde(rename = "type")]
    kind: Option<String>,
    /// The digests of the layers once they are decompressed.
    #[serde(default, deserialize_with = "or_default")]
    pub(crate) diff_ids: Vec<Digest>,
}

impl ImageConfig {
    /// Refuses an image that this host cannot run.
    pub(crate) fn parse(bytes: &[u8]) -> io::Result<Self> {
        let image: Self = parse(bytes, "image configuration")?;
        let fits = |stated: &str, own| stated.is_empty() || stated == own;
        if !fits(&image.os, "linux") || !fits(&image.architecture, architecture()) {
            return Err(wrong_platform(&format!("{}/{}", image.os, image.architecture)));
        }
        if let Some(kind) = image.rootfs.kind.as_ref().filter(|&kind| kind != "layers") {
            return Err(invalid(format!(
                "its root file system is of type {}, and calve reads only \"layers\"",
                quoted(kind.as_bytes())
            )));
        }
        check_layer_count(image.rootfs.diff_ids.len())?;
        Ok(image)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Descriptor {
    /// Only that of a descriptor which is used must be of an algorithm that calve knows.
    digest: String,
    size: u64,
    media_type: Option<String>,
    artifact_type: Option<String>,
    platform: Option<Platform>,
    #[serde(default, deserialize_with = "or_default")]
    annotations: Annotations,
}

#[derive(Deserialize)]
struct Platform {
    os: String,
    architecture: String,
    #[serde(default, deserialize_with = "or_default")]
    variant: String,
}

#[derive(Default, PartialEq, Deserialize)]
struct Annotations {
    #[serde(rename = "org.opencontainers.image.ref.name")]
    name: Option<String>,
}

impl Descriptor {
    fn blob(&self) -> io::Result<Blob> {
        Ok(Blob { digest: self.digest.clone().try_into()?, size: self.size })
    }
}

/// Whether a media type is one of `known`, or is not stated.
fn may_be(stated: &Option<String>, known: &[&str]) -> bool {
    stated.as_deref().is_none_or(|stated| stated.is_empty() || known.contains(&stated))
}

/// The digest and the size that a blob must have.
pub(crate) struct Blob {
    pub(crate) digest: Digest,
    pub(crate) size: u64,
}

impl Blob {
    pub(crate) fn verify(&self, bytes: &[u8]) -> io::Result<()> {
        check_size(bytes.len() as u64, self.size)?;
        self.digest.verify_bytes(bytes)
    }
}

pub(crate) fn check_size(found: u64, stated: u64) -> io::Result<()> {
    if found != stated {
        return Err(invalid(format!("it has {found} bytes in place of {stated}; get a good copy")));
    }
    Ok(())
}

/// An index if it has `manifests`, and a manifest if it has `config`.
#[derive(Deserialize)]
struct Document {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    #[serde(default, deserialize_with = "or_default")]
    layers: Vec<Descriptor>,
}

pub(crate) struct Manifest {
    pub(crate) config: Blob,
    pub(crate) layers: Vec<Blob>,
}

/// Where a document is from. Only a layout's own index gives names to images.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Origin {
    Layout,
    Other,
}

impl Manifest {
    /// Goes from `document` through any indexes to the manifest for this host.
    pub(crate) fn resolve(
        mut document: Vec<u8>,
        mut origin: Origin,
        fetch: &mut dyn FnMut(&Digest) -> io::Result<Vec<u8>>,
    ) -> io::Result<Self> {
        for _ in 0..=MAX_NESTING {
            let Document { manifests, config, layers } = parse(&document, "manifest")?;
            let next = match (manifests, config) {
                (Some(manifests), None) => choose(&manifests, origin)?.blob()?,
                (None, Some(config)) => return Self::new(&config, &layers),
                // Tools would disagree on which image its digest stands for.
                (Some(_), Some(_)) => return Err(invalid("its manifest is also an index")),
                (None, None) => {
                    let remedy = "push it with a newer tool";
                    return Err(invalid(format!("its manifest is not of version 2; {remedy}")));
                }
            };
            let fetched = fetch(&next.digest).and_then(|bytes| next.verify(&bytes).map(|()| bytes));
            document = fetched.with_context(|| format!("manifest {}", next.digest))?;
            origin = Origin::Other;
        }
        Err(too_large(format!("its indexes are nested more than {MAX_NESTING} deep")))
    }

    fn new(config: &Descriptor, layers: &[Descriptor]) -> io::Result<Self> {
        if !may_be(&config.media_type, &CONFIG_TYPES) {
            let kind = quoted(config.media_type.as_deref().unwrap_or_default().as_bytes());
            return Err(invalid(format!("it is not an image, but an artifact of type {kind}")));
        }
        check_layer_count(layers.len())?;
        let layers = layers.iter().map(Descriptor::blob).collect::<io::Result<_>>()?;
        Ok(Self { config: config.blob()?, layers })
    }
}

fn choose(entries: &[Descriptor], origin: Origin) -> io::Result<&Descriptor> {
    let images = entries.iter().filter(|entry| {
        may_be(&entry.media_type, &MANIFEST_TYPES) && may_be(&entry.artifact_type, &CONFIG_TYPES)
    });
    // The baseline variant runs on every CPU. An entry without a platform may be for any.
    let rank = |entry: &Descriptor| match &entry.platform {
        Some(to) if to.os != "linux" || to.architecture != architecture() => None,
        Some(to) if matches!(&*to.variant, "" | "v1" | "v8") => Some(0),
        Some(_) => Some(1),
        None => Some(2),
    };
    let mut usable = images.clone().filter(|entry| rank(entry).is_some());
    let best = usable.clone().min_by_key(|entry| rank(entry)).ok_or_else(|| {
        let platforms = images.filter_map(|entry| entry.platform.as_ref());
        let names: Vec<_> = platforms.map(|to| format!("{}/{}", to.os, to.architecture)).collect();
        match names.is_empty() {
            true => not_found("its index lists no image"),
            false => wrong_platform(&names.join(", ")),
        }
    })?;
    let is_another_image = |entry: &Descriptor| {
        let is_named = origin == Origin::Layout && entry.annotations.name.is_some();
        is_named && entry.annotations != best.annotations && entry.digest != best.digest
    };
    if usable.any(is_another_image) { Err(several_images()) } else { Ok(best) }
}

/// This host's architecture, as images name it.
fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

fn wrong_platform(offered: &str) -> io::Error {
    let (offered, own) = (quoted(offered.as_bytes()), architecture());
    not_found(format!("the image is for {offered}; use one that is built for linux/{own}"))
}

pub(crate) fn several_images() -> io::Error {
    invalid("it holds several images; save the one that you want on its own")
}

fn check_layer_count(count: usize) -> io::Result<()> {
    if count > MAX_LAYERS {
        return Err(too_large(format!("it has more than {MAX_LAYERS} layers")));
    }
    Ok(())
}

fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> io::Result<T> {
    // The parser's message can repeat any amount of the document.
    serde_json::from_slice(bytes).map_err(|cause| {
        invalid(format!("it has no valid {what}: {}", quoted(cause.to_string().as_bytes())))
    })
}
