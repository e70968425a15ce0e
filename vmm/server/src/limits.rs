//! Counts what is in use, and how fast requests come.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use calve_protocol::lock;

use crate::fault::{Kind, Result};

/// An amount that can be lent out.
#[derive(Clone, Debug)]
pub(crate) struct Quota {
    limit: u64,
    used: Arc<AtomicU64>,
}

/// A part of a quota, which goes back when this is dropped.
#[derive(Debug)]
pub(crate) struct Lease {
    amount: u64,
    used: Arc<AtomicU64>,
}

impl Quota {
    pub(crate) fn new(limit: u64) -> Self {
        Self { limit, used: Arc::default() }
    }

    pub(crate) fn limit(&self) -> u64 {
        self.limit
    }

    pub(crate) fn used(&self) -> u64 {
        self.used.load(Ordering::Relaxed)
    }

    pub(crate) fn take(&self, amount: u64) -> Option<Lease> {
        let add = |used: u64| used.checked_add(amount).filter(|&total| total <= self.limit);
        self.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).ok()?;
        Some(Lease { amount, used: self.used.clone() })
    }

    /// For what exists already, even if the limit has been lowered since.
    pub(crate) fn take_anyway(&self, amount: u64) -> Lease {
        self.used.fetch_add(amount, Ordering::Relaxed);
        Lease { amount, used: self.used.clone() }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.used.fetch_sub(self.amount, Ordering::Relaxed);
    }
}

/// Bounds one kind of a sandbox's requests, by their rate and by how many are under way.
#[derive(Debug)]
pub(crate) struct Admission {
    rate: Rate,
    under_way: Quota,
}

impl Admission {
    const MAX_REQUESTS: u64 = 256;

    pub(crate) fn new(per_second: u32) -> Self {
        Self { rate: Rate::new(per_second), under_way: Quota::new(Self::MAX_REQUESTS) }
    }

    /// Counts a request for as long as the result lives.
    pub(crate) fn admit(&self) -> Result<Lease> {
        self.rate.admit()?;
        self.under_way.take(1).ok_or_else(|| {
            let limit = Self::MAX_REQUESTS;
            Kind::TooFast.because(format!("the sandbox has {limit} such requests under way"))
        })
    }
}

/// A token bucket that holds one second's requests.
#[derive(Debug)]
pub(crate) struct Rate {
    per_second: u32,
    /// How many tokens it had, and when.
    bucket: Mutex<(f64, Instant)>,
}

impl Rate {
    pub(crate) fn new(per_second: u32) -> Self {
        Self { per_second, bucket: Mutex::new((per_second.into(), Instant::now())) }
    }

    pub(crate) fn admit(&self) -> Result<()> {
        let (mut bucket, rate) = (lock(&self.bucket), f64::from(self.per_second));
        let now = Instant::now();
        let tokens = (bucket.0 + (now - bucket.1).as_secs_f64() * rate).min(rate);
        if tokens < 1.0 {
            let message = format!("the limit is {rate} requests a second (--max-rate)");
            return Err(Kind::TooFast.because(message));
        }
        *bucket = (tokens - 1.0, now);
        Ok(())
    }
}
