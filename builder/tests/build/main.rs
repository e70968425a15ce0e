//! Builds that have no RUN, and so need no guest. `tests/linux/builds.rs` has the rest.

mod caching;
mod configuration;
mod copies;
mod project;
