//! What a sandbox remembers of its builder, for when it is resumed, rolled back or booted again.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::text::Text;

/// The stored form of those of `calve_sandbox::Builder`'s settings. Fields are only ever added.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct Relaunch {
    pub is_unjailed: bool,
    /// The value of `CALVE_CGROUP`.
    pub cgroup: Option<String>,
    pub keeps_random_state: bool,
    pub idle_timeout: Option<Duration>,
    pub kernel: Option<Text>,
    pub modules: Option<Text>,
    pub kernel_arguments: Vec<String>,
    /// The names of the baseline's CPU features.
    pub cpu: Option<String>,
}
