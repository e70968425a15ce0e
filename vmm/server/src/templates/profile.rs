//! What all of a template's sandboxes have in common, found once by looking at one of them.

use std::time::Duration;

use calve_sandbox::{FileKind, Sandbox};
use serde::{Deserialize, Serialize};

use super::accounts::{DEFAULT_USER, add_account, find_home};
use crate::fault::{Kind, Result};

const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Profile {
    pub(crate) vcpus: u8,
    pub(crate) memory_mib: u64,
    pub(crate) disk_mib: u64,
    pub(crate) has_network: bool,
    /// The account of a request that names none, and its home.
    pub(crate) user: String,
    pub(crate) home: String,
    /// Where commands start, if that is not their account's home.
    pub(crate) workdir: Option<String>,
}

impl Profile {
    /// It gives the sandbox the account `user` if it lacks that, and returns whether it did.
    pub(crate) fn of(sandbox: &Sandbox, has_network: bool) -> Result<(Self, bool)> {
        let (info, defaults) = (sandbox.info(), sandbox.defaults());
        let mut profile = Self {
            vcpus: info.vcpus,
            memory_mib: info.memory_mib,
            disk_mib: 0,
            has_network,
            user: "root".into(),
            home: "/".into(),
            workdir: defaults.current_dir.map(|path| path.to_string_lossy().into_owned()),
        };
        let home = match find_home(sandbox, DEFAULT_USER) {
            // The probe guest has no files, and so no accounts.
            Err(fault) if fault.kind == Kind::Unsupported => return Ok((profile, false)),
            found => found?,
        };
        let has_account = home.is_some_and(|home| is_directory(sandbox, &home));
        let is_added =
            !has_account && add_account(sandbox).inspect_err(|fault| log::warn!("{fault}")).is_ok();
        let fallback = if has_account || is_added { DEFAULT_USER } else { "root" };
        profile.user = defaults.user.unwrap_or_else(|| fallback.into());
        let home = find_home(sandbox, profile.user.split(':').next().unwrap_or_default())?;
        profile.home = home.filter(|home| is_directory(sandbox, home)).unwrap_or(profile.home);
        profile.disk_mib = sandbox.guest_usage(Some(TIMEOUT))?.disk_total_bytes >> 20;
        Ok((profile, is_added))
    }
}

fn is_directory(sandbox: &Sandbox, path: &str) -> bool {
    let found = sandbox.files().owner("root").stat(path);
    found.is_ok_and(|it| it.resolved_kind.unwrap_or(it.kind) == FileKind::Directory)
}
