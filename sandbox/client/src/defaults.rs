//! What a sandbox's commands get unless they say otherwise.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::Sandbox;

/// The settings that a sandbox's commands have from its image, its snapshot and its builder.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CommandDefaults {
    /// The user that they run as, unless that is root by default.
    pub user: Option<String>,
    /// The directory in which they start, unless that is `/` by default.
    pub current_dir: Option<PathBuf>,
    /// Their variables. The last value of a name counts.
    pub env: Vec<(OsString, OsString)>,
}

impl Sandbox {
    /// What its commands get unless they say otherwise.
    pub fn defaults(&self) -> CommandDefaults {
        let stored = &self.connection.record.defaults;
        let env =
            stored.env.iter().map(|(name, value)| (name.to_os_string(), value.to_os_string()));
        CommandDefaults {
            user: stored.user.clone(),
            current_dir: stored.workdir.as_ref().map(|directory| directory.to_path_buf()),
            env: env.collect(),
        }
    }
}
