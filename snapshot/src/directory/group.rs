//! A group's snapshot: one directory with a manifest, and a snapshot directory for each member.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::names::{GROUP_MANIFEST, MEMBERS, member_of};
use super::{dependents, writer};
use crate::error::{During, Result};
use crate::partial::Partial;

/// Whether `path` is a group's snapshot.
pub fn is_group(path: &Path) -> bool {
    path.join(GROUP_MANIFEST).symlink_metadata().is_ok()
}

/// A group's snapshot that is being written. Dropping it removes it.
#[derive(Debug)]
pub struct GroupWriter(Partial);

impl GroupWriter {
    /// Starts one that will be at `path`, where there is nothing yet, an empty directory or an older
    /// snapshot.
    pub fn create(path: &Path) -> Result<Self> {
        let writer = Self(Partial::directory(path, check_replaceable)?);
        writer.check_orphans_no_diff()?;
        let members = DirBuilder::new().mode(0o700).create(writer.0.path.join(MEMBERS));
        members.during(|| writer.writing()).map(|()| writer)
    }

    /// The absolute path at which a member's snapshot has to be published.
    pub fn member(&self, name: &str) -> PathBuf {
        member_of(&self.0.path, name)
    }

    /// Adds the manifest, and gives the whole its name. If that fails, an older snapshot stays.
    pub fn publish(self, manifest: &[u8]) -> Result<()> {
        let complete = || {
            let path = self.0.path.join(GROUP_MANIFEST);
            let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
            file.write_all(manifest)?;
            file.sync_all()?;
            check_replaceable(&self.0.target)
        };
        complete().during(|| self.writing())?;
        self.check_orphans_no_diff()?;
        self.0.publish()
    }

    /// Refuses to replace the parent of a diff.
    fn check_orphans_no_diff(&self) -> Result<()> {
        let members = fs::read_dir(self.0.target.join(MEMBERS)).into_iter().flatten().flatten();
        for path in members.map(|entry| entry.path()).chain([self.0.target.clone()]) {
            if let Some(id) = dependents::id_at(&path)? {
                dependents::check_has_none(&path, id)?;
            }
        }
        Ok(())
    }

    fn writing(&self) -> String {
        format!("write {:?}", self.0.target)
    }
}

/// Replacing a directory deletes what it held, so it must hold snapshots and nothing else.
fn check_replaceable(path: &Path) -> io::Result<()> {
    if !is_group(path) || !path.join(MEMBERS).is_dir() {
        return writer::check_replaceable(path);
    }
    let foreign = |name| {
        let cause = format!("it holds {name:?}, which is no part of a calve snapshot");
        io::Error::new(ErrorKind::DirectoryNotEmpty, cause)
    };
    for entry in fs::read_dir(path)? {
        let (name, kind) = entry.and_then(|entry| Ok((entry.file_name(), entry.file_type()?)))?;
        if !(name == GROUP_MANIFEST && kind.is_file() || name == MEMBERS && kind.is_dir()) {
            return Err(foreign(name));
        }
    }
    for entry in fs::read_dir(path.join(MEMBERS))? {
        let entry = entry?;
        if !entry.file_type()?.is_dir() {
            return Err(foreign(entry.file_name()));
        }
        writer::check_replaceable(&entry.path())?;
    }
    Ok(())
}
