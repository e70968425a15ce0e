//! The keys of chunks, and of those that a collection has set aside as unused. In a bucket, each
//! follows the prefix of the names that share it.

use std::time::{Duration, SystemTime};

use crate::hash::Hash;
use crate::location::CHUNKS;

const MARK: &str = ".unused-";

/// What a key among the chunks stands for.
#[derive(Debug, PartialEq)]
pub(crate) struct ChunkKey {
    pub(crate) hash: Hash,
    /// When it was set aside, unless it is in its usual place.
    pub(crate) unused_since: Option<SystemTime>,
}

impl ChunkKey {
    /// `None` for a key that calve would not have made.
    pub(crate) fn parse(key: &str) -> Option<Self> {
        let (usual, suffix) = key.split_once(MARK).map_or((key, None), |(a, b)| (a, Some(b)));
        let hash = Hash::try_from(usual.rsplit_once('/')?.1.to_owned()).ok()?;
        let unused_since = match suffix {
            None => None,
            Some(suffix) => {
                let (seconds, _) = suffix.split_once('-').filter(|(_, tag)| is_tag(tag))?;
                let since_epoch = Duration::from_secs(seconds.parse().ok()?);
                Some(SystemTime::UNIX_EPOCH.checked_add(since_epoch)?)
            }
        };
        (usual == usual_key(&hash)).then_some(Self { hash, unused_since })
    }
}

/// Where a push puts a chunk.
pub(crate) fn usual_key(hash: &Hash) -> String {
    format!("{CHUNKS}/{}/{hash}", &hash.as_str()[..2])
}

/// The start of every key under which this chunk has been set aside.
pub(crate) fn unused_prefix(hash: &Hash) -> String {
    usual_key(hash) + MARK
}

/// A key that has never been used, so that no other collection can be about to delete it.
pub(crate) fn new_unused_key(hash: &Hash, now: SystemTime) -> String {
    let seconds = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
    format!("{}{seconds}-{}", unused_prefix(hash), new_tag())
}

/// The random end of a key or of a partial file's name.
pub(crate) fn new_tag() -> String {
    format!("{:016x}", fastrand::u64(..))
}

pub(crate) fn is_tag(text: &str) -> bool {
    text.len() == 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_calves_own_keys_are_chunks() {
        let (hash, time) = (Hash::of(b""), SystemTime::UNIX_EPOCH + Duration::from_secs(9));
        let (usual, unused) = (usual_key(&hash), new_unused_key(&hash, time));
        assert_eq!(ChunkKey::parse(&usual).unwrap().unused_since, None);
        assert_eq!(ChunkKey::parse(&unused), Some(ChunkKey { hash, unused_since: Some(time) }));
        for other in [
            format!("{usual}.bak"),
            format!("{unused}.bak"),
            format!("old/{usual}"),
            usual.replace("/e3/", "/00/"),
            unused.replace("-9-", &format!("-{}-", u64::MAX)),
        ] {
            assert_eq!(ChunkKey::parse(&other), None, "{other}");
        }
    }
}
