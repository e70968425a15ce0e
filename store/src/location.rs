//! Where a stored snapshot is.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use crate::{Error, Result};

/// Where the chunks are, in a bucket or a directory.
pub(crate) const CHUNKS: &str = "calve-chunks";
/// S3's limit on a key.
const MAX_NAME_LEN: usize = 1024;

/// `s3://BUCKET/NAME` or `file:///DIRECTORY/NAME`.
///
/// As in the AWS CLI, the name is literal: `%`, `?` and `#` are part of it. A URL parser would
/// decode or drop those, so this does not use one.
#[derive(Clone, Debug)]
pub struct Location {
    pub(crate) root: Root,
    pub(crate) name: String,
}

/// A bucket or a directory.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Root {
    Bucket(String),
    Directory(PathBuf),
}

impl Location {
    /// Whether `text` begins with a scheme, and so is meant as a URL and not as a path.
    pub fn is_url(text: &str) -> bool {
        text.split_once("://").is_some_and(|(scheme, _)| {
            !scheme.is_empty() && scheme.bytes().all(|byte| byte.is_ascii_alphanumeric())
        })
    }

    /// A whole store to list or collect: `s3://BUCKET`, `s3://BUCKET/PREFIX` or
    /// `file:///DIRECTORY`. Its name is only the prefix.
    pub fn of_store(text: &str) -> Result<Self> {
        let malformed = || {
            Error::invalid_input(format!(
                "{text:?} is neither s3://BUCKET nor s3://BUCKET/PREFIX nor file:///DIRECTORY"
            ))
        };
        let (root, name) = match text.split_once("://") {
            Some(("s3", rest)) => match rest.trim_end_matches('/').split_once('/') {
                None if is_bucket(rest.trim_end_matches('/')) => {
                    (Root::Bucket(rest.trim_end_matches('/').into()), String::new())
                }
                Some((bucket, prefix)) if is_bucket(bucket) && is_name(prefix) => {
                    (Root::Bucket(bucket.into()), format!("{prefix}/"))
                }
                _ => return Err(malformed()),
            },
            Some(("file", path)) if path.starts_with('/') => {
                (Root::Directory(format!("{}/", path.trim_end_matches('/')).into()), String::new())
            }
            _ => return Err(malformed()),
        };
        Ok(Self { root, name })
    }

    /// The name up to and with its last `/`. The names with one prefix share the chunks under it.
    pub(crate) fn prefix(&self) -> &str {
        self.name.rfind('/').map_or("", |end| &self.name[..=end])
    }

    /// The name within its store.
    pub fn name(&self) -> &str {
        &self.name
    }
}

fn is_bucket(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
}

/// Whether a snapshot can have this name.
pub(crate) fn is_name(text: &str) -> bool {
    text.len() <= MAX_NAME_LEN
        && !text.contains(char::is_control)
        && !text.split('/').any(|part| ["", ".", "..", CHUNKS].contains(&part))
}

impl FromStr for Location {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parts = match text.split_once("://") {
            Some(("s3", rest)) => rest
                .split_once('/')
                .filter(|(bucket, _)| is_bucket(bucket))
                .map(|(bucket, name)| (Root::Bucket(bucket.into()), name)),
            Some(("file", path)) if path.starts_with('/') => path
                .rsplit_once('/')
                .map(|(directory, name)| (Root::Directory(format!("{directory}/").into()), name)),
            _ => None,
        };
        let (root, name) = parts.ok_or_else(|| {
            Error::invalid_input(format!(
                "{text:?} is neither s3://BUCKET/NAME nor file:///DIRECTORY/NAME"
            ))
        })?;
        if !is_name(name) {
            return Err(Error::invalid_input(format!(
                "{name:?} cannot name a snapshot: a name has up to {MAX_NAME_LEN} bytes, no control \
                 character, and no part that is empty, \".\", \"..\" or {CHUNKS:?}"
            )));
        }
        Ok(Self { root, name: name.into() })
    }
}

impl fmt::Display for Root {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bucket(bucket) => write!(formatter, "s3://{bucket}/"),
            Self::Directory(directory) => write!(formatter, "file://{}", directory.display()),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{}", self.root, self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_is_a_root_and_a_name() {
        for (text, root, name) in [
            ("s3://b/team/py:v3", Root::Bucket("b".into()), "team/py:v3"),
            ("file:///a b/c/%41?", Root::Directory("/a b/c".into()), "%41?"),
            ("file:///x", Root::Directory("/".into()), "x"),
        ] {
            let location: Location = text.parse().unwrap();
            assert_eq!((&location.root, &*location.name), (&root, name));
            assert_eq!(location.to_string(), text);
        }
    }

    #[test]
    fn what_could_lead_elsewhere_is_refused() {
        let buckets = ["s3://b", "s3://b/", "s3:///x", "s3://u@h/x", "s3://../x", "s3://b/../x"];
        let others = ["s3://b/calve-chunks/x", "file://host/x", "file:///a/", "gs://b/x", "x"];
        let long = format!("s3://b/{}", "x".repeat(MAX_NAME_LEN + 1));
        for text in buckets.into_iter().chain(others).chain([&*long]) {
            assert!(text.parse::<Location>().is_err(), "{text}");
        }
    }
}
