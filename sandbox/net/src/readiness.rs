//! Lets a task wait for an fd that tokio has no type for.

use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub(crate) type Watched = AsyncFd<Rc<OwnedFd>>;

#[allow(unsafe_code)]
pub(crate) fn watch(fd: impl Into<Rc<OwnedFd>>, interest: Interest) -> io::Result<Watched> {
    // SAFETY: The value owns the fd, and so keeps it open.
    Ok(unsafe { AsyncFd::register_with_interest(fd.into(), interest) }?)
}
