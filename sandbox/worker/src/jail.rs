//! The two steps by which a VMM jails itself. Between them it can still create a tap.

use std::os::unix::net::UnixStream;

use calve_jailer::{Jail, Root};
use calve_protocol::worker::{INNER_ID, JailUser, NeedsIdMap};
use calve_protocol::{During, Error, Result, channel};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// More than the connections of vsock and of the published ports can take.
const MAX_OPEN_FILES: u64 = 4096;

/// Leaves the host's network. It returns the uid and gid to take in the jail, if the process gets
/// its own. `parent` leads to the process outside, which maps subordinate ids.
pub fn unshare(user: JailUser, parent: &UnixStream) -> Result<Option<u32>> {
    let id = enter_user_namespace(user, parent).map_err(no_jail)?;
    calve_jailer::unshare_network().map_err(no_jail)?;
    Ok(id)
}

/// Enters an empty root, and gives up every privilege.
pub fn enter(id: Option<u32>) -> Result<()> {
    let limits = vec![(Resource::Nofile, open_files())];
    Jail { root: Root::Empty, ids: id.map(|id| (id, id)), limits }.enter().map_err(no_jail)
}

/// Gives a VMM that has no jail as many fds as a jailed one.
pub(crate) fn allow_open_files() {
    let limit = Rlimit { current: Some(open_files()), ..getrlimit(Resource::Nofile) };
    let _ = setrlimit(Resource::Nofile, limit);
}

fn open_files() -> u64 {
    getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX).min(MAX_OPEN_FILES)
}

/// Anyone but root needs a user namespace for the right to build a jail.
fn enter_user_namespace(user: JailUser, parent: &UnixStream) -> Result<Option<u32>> {
    match user {
        JailUser::Allocated(id) => Ok(Some(id)),
        JailUser::Caller => {
            calve_jailer::unshare_user()?;
            Ok(None)
        }
        JailUser::Subordinate => {
            calve_jailer::unshare_user()?;
            let is_mapped: bool = channel::send(parent, &NeedsIdMap)
                .and_then(|()| channel::receive(parent))
                .during(|| "get a subordinate id")?;
            Ok(is_mapped.then_some(INNER_ID))
        }
    }
}

fn no_jail(error: impl Into<Error>) -> Error {
    Error::NoJail(Box::new(error.into()))
}
