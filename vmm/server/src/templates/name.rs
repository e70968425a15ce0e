//! The names and tags of templates. None is ever part of a path.

use crate::credentials::sha256_hex;
use crate::fault::{Result, invalid};

pub(crate) const DEFAULT_TAG: &str = "default";
const MAX_LEN: usize = 128;
const MAX_TAGS: usize = 32;

/// A name, and the tags that a new snapshot is to have under it.
#[derive(Clone, Debug)]
pub(crate) struct Name {
    pub(crate) name: String,
    pub(crate) tags: Vec<String>,
}

impl Name {
    /// `text` may end in `:TAG`.
    pub(crate) fn parse(text: &str, mut tags: Vec<String>) -> Result<Self> {
        let (name, tag) = split(text);
        tags.extend(tag.map(Into::into));
        if tags.is_empty() {
            tags.push(DEFAULT_TAG.into());
        }
        tags.sort();
        tags.dedup();
        check(name).and(check_tags(&tags))?;
        Ok(Self { name: name.into(), tags })
    }

    /// Builds of one name that run side by side have to agree on it.
    pub(crate) fn template_id(&self) -> String {
        sha256_hex(self.name.as_bytes())[..16].into()
    }
}

pub(super) fn split(text: &str) -> (&str, Option<&str>) {
    text.split_once(':').map_or((text, None), |(name, tag)| (name, Some(tag)))
}

pub(super) fn check(name: &str) -> Result<()> {
    if name.len() <= MAX_LEN
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it))
    {
        return Ok(());
    }
    invalid(format!(
        "a template's name or tag has up to {MAX_LEN} letters, digits and `-_.`, and begins with a \
         letter or a digit; {name:?} does not"
    ))
}

pub(super) fn check_tags(tags: &[String]) -> Result<()> {
    if tags.len() > MAX_TAGS {
        return invalid(format!("a build or a snapshot has at most {MAX_TAGS} tags"));
    }
    tags.iter().try_for_each(|tag| check(tag))
}
