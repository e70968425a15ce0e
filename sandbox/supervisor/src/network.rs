//! The network process, as its supervisor sees it.

use std::io::{self, PipeReader};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::Duration;

use calve_net::NetSpec;
use calve_protocol::control::Reply;
use calve_protocol::network::NetRequest;
use calve_protocol::{During, Error, Result, channel, lock};
use rustix::io::retry_on_intr;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};

/// A guest may have taken the process over, so it cannot be waited for without end.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
/// How many bytes of frames may be on their way in each direction. The host may allow fewer.
const LINK_BUFFER_LEN: usize = 1 << 20;

/// A running network process. Dropping it kills it.
pub(crate) struct NetworkProcess {
    pidfd: OwnedFd,
    control: Mutex<UnixStream>,
    /// Brings the lines of its log of denials.
    pub(crate) denials: PipeReader,
}

impl NetworkProcess {
    /// Forks it, and does not wait for it. `control` and `denials` are the other ends of those
    /// in `spec`. This process must have one thread.
    pub(crate) fn fork(
        mut spec: NetSpec,
        control: UnixStream,
        denials: PipeReader,
    ) -> Result<Self> {
        control.set_read_timeout(Some(ANSWER_TIMEOUT)).during(|| "set a socket's timeout")?;
        let Some(pid) = calve_jailer::fork(false, &mut spec.cgroups)? else { spec.run() };
        let pid = Pid::from_raw(pid as i32).expect("a child's pid is positive");
        let pidfd = process::pidfd_open(pid, PidfdFlags::empty());
        let pidfd = pidfd.during(|| "watch the network process")?;
        Ok(Self { pidfd, control: control.into(), denials })
    }

    /// It becomes readable when the process has exited.
    pub(crate) fn pidfd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }

    /// Whether it has exited for another reason than the end of its VM.
    pub(crate) fn has_failed(&self) -> bool {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT | WaitIdOptions::NOHANG;
        let status = process::waitid(WaitId::PidFd(self.pidfd()), options).ok().flatten();
        status.is_some_and(|status| status.exit_status() != Some(0))
    }

    /// Sends a request, and waits for its answer.
    pub(crate) fn ask(&self, request: &NetRequest) -> Result<()> {
        let control = lock(&self.control);
        let reply = channel::send(&control, request).and_then(|()| channel::receive(&control));
        // A late answer would be taken for the next request's, and the old rules would stay.
        let reply: Reply<()> =
            reply.inspect_err(|_| self.kill()).during(|| "reach the sandbox's network process")?;
        reply.map_err(Error::Worker)
    }

    /// Ends it for good, without waiting for the kernel to close its sockets.
    pub(crate) fn kill(&self) {
        let _ = process::pidfd_send_signal(&self.pidfd, Signal::KILL);
    }

    /// Returns once it has gone, and its sockets with it.
    pub(crate) fn end(&self) {
        self.kill();
        let _ =
            retry_on_intr(|| process::waitid(WaitId::PidFd(self.pidfd()), WaitIdOptions::EXITED));
    }
}

impl Drop for NetworkProcess {
    fn drop(&mut self) {
        self.end();
    }
}

/// The two ends of the socket that carries a guest's frames.
pub(crate) fn create_link() -> io::Result<(OwnedFd, OwnedFd)> {
    let (kind, flags) = (SocketType::SEQPACKET, SocketFlags::CLOEXEC);
    let ends = rustix::net::socketpair(AddressFamily::UNIX, kind, flags, None)?;
    for end in [&ends.0, &ends.1] {
        sockopt::set_socket_send_buffer_size(end, LINK_BUFFER_LEN)?;
    }
    Ok(ends)
}
