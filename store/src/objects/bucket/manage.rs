//! Lists, copies and removes a bucket's objects.

use rusty_s3::S3Action;
use rusty_s3::actions::ListObjectsV2;

use super::renew::Found;
use super::{Bucket, SIGNATURE_LIFE};
use crate::error::Retry;
use crate::objects::{Listed, Moved, Page, read_up_to};
use crate::{Error, Result};

/// Well above 1,000 keys of the greatest length, with every character escaped.
const MAX_PAGE_LEN: usize = 16 << 20;

impl Bucket {
    /// See [`Objects::list`](crate::objects::Objects::list).
    pub(super) fn list_objects(&self, prefix: &str, token: Option<&str>) -> Result<Page> {
        let credentials = self.credentials.current()?;
        let mut action = self.bucket.list_objects_v2(credentials.as_ref());
        // Some servers claim to have encoded their keys and have not. No name needs encoding.
        action.query_mut().remove("encoding-type");
        action.with_delimiter("/");
        if !prefix.is_empty() {
            action.with_prefix(prefix);
        }
        if let Some(token) = token {
            action.with_continuation_token(token);
        }
        let reply = self.agent.get(action.sign(SIGNATURE_LIFE).as_str()).call();
        let malformed =
            || Error::invalid_data(format!("{} sent no valid list of keys", self.server()));
        let body = self.check_response(prefix, reply)?.ok_or_else(malformed)?;
        let xml = read_up_to(body.into_reader(), MAX_PAGE_LEN)
            .map_err(|cause| self.unreachable(cause.into()))?;
        parse_page(&xml).ok_or_else(malformed)
    }

    /// See [`Objects::move_or_copy`](crate::objects::Objects::move_or_copy).
    pub(super) fn copy_object(&self, from: &str, to: &str) -> Result<Moved> {
        let (source, target) = (self.find(from)?, self.find(to)?);
        let Some(source) = source else {
            return Ok(if target.is_some() { Moved::Renamed } else { Moved::Missing });
        };
        let is_copy = |found: Option<Found>| found.is_some_and(|it| it.len == source.len);
        if !is_copy(target) {
            self.copy(from, to)?;
            if !is_copy(self.find(to)?) {
                // Another collection may have taken it meanwhile.
                let failure = Error::other(format!("{} did not copy {from:?}", self.server()));
                return Err(failure.with_retry(Retry::Briefly));
            }
        }
        Ok(Moved::Copied)
    }

    pub(super) fn remove_object(&self, key: &str) -> Result<()> {
        let credentials = self.credentials.current()?;
        let url = self.bucket.delete_object(credentials.as_ref(), key).sign(SIGNATURE_LIFE);
        self.check_response(key, self.agent.delete(url.as_str()).call()).map(drop)
    }
}

pub(crate) fn parse_page(xml: &[u8]) -> Option<Page> {
    let list = ListObjectsV2::parse_response(str::from_utf8(xml).ok()?).ok()?;
    let mut objects = Vec::new();
    for object in list.contents {
        let modified = humantime::parse_rfc3339(&object.last_modified?).ok()?;
        objects.push(Listed { key: object.key, bytes: object.size?, modified });
    }
    let prefixes = list.common_prefixes.into_iter().map(|it| it.prefix).collect();
    Some(Page { objects, prefixes, next: list.next_continuation_token })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(inside: &str) -> Option<Page> {
        let root = r#"<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">"#;
        parse_page(format!("{root}{inside}</ListBucketResult>").as_bytes())
    }

    #[test]
    fn a_key_is_read_as_it_is_and_a_list_that_was_cut_is_refused() {
        let rest = "<Size>98</Size><LastModified>2030-01-01T00:00:00.000Z</LastModified>";
        let found = page(&format!("<Contents><Key> a+%41&amp;é </Key>{rest}</Contents>")).unwrap();
        assert_eq!((&*found.objects[0].key, found.objects[0].bytes), (" a+%41&é ", 98));
        assert!(page("<IsTruncated>true</IsTruncated>").is_none());
        assert!(page("<Contents><Key>a</Key></Contents>").is_none());
        assert!(parse_page(b"<ListBucketResult>").is_none());
    }
}
