//! Cgroups, v1 and v2, for `calve-jailer` and for sandboxes.
//!
//! Both make a [`Plan`], create it, and then join each [`Cgroup`] that it gives. They differ in
//! where the plan comes from. `calve-jailer` is told the path and the files to write, and fails if
//! it cannot follow them. A sandbox has only [`Limits`]: it takes the [`Parents`] that this user
//! can use, and warns of what is missing.

mod flags;
mod host;
mod parents;
mod plan;
mod systemd;
#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

pub(crate) use self::flags::{find_existing, plan_from_flags};
pub(crate) use self::host::Host;
pub use self::parents::{Parents, Shortfall, parent_from_env};
pub(crate) use self::plan::Setting;
pub use self::plan::{Limits, Plan, has_oom_kill, raise_memory_limit, set_cpu_limit};
use crate::error::{During, Error, Result};

/// The child that takes a v2 cgroup's own processes, since a cgroup cannot have both processes and
/// children with limits.
const LEAF: &str = "processes";

/// The two kinds of hierarchy.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CgroupVersion {
    /// Each controller has its own hierarchy.
    V1 = 1,
    /// One hierarchy has all controllers.
    V2 = 2,
}

/// A cgroup in one hierarchy.
#[derive(Clone, Debug, PartialEq)]
pub struct Cgroup {
    /// The kind of its hierarchy.
    pub version: CgroupVersion,
    /// Its directory.
    pub path: PathBuf,
}

impl Cgroup {
    /// Moves this process, which must have one thread, into the cgroup.
    pub fn join(&self) -> Result<()> {
        let file = match self.version {
            // Moving only the calling thread takes no global lock.
            CgroupVersion::V1 => "tasks",
            CgroupVersion::V2 => "cgroup.procs",
        };
        write(&self.path.join(file), "0").map_err(|cause| self.join_error(cause))
    }

    pub(crate) fn join_error(&self, cause: io::Error) -> Error {
        if cause.kind() == ErrorKind::ResourceBusy {
            return Error::CgroupIsNotLeaf { path: self.path.clone() };
        }
        Error::Io { operation: format!("join the cgroup {:?}", self.path), cause }
    }

    fn child(&self, name: impl AsRef<Path>) -> Self {
        Self { version: self.version, path: self.path.join(name) }
    }

    /// Creates the cgroup, unless it exists.
    fn create(&self) -> Result<()> {
        match fs::create_dir(&self.path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            created => created.during(|| format!("create the cgroup {:?}", self.path)),
        }
    }

    /// Lets the children of this v2 cgroup use `controller`.
    fn enable_for_children(&self, controller: &str) -> Result<()> {
        let path = &self.path;
        let subtree_control = path.join("cgroup.subtree_control");
        if file_lists(&subtree_control, controller) {
            return Ok(());
        }
        // The kernel would accept `cpu` or `pids` here, and then let no process into the children.
        if !is_root(path) && read_pids(path).is_ok_and(|pids| !pids.is_empty()) {
            let (path, controller) = (path.clone(), controller.into());
            return Err(Error::CgroupHasProcesses { path, controller });
        }
        write(&subtree_control, &format!("+{controller}"))
            .during(|| format!("enable the controller {controller:?} beneath {path:?}"))
    }

    /// Makes a new cgroup usable under `controller`. Only a v1 cpuset needs that: it starts with no
    /// CPUs and no memory nodes, and takes no process until it has some.
    fn initialize(&self, controller: &str) -> Result<()> {
        if self.version != CgroupVersion::V1 || controller != "cpuset" {
            return Ok(());
        }
        for name in ["cpuset.cpus", "cpuset.mems"] {
            let (own, parents) = (self.path.join(name), self.path.with_file_name(name));
            copy_if_empty(&parents, &own).during(|| format!("copy {parents:?} to {own:?}"))?;
        }
        Ok(())
    }
}

/// Removes these cgroups, and skips those that are gone or that this user cannot remove.
///
/// A VMM whose supervisor was killed takes a moment to exit, so this waits up to 5 seconds for the
/// cgroups to empty, and fails only if one does not.
pub fn remove(cgroups: &[PathBuf]) -> Result<()> {
    let mut retries_left = 1000;
    for path in cgroups {
        loop {
            match fs::remove_dir(path) {
                Err(busy) if busy.kind() == ErrorKind::ResourceBusy && retries_left == 0 => {
                    return Err(busy).during(|| format!("remove the cgroup {path:?}"));
                }
                Err(busy) if busy.kind() == ErrorKind::ResourceBusy => retries_left -= 1,
                _ => break,
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }
    Ok(())
}

/// Whether a v2 cgroup is the root of the whole hierarchy, and not only of a cgroup namespace. Only
/// that root can both hold processes and limit its children.
fn is_root(cgroup: &Path) -> bool {
    !cgroup.join("cgroup.type").exists()
}

/// The pids in a cgroup, one to a line.
fn read_pids(cgroup: &Path) -> io::Result<String> {
    fs::read_to_string(cgroup.join("cgroup.procs"))
}

fn file_lists(file: &Path, word: &str) -> bool {
    fs::read_to_string(file).is_ok_and(|text| text.split_whitespace().any(|listed| listed == word))
}

fn copy_if_empty(from: &Path, to: &Path) -> io::Result<()> {
    if fs::read_to_string(to)?.trim().is_empty() {
        write(to, &fs::read_to_string(from)?)?;
    }
    Ok(())
}

/// Unlike `fs::write`, this reports a file that the kernel lacks as not found.
fn write(file: &Path, value: &str) -> io::Result<()> {
    File::options().write(true).open(file)?.write_all(value.as_bytes())
}
