//! The connection between a sandbox's owner and its supervisor.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::sync::Arc;
use std::time::Duration;

use calve_protocol::stop::{Stop, StopReason};
use rustix::net::SendFlags;

use crate::stop_watcher::StopMessage;

/// The supervisor removes its sandbox when this socket closes.
#[derive(Debug)]
pub(crate) struct Owner {
    pub(crate) socket: Arc<UnixStream>,
    pub(crate) stop_message: Arc<StopMessage>,
    /// `None` if it is a pool's child, and not this process's.
    supervisor: Option<Child>,
    has_let_go: bool,
}

impl Owner {
    pub(crate) fn new(socket: UnixStream, supervisor: Option<Child>) -> Self {
        let socket = Arc::new(socket);
        Self { stop_message: StopMessage::on(&socket), socket, supervisor, has_let_go: false }
    }

    /// Stops a sandbox that did not start, and returns why it did not.
    pub(crate) fn give_up(&self) -> Stop {
        if !self.stop_message.arrives_within(Duration::from_secs(1)) {
            self.ask_to_stop();
        }
        self.stop_message.wait()
    }

    pub(crate) fn ask_to_stop(&self) {
        let _ = self.socket.shutdown(Shutdown::Write);
    }

    /// Stops the sandbox, and returns whether the supervisor is known to have freed its name.
    pub(crate) fn stop(&mut self) -> bool {
        if std::mem::replace(&mut self.has_let_go, true) {
            return true;
        }
        // The byte tells a clone that has done its work from one whose owner was killed.
        let _ = rustix::net::send(&*self.socket, &[0], SendFlags::NOSIGNAL);
        self.ask_to_stop();
        if self.stop_message.wait().reason != StopReason::SupervisorKilled {
            return true;
        }
        let exited = self.supervisor.take().and_then(|mut supervisor| supervisor.wait().ok());
        exited.is_some_and(|status| status.success())
    }

    /// Lets the sandbox run on, because it is detached or has another owner.
    pub(crate) fn release(mut self) {
        self.has_let_go = true;
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.stop();
        // It is this process's child, so something has to wait for it.
        if let Some(mut supervisor) = self.supervisor.take() {
            let reap = move || supervisor.wait();
            let _ = std::thread::Builder::new().stack_size(64 << 10).spawn(reap);
        }
    }
}
