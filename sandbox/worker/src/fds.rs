//! The fds that a worker inherits from its supervisor.

use std::fs::File;
use std::io::PipeWriter;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};

use calve_vm::DebugFds;

/// The fds behind a sandbox's devices, and the worker's sockets to its supervisor.
#[derive(Debug)]
pub struct VmFds {
    /// Brings tasks, and takes their results back.
    pub supervisor: UnixStream,
    /// Takes the worker's last message.
    pub exit: UnixStream,
    /// Takes the guest's console and the worker's own log.
    pub console: PipeWriter,
    /// Brings the connections to the guest's agent.
    pub vsock: UnixListener,
    /// Takes the guest's writes to its root disk.
    pub overlay: Option<File>,
    /// Takes a byte when the host has no space for those writes.
    pub disk_full: Option<PipeWriter>,
    /// Carries the frames of the user network.
    pub link: Option<OwnedFd>,
    /// Leads to the file server of each share, in the manifest's order.
    pub shares: Vec<UnixStream>,
    /// Holds the working set to prefetch.
    pub working_set: Option<File>,
    /// Takes the layout of a clone's RAM.
    pub layout: Option<UnixStream>,
    /// For whoever works on the guest's kernel.
    pub debug: DebugFds,
}

impl VmFds {
    pub(crate) fn all(&self) -> Vec<BorrowedFd<'_>> {
        let Self {
            supervisor,
            exit,
            console,
            vsock,
            overlay,
            disk_full,
            link,
            shares,
            working_set,
            layout,
            debug,
        } = self;
        let mut all = vec![supervisor.as_fd(), exit.as_fd(), console.as_fd(), vsock.as_fd()];
        all.extend(overlay.iter().chain(working_set).map(AsFd::as_fd));
        all.extend(disk_full.iter().map(AsFd::as_fd));
        all.extend(link.iter().map(AsFd::as_fd));
        all.extend(shares.iter().chain(layout).map(AsFd::as_fd));
        all.extend(debug.gdb.iter().map(|gdb| gdb.listener.as_fd()));
        all.extend(debug.exit_trace.iter().map(AsFd::as_fd));
        all
    }
}
