//! Keeps a bucket's lifecycle rules from deleting a chunk before a name that relies on it.
//!
//! S3 counts an object's age from its last write, in whole days that begin at midnight UTC. Only
//! some rules show in its answers, so every object from an earlier day is written again. A copy
//! onto itself does that without sending it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use rusty_s3::S3Action;
use ureq::http::HeaderMap;

use super::{Bucket, SIGNATURE_LIFE};
use crate::Result;
use crate::objects::read_up_to;

/// What the server's answers have shown so far.
#[derive(Default)]
pub(super) struct Observations {
    first_day: OnceLock<u64>,
    last_day: AtomicU64,
    /// Some servers refuse a copy onto itself and some empty the object, so one is tried alone.
    can_copy: OnceLock<bool>,
}

/// An object that can be read.
pub(super) struct Found {
    pub(super) len: Option<u64>,
    is_from_today: bool,
}

impl Observations {
    pub(super) fn note(&self, headers: &HeaderMap) {
        let today = today(headers);
        self.first_day.get_or_init(|| today);
        self.last_day.fetch_max(today, Relaxed);
    }

    pub(super) fn has_day_changed(&self) -> bool {
        self.first_day.get().is_some_and(|&first| first < self.last_day.load(Relaxed))
    }
}

impl Bucket {
    /// See [`Objects::renew`](crate::objects::Objects::renew).
    pub(super) fn renew_object(&self, key: &str) -> Result<bool> {
        let Some(old) = self.find(key)? else { return Ok(false) };
        if old.is_from_today {
            return Ok(true);
        }
        let copy = || {
            let new = self.copy(key, key).and_then(|()| self.find(key));
            new.is_ok_and(|new| new.is_some_and(|new| new.is_from_today && new.len == old.len))
        };
        let mut is_first = false;
        let can_copy = *self.observations.can_copy.get_or_init(|| {
            is_first = true;
            copy()
        });
        Ok(can_copy && (is_first || copy()))
    }

    pub(super) fn find(&self, key: &str) -> Result<Option<Found>> {
        let credentials = self.credentials.current()?;
        let url = self.bucket.head_object(credentials.as_ref(), key).sign(SIGNATURE_LIFE);
        let reply = self.agent.head(url.as_str()).call();
        let headers = reply.as_ref().map(|reply| reply.headers().clone()).unwrap_or_default();
        let exists = self.check_response(key, reply)?.is_some();
        let is_archived = headers.contains_key("x-amz-archive-status")
            || matches!(text(&headers, "x-amz-storage-class"), Some("GLACIER" | "DEEP_ARCHIVE"));
        let len = text(&headers, "content-length").and_then(|len| len.parse().ok());
        let is_from_today = date(&headers, "last-modified").map(day) >= Some(today(&headers));
        Ok((exists && !is_archived && len != Some(0)).then_some(Found { len, is_from_today }))
    }

    /// A copy can fail after its status has been sent, so only another look shows that it worked.
    pub(super) fn copy(&self, from: &str, key: &str) -> Result<()> {
        let url = self.bucket.object_url(from);
        let encoded = &url.path()[self.bucket.base_url().path().len()..];
        let source = format!("/{}/{encoded}", self.bucket.name());
        // S3 refuses a copy onto itself that replaces nothing.
        let headers = [("x-amz-copy-source", &*source), ("x-amz-metadata-directive", "REPLACE")];
        let credentials = self.credentials.current()?;
        let mut action = self.bucket.put_object(credentials.as_ref(), key);
        for (name, value) in headers {
            action.headers_mut().insert(name, value);
        }
        let mut request = self.agent.put(action.sign(SIGNATURE_LIFE).as_str());
        for (name, value) in headers {
            request = request.header(name, value);
        }
        if let Some(body) = self.check_response(key, request.send(&[][..]))? {
            read_up_to(body.into_reader(), 1 << 16)
                .map_err(|cause| self.unreachable(cause.into()))?;
        }
        Ok(())
    }
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn date(headers: &HeaderMap, name: &str) -> Option<SystemTime> {
    httpdate::parse_http_date(text(headers, name)?).ok()
}

/// By the server's clock, if it sends the date.
fn today(headers: &HeaderMap) -> u64 {
    day(date(headers, "date").unwrap_or_else(SystemTime::now))
}

fn day(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs() / (24 * 3600)
}
