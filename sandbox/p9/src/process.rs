//! Turns a freshly forked process into a confined file server.

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use calve_devices::virtio::share::relay::{self, Message};
use calve_protocol::manifest::Share;
use rustix::process::{self, Pid, Resource, Rlimit, Signal};

use super::confine;
use super::error::{During, StartError};
use super::files::{Files, Limits};
use super::server::Server;
use super::tree::Tree;

const MAX_FDS: u64 = 65536;
const MAX_IDLE_NODES: usize = 1024;
/// For the server's own use, and for the files that one request touches.
const RESERVED_FDS: usize = 16;

/// Serves a share until `socket` closes, in a process that `supervisor` has just forked. `root`
/// comes from [`open_root`](crate::open_root), and for a file is its directory. A server that
/// cannot confine itself answers its device's first message with the reason, and exits.
#[allow(unsafe_code)]
pub fn run(share: &Share, root: OwnedFd, socket: &UnixStream, supervisor: Pid) -> ! {
    let _ = match start(share, root, socket, supervisor) {
        Ok(mut server) => server.serve(socket),
        Err(error) => Message::receive(socket)
            .and_then(|_| Message::new(relay::FAILED, error.to_string().as_bytes()).send(socket)),
    };
    // SAFETY: It takes no pointer. Any other way out would run the supervisor's clean-up.
    unsafe { libc::_exit(0) }
}

#[allow(unsafe_code)]
fn start(
    share: &Share,
    root: OwnedFd,
    socket: &UnixStream,
    supervisor: Pid,
) -> Result<Server, StartError> {
    rustix::thread::set_name(c"calve-share").during("name the file server's process")?;
    // The supervisor's standard input is its owner's socket, and its output goes nowhere.
    rustix::stdio::dup2_stdin(rustix::stdio::stdout()).during("replace the standard input")?;
    rustix::stdio::dup2_stderr(rustix::stdio::stdout()).during("replace the standard error")?;
    // SAFETY: This process uses only those two, and exits without returning to the others' owners.
    unsafe { calve_jailer::close_all_but(&[root.as_raw_fd(), socket.as_raw_fd()]) }?;
    let limits = set_limits().during("set the file server's resource limits")?;
    let host = share.host.to_path_buf();
    let only_file = share.is_file.then(|| host.file_name().unwrap_or_default());
    let roots = confine::enter(root, only_file, share.is_read_only)?;
    // A change of credentials clears this setting, so it comes after the confinement.
    process::set_parent_process_death_signal(Some(Signal::KILL))
        .during("tie the file server to its supervisor")?;
    if process::getppid() != Some(supervisor) {
        return Err(StartError::SupervisorExited);
    }
    let mut files = Tree::new(roots.share, roots.proc_fds, share.is_read_only)
        .and_then(|tree| Files::new(tree, limits))
        .during("read the shared directory's attributes")?;
    files.is_one_file = share.is_file;
    confine::install_seccomp_filter()?;
    Ok(Server::new(files, share.is_host_tools()))
}

fn set_limits() -> rustix::io::Result<Limits> {
    let fds = process::getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX).min(MAX_FDS);
    for (resource, limit) in [(Resource::Nofile, fds), (Resource::Core, 0)] {
        process::setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) })?;
    }
    let fds = (fds as usize).saturating_sub(RESERVED_FDS);
    let idle_nodes = (fds / 8).clamp(2, MAX_IDLE_NODES);
    // An open file takes a second fd for its node.
    Ok(Limits { open_files: fds.saturating_sub(idle_nodes) / 2, idle_nodes })
}
