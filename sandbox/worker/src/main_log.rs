//! Relays a detached sandbox's main process to its supervisor, as plain bytes.

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use calve_agent::{Agent, Event, ExitCause};
use calve_protocol::stop::exit_code;
use calve_protocol::{During, Fd, Result};

use crate::agent;

/// The thread that relays it.
pub(crate) struct MainLog {
    connection: Arc<UnixStream>,
    thread: JoinHandle<Option<()>>,
}

impl MainLog {
    pub(crate) fn start(supervisor: &UnixStream, output: Fd, exit_code: Fd) -> Result<Self> {
        let connection = Arc::new(agent::connect(supervisor).during(|| "connect to the guest")?);
        let shared = connection.clone();
        let agent = Agent::new(move || shared.try_clone());
        let thread = thread::Builder::new()
            .name("log".into())
            .spawn(move || relay(&agent, &output, &exit_code))
            .during(|| "start a thread")?;
        Ok(Self { connection, thread })
    }

    /// Whether it still has its connection to the agent.
    pub(crate) fn is_attached(&self) -> bool {
        !self.thread.is_finished()
    }

    /// Relays what the guest had sent before it ended.
    pub(crate) fn finish(self) {
        let _ = self.connection.shutdown(Shutdown::Read);
        let _ = self.thread.join();
    }
}

/// It returns `None` if there is no main process, or if the guest or the supervisor has gone.
fn relay(agent: &Agent, output: &Fd, code: &Fd) -> Option<()> {
    let mut main = agent.attach(None).ok()??;
    loop {
        match main.next(None).ok()? {
            Event::Stdout(bytes) | Event::Stderr(bytes) => output.file().write_all(&bytes).ok()?,
            Event::Exit(status) => {
                let byte = exit_code(ExitStatus::from_raw(status)) as u8;
                let ran_out_of_memory = main.exit_cause() == Some(ExitCause::OutOfMemory);
                return code.file().write_all(&[byte, ran_out_of_memory.into()]).ok();
            }
        }
    }
}
