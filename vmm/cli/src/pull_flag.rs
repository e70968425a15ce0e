//! The values of `--pull`, for the commands that use images.

use calve_sandbox::Pull;

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum PullWhen {
    /// Ask the registry, and download the layers that have changed
    Always,
    /// Only if this host has no image of that name
    Missing,
    /// Fail if this host has no image of that name
    Never,
}

impl From<PullWhen> for Pull {
    fn from(when: PullWhen) -> Self {
        match when {
            PullWhen::Always => Self::Always,
            PullWhen::Missing => Self::Missing,
            PullWhen::Never => Self::Never,
        }
    }
}
