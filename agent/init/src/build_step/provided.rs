//! The files that a sandbox provides. No layer holds them, and no step sees another's changes to them.

use std::fs;
use std::path::{Path, PathBuf};

use super::{STATE, remove};
use crate::failure::{Context, Result};

/// Docker mounts its own over these.
const FILES: [&str; 3] = ["etc/hostname", "etc/hosts", "etc/resolv.conf"];
const DIRECTORIES: [&str; 2] = ["lost+found", "run/calve"];

/// `path` starts from the root.
pub(super) fn contains(path: &[u8]) -> bool {
    FILES.iter().chain(&DIRECTORIES).any(|provided| provided.as_bytes() == path)
}

/// Keeps a copy of each file that exists.
pub(super) fn save() -> Result {
    for (path, copy) in paths() {
        if path.is_file() {
            fs::copy(&path, copy).or_cannot("copy", &path)?;
        }
    }
    Ok(())
}

/// Leaves alone those that are as they were, so that `/etc` does not count as changed.
pub(super) fn restore() {
    for (path, copy) in paths() {
        let content = fs::read(&copy).ok();
        let is_file = path.symlink_metadata().is_ok_and(|stat| stat.is_file());
        if is_file && fs::read(&path).ok() == content {
            continue;
        }
        // The step may have removed `/etc` itself.
        if remove(&path).is_ok() && content.is_some() {
            let _ = fs::copy(copy, path);
        }
    }
}

fn paths() -> impl Iterator<Item = (PathBuf, PathBuf)> {
    let copy = |file: &str| Path::new(STATE).join(file.replace('/', "-"));
    FILES.into_iter().map(move |file| (Path::new("/").join(file), copy(file)))
}
