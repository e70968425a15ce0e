//! A supervisor's life, from its owner's first message to the clean-up.

use std::ffi::CString;
use std::io;
use std::os::unix::net::UnixStream;

use calve_home::Registry;
use calve_jailer::cgroup;
use calve_protocol::launch::{Event, LaunchSpec, VERSION};
use calve_protocol::stop::Stop;
use calve_protocol::{During, Error, Result, channel};

use crate::watch::End;
use crate::{setup, successor, watch};

/// Supervises one sandbox, and returns the process's exit status.
///
/// Standard input must be the owner's socket. The process must be fresh, because it forks and
/// closes the fds that it does not know.
#[allow(unsafe_code)]
pub fn main() -> u8 {
    // SAFETY: The process has opened nothing yet.
    let _ = unsafe { calve_jailer::close_all_but(&[]) };
    // A signal from the owner's terminal must not end this process before it has cleaned up.
    let _ = rustix::process::setsid();
    let _ = rustix::process::chdir("/");
    let Ok(mut owner) = rustix::stdio::stdin().try_clone_to_owned().map(UnixStream::from) else {
        return 1;
    };
    let last_event = match supervise(&mut owner) {
        Ok(None) => return 0,
        Ok(Some(stop)) => Event::Stopped(stop),
        Err(error) => Event::Refused(error.into()),
    };
    let _ = channel::send(&owner, &last_event);
    0
}

/// Returns why the sandbox stopped, unless the owner has been told.
fn supervise(owner: &mut UnixStream) -> Result<Option<Stop>> {
    let mut spec = receive_spec(owner)?;
    let takeover = spec.takeover.take();
    if spec.traces_start {
        log::set_max_level(log::LevelFilter::Trace);
    }
    // The worker inherits the name. Linux keeps its first 15 bytes.
    if let Ok(name) = CString::new(format!("calve:{}", spec.name)) {
        let _ = rustix::thread::set_name(&name);
    }
    let registry = Registry::open(&spec.home.to_path_buf())?;
    let mut directory = match &takeover {
        Some(takeover) => successor::open_directory(takeover, registry.path_of(&spec.name))?,
        None => registry.claim(&spec.name)?,
    };
    let is_successor = takeover.is_some();
    // The record lists the cgroups too, but it is gone if the home was deleted.
    let mut cgroups = Vec::new();
    let outcome =
        setup::start(spec, takeover.as_deref(), &registry, &mut directory, owner, &mut cgroups);
    let outcome = outcome.map(|(running, services)| {
        match takeover.and_then(|takeover| successor::await_commit(*takeover, &running, owner)) {
            Some(stop) => End { stop: Some(stop), keeps_logs: true },
            None => watch::until_stopped(running, services, owner),
        }
    });
    let keeps_logs = outcome.as_ref().map_or(is_successor, |end| end.keeps_logs);
    if cgroup::remove(&cgroups).is_ok() && !keeps_logs {
        let _ = directory.remove();
    }
    outcome.map(|end| end.stop)
}

fn receive_spec(owner: &UnixStream) -> Result<LaunchSpec> {
    let library = match channel::receive::<LaunchSpec>(owner) {
        Ok(spec) if spec.version == VERSION => return Ok(spec),
        Ok(spec) => format!("version {}", spec.version),
        Err(error) if error.kind() == io::ErrorKind::InvalidData => "another version".into(),
        Err(error) => return Err(error).during(|| "receive the sandbox's settings and files"),
    };
    Err(Error::Config(format!(
        "the calve program is version {VERSION}, and the library is {library}; install the same \
         version of both"
    )))
}
