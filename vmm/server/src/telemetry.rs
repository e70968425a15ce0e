//! The server's counters, and their text for Prometheus.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Mutex;
use std::time::Duration;

use calve_protocol::lock;

const START_BUCKETS: [f64; 9] = [0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.5, 2.5, f64::INFINITY];

#[derive(Default)]
pub(crate) struct Telemetry {
    requests: Mutex<BTreeMap<(&'static str, u16), u64>>,
    /// The count of each bucket, and the sum.
    starts: Mutex<([u64; START_BUCKETS.len()], f64)>,
}

/// A page in Prometheus's text format.
#[derive(Default)]
pub(crate) struct Exposition(pub(crate) String);

impl Exposition {
    /// Each sample is what follows the name, such as its labels, and a value.
    pub(crate) fn add(
        &mut self,
        name: &str,
        kind: &str,
        help: &str,
        samples: impl IntoIterator<Item = (impl Display, impl Display)>,
    ) {
        self.0 += &format!("# HELP calve_{name} {help}\n# TYPE calve_{name} {kind}\n");
        for (suffix, value) in samples {
            self.0 += &format!("calve_{name}{suffix} {value}\n");
        }
    }

    pub(crate) fn gauge(&mut self, name: &str, help: &str, value: u64) {
        self.add(name, "gauge", help, [("", value)]);
    }
}

impl Telemetry {
    pub(crate) fn count_request(&self, service: &'static str, status: u16) {
        *lock(&self.requests).entry((service, status)).or_default() += 1;
    }

    pub(crate) fn count_start(&self, took: Duration) {
        let (counts, sum) = &mut *lock(&self.starts);
        for (count, bound) in counts.iter_mut().zip(START_BUCKETS) {
            *count += u64::from(took.as_secs_f64() <= bound);
        }
        *sum += took.as_secs_f64();
    }

    pub(crate) fn add_to(&self, page: &mut Exposition) {
        let requests =
            lock(&self.requests).clone().into_iter().map(|((service, status), count)| {
                (format!("{{service=\"{service}\",status=\"{status}\"}}"), count)
            });
        page.add("requests_total", "counter", "Requests that were answered.", requests);

        let (counts, sum) = *lock(&self.starts);
        let mut samples = Vec::new();
        for (count, bound) in counts.into_iter().zip(START_BUCKETS) {
            let bound = if bound.is_finite() { bound.to_string() } else { "+Inf".into() };
            samples.push((format!("_bucket{{le=\"{bound}\"}}"), count as f64));
        }
        samples.extend([("_sum".into(), sum), ("_count".into(), counts[counts.len() - 1] as f64)]);
        page.add("create_seconds", "histogram", "The time to create a sandbox.", samples);
    }
}
