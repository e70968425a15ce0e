//! Where sandboxes and caches are kept.

use std::path::{Path, PathBuf};

use calve_home::{GroupLock, Registry, Turn, host};
use calve_protocol::group::{MAX_NAME_LEN, is_plain_name};

use crate::error::{During, Error, Result, from_protocol};
use crate::info::Info;

/// The directories in which sandboxes, converted images and downloaded snapshots are kept.
#[derive(Clone, Debug)]
pub struct Home {
    pub(crate) state: PathBuf,
    pub(crate) cache: PathBuf,
    pub(crate) program: Option<PathBuf>,
}

impl Home {
    /// A home that keeps everything in one directory.
    pub fn at(directory: impl AsRef<Path>) -> Result<Self> {
        let directory = directory.as_ref();
        let state = std::path::absolute(directory).during(|| format!("resolve {directory:?}"))?;
        Ok(Self { cache: state.clone(), state, program: None })
    }

    /// `$CALVE_HOME`, or else `calve` in XDG's directories for state and for caches.
    pub fn from_env() -> Result<Self> {
        let directories = calve_home::state_from_env().zip(calve_home::cache_from_env());
        let (state, cache) = directories.ok_or_else(|| {
            Error::Config("there is no place to keep sandboxes; set HOME or CALVE_HOME".into())
        })?;
        Ok(Self { state: Self::at(state)?.state, cache: Self::at(cache)?.cache, program: None })
    }

    /// Runs this `calve` to resume, roll back or boot its sandboxes, and for a builder that names no
    /// [program](crate::Builder::program) of its own.
    #[must_use]
    pub fn program(self, path: impl AsRef<Path>) -> Self {
        Self { program: Some(path.as_ref().into()), ..self }
    }

    /// The directory that holds its sandboxes. Its layout may change in any release.
    pub fn directory(&self) -> &Path {
        &self.state
    }

    pub(crate) fn find_program(&self) -> PathBuf {
        if let Some(program) = &self.program {
            return program.clone();
        }
        if let Some(program) = std::env::var_os("CALVE_PROGRAM") {
            return program.into();
        }
        let beside = std::env::current_exe().map(|own| own.with_file_name("calve"));
        beside.ok().filter(|path| path.is_file()).unwrap_or_else(|| "calve".into())
    }

    /// Every sandbox of this host, oldest first. This also clears away what killed processes left
    /// behind.
    pub fn list(&self) -> Result<Vec<Info>> {
        let records = self.registry()?.list().map_err(from_protocol)?;
        let mut all: Vec<_> = records.into_iter().map(Info::of).collect();
        all.sort_by_key(|info| info.started);
        Ok(all)
    }

    /// Waits until the sandboxes that have been removed hold no more of the host's memory, files or
    /// cgroups. Call it before deleting or unmounting the home or a snapshot's file system, and
    /// before this process's exit ends a container.
    pub fn wait_for_teardown(&self) -> Result<()> {
        self.registry()?.await_teardowns().map_err(from_protocol)
    }

    /// The directory that caches the snapshots which this host has fetched from stores. Its layout
    /// may change in any release.
    pub fn snapshot_cache(&self) -> PathBuf {
        self.cache_of("snapshots")
    }

    /// The directory of a cache. Its locks and sockets work within one host, so on a file system
    /// that hosts can share, each has its own.
    pub(crate) fn cache_of(&self, kind: &str) -> PathBuf {
        let cache = self.cache.join(kind);
        if host::may_be_shared(&cache) { cache.join(host::cache_name()) } else { cache }
    }

    pub(crate) fn registry(&self) -> Result<Registry> {
        Registry::open(&self.state).map_err(from_protocol)
    }

    pub(crate) fn take_turn(&self, group: &str, turn: Turn) -> Result<GroupLock> {
        GroupLock::take(&self.state, group, turn).map_err(from_protocol)
    }
}

/// A name becomes a directory and a hostname.
pub(crate) fn check_name(name: &str) -> Result<()> {
    check_name_of("sandbox", name)
}

/// A group's name begins those of the members of its copy.
pub(crate) fn check_group_name(name: &str) -> Result<()> {
    // Whoever types Docker's `--network none` wants no neighbors, and would get some.
    if ["none", "host", "bridge", "user", "tap"].contains(&name) {
        return Err(Error::Config(format!(
            "{name:?} is a kind of network and cannot name a group; give --net none, --net user or \
             --net tap"
        )));
    }
    check_name_of("group", name)
}

fn check_name_of(kind: &str, name: &str) -> Result<()> {
    if is_plain_name(name) {
        return Ok(());
    }
    Err(Error::Config(format!(
        "a {kind}'s name has up to {MAX_NAME_LEN} letters, digits and `-_.`, and begins with a letter or a digit; \
         {name:?} does not"
    )))
}
