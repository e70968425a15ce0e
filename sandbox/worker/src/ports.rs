//! Relays the connections to published ports, and the library's streams, to the guest's agent.
//!
//! That takes a thread, which starts with the first of them.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use calve_agent::{Agent, MAX_STREAMS, Relay, refuse, turn_away};
use calve_protocol::ports::Listener;
use calve_protocol::usage::Traffic;
use calve_protocol::worker::Event;
use calve_protocol::{During, Fd, Result, lock};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;

use crate::agent;

/// How many connections a listener gives before the others and the open ones have their turn.
const ACCEPTS_AT_ONCE: usize = 32;
/// How long connections stay in their backlogs after this process has run out of fds or memory.
const SHORTAGE_PAUSE: Duration = Duration::from_millis(50);

/// The main loop's handle to the thread.
pub(crate) struct Ports {
    thread: Option<(Sender<Command>, Arc<Shared>)>,
    rate: Option<u64>,
}

struct Shared {
    /// An eventfd that says that a command has been sent.
    wake: OwnedFd,
    is_linked: AtomicBool,
    /// The streams that the thread has not taken yet.
    queued_streams: AtomicUsize,
    to_guest: AtomicU64,
    from_guest: AtomicU64,
}

enum Command {
    /// A fresh connection to the guest's agent.
    Link(UnixStream),
    Listen(Vec<Listener>),
    Connect(OwnedFd, u16),
    LimitRate(Option<u64>),
}

impl Ports {
    /// `rate` is the most bytes a second in each direction.
    pub(crate) fn new(rate: Option<u64>) -> Self {
        Self { thread: None, rate }
    }

    /// Serves these in place of any others. Connections that are open go on.
    pub(crate) fn listen(&mut self, all: Vec<Listener>, supervisor: &UnixStream) -> Result<Event> {
        if !all.is_empty() {
            self.link(supervisor).during(|| "relay the sandbox's ports")?;
        }
        self.send(Command::Listen(all));
        Ok(Event::Done)
    }

    pub(crate) fn connect(
        &mut self,
        socket: Fd,
        port: u16,
        supervisor: &UnixStream,
    ) -> Result<Event> {
        let socket = self.link(supervisor).and_then(|()| socket.into_file());
        let socket = socket.during(|| "relay a stream to the guest")?.into();
        // While the thread waits for a guest that hangs, streams must not use up the VMM's fds.
        let reserve = |count| (count < MAX_STREAMS).then_some(count + 1);
        match &self.thread {
            Some((_, shared))
                if shared.queued_streams.fetch_update(Relaxed, Relaxed, reserve).is_ok() =>
            {
                self.send(Command::Connect(socket, port));
            }
            _ => refuse(socket, Errno::MFILE.raw_os_error().cast_unsigned()),
        }
        Ok(Event::Done)
    }

    pub(crate) fn limit_rate(&mut self, rate: Option<u64>) {
        if std::mem::replace(&mut self.rate, rate) != rate {
            self.send(Command::LimitRate(rate));
        }
    }

    /// Whether it has a connection to the agent.
    pub(crate) fn is_linked(&self) -> bool {
        self.thread.as_ref().is_some_and(|(_, shared)| shared.is_linked.load(Relaxed))
    }

    /// Counts what it has relayed as the network's traffic.
    pub(crate) fn add_to(&self, mut traffic: Traffic) -> Traffic {
        if let Some((_, shared)) = &self.thread {
            traffic.received_bytes += shared.to_guest.load(Relaxed);
            traffic.sent_bytes += shared.from_guest.load(Relaxed);
        }
        traffic
    }

    fn link(&mut self, supervisor: &UnixStream) -> io::Result<()> {
        if self.is_linked() {
            return Ok(());
        }
        let connection = agent::connect(supervisor)?;
        let (_, shared) = match &self.thread {
            Some(thread) => thread,
            None => self.thread.insert(spawn(self.rate)?),
        };
        shared.is_linked.store(true, Relaxed);
        self.send(Command::Link(connection));
        Ok(())
    }

    fn send(&self, command: Command) {
        if let Some((commands, shared)) = &self.thread {
            let _ = commands.send(command);
            let _ = rustix::io::write(&shared.wake, &1_u64.to_ne_bytes());
        }
    }
}

fn spawn(rate: Option<u64>) -> io::Result<(Sender<Command>, Arc<Shared>)> {
    let shared = Arc::new(Shared {
        wake: eventfd(0, EventfdFlags::CLOEXEC)?,
        is_linked: false.into(),
        queued_streams: 0.into(),
        to_guest: 0.into(),
        from_guest: 0.into(),
    });
    let ((sender, commands), own) = (mpsc::channel(), shared.clone());
    let run = move || {
        let (relay, listeners) = (Err(Errno::NOTCONN), Vec::new());
        let (pace, accepts_from) = (Pace::new(rate), Instant::now());
        Server { shared: own, commands, relay, listeners, pace, accepts_from }.run();
    };
    thread::Builder::new().name("ports".into()).spawn(run)?;
    Ok((sender, shared))
}

struct Server {
    shared: Arc<Shared>,
    commands: Receiver<Command>,
    /// Or else what a stream is refused with.
    relay: rustix::io::Result<Relay>,
    listeners: Vec<Listener>,
    pace: Pace,
    accepts_from: Instant,
}

impl Server {
    fn run(mut self) {
        loop {
            let (has_commands, callers) = self.wait();
            if has_commands {
                let _ = rustix::io::read(&self.shared.wake, &mut [0; 8]);
                while let Ok(command) = self.commands.try_recv() {
                    self.obey(command);
                }
            } else {
                callers.iter().for_each(|listener| self.accept(listener));
            }
            self.advance();
        }
    }

    /// Returns whether there are commands, and the listeners at which connections wait.
    fn wait(&self) -> (bool, Vec<Listener>) {
        let (now, relay) = (Instant::now(), self.relay.as_ref().ok());
        let resumes = self.pace.resumes();
        let accepts = self.accepts_from <= now && relay.is_none_or(Relay::has_room);
        let listeners = if accepts { &self.listeners[..] } else { &[] };
        let relay = relay.filter(|_| resumes <= now);

        let mut fds = vec![self.shared.wake.as_fd()];
        fds.extend(listeners.iter().map(|listener| listener.socket.as_fd()));
        fds.extend(relay.map(AsFd::as_fd));
        let mut polled: Vec<_> =
            fds.into_iter().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let next = [resumes, self.accepts_from].into_iter().filter(|&time| time > now).min();
        let timeout = if relay.is_some_and(Relay::is_busy) { Some(now) } else { next };
        let timeout = timeout.and_then(|time| Timespec::try_from(time - now).ok());
        let _ = poll(&mut polled, timeout.as_ref());

        let ready = listeners.iter().zip(&polled[1..]).filter(|(_, fd)| !fd.revents().is_empty());
        (!polled[0].revents().is_empty(), ready.map(|(listener, _)| listener.clone()).collect())
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Link(connection) => {
                let connection = Mutex::new(Some(connection));
                let connect = move || Ok(lock(&connection).take().ok_or(Errno::NOTCONN)?);
                // A guest that is paused answers when it goes on, and its clients wait until then.
                let relay = Agent::new(connect).relay(None).map_err(|error| match error {
                    calve_agent::Error::Guest { errno: libc::ENOSYS, .. } => Errno::NOSYS,
                    _ => Errno::NOTCONN,
                });
                self.set_relay(relay);
            }
            Command::Listen(listeners) => self.listeners = listeners,
            Command::Connect(socket, port) => self.open_stream(socket, port),
            Command::LimitRate(rate) => self.pace = Pace::new(rate),
        }
    }

    fn open_stream(&mut self, socket: OwnedFd, port: u16) {
        self.shared.queued_streams.fetch_sub(1, Relaxed);
        let errno = match &mut self.relay {
            Ok(relay) if relay.has_room() => return relay.open(socket, port, true),
            Ok(_) => Errno::MFILE,
            Err(errno) => *errno,
        };
        refuse(socket, errno.raw_os_error().cast_unsigned());
    }

    fn set_relay(&mut self, relay: rustix::io::Result<Relay>) {
        self.relay = relay;
        self.shared.is_linked.store(self.relay.is_ok(), Relaxed);
    }

    fn accept(&mut self, listener: &Listener) {
        for _ in 0..ACCEPTS_AT_ONCE {
            if self.relay.as_ref().is_ok_and(|relay| !relay.has_room()) {
                return;
            }
            match (listener.accept(), &mut self.relay) {
                (Ok(socket), Ok(relay)) => relay.open(socket, listener.guest_port, false),
                (Ok(socket), Err(_)) => turn_away(socket),
                (Err(Errno::AGAIN | Errno::CONNABORTED), _) => return,
                // It has been closed.
                (Err(Errno::INVAL), _) => {
                    return self.listeners.retain(|other| other.address != listener.address);
                }
                (Err(_), _) => return self.accepts_from = Instant::now() + SHORTAGE_PAUSE,
            }
        }
    }

    fn advance(&mut self) {
        let Ok(relay) = &mut self.relay else { return };
        if self.pace.resumes() > Instant::now() {
            return;
        }
        let advanced = relay.advance(Some(Duration::ZERO));
        let bytes = [&mut relay.sent_bytes, &mut relay.received_bytes].map(std::mem::take);
        self.shared.to_guest.fetch_add(bytes[0], Relaxed);
        self.shared.from_guest.fetch_add(bytes[1], Relaxed);
        self.pace.charge(bytes, Instant::now());
        if advanced.is_err() {
            self.set_relay(Err(Errno::NOTCONN));
        }
    }
}

/// Keeps each direction to a rate. As in the devices, work is charged afterwards, and up to a
/// second's worth can be saved up.
struct Pace {
    rate: Option<u64>,
    /// For each direction, when the rate will have paid for all that has passed.
    paid_at: [Instant; 2],
}

impl Pace {
    const BURST: Duration = Duration::from_secs(1);

    fn new(rate: Option<u64>) -> Self {
        Self { rate, paid_at: [Instant::now(); 2] }
    }

    fn charge(&mut self, bytes: [u64; 2], now: Instant) {
        let Some(rate) = self.rate else { return };
        for (paid_at, bytes) in self.paid_at.iter_mut().zip(bytes) {
            *paid_at = now.max(*paid_at) + Duration::from_secs_f64(bytes as f64 / rate as f64);
        }
    }

    /// When the relay may go on.
    fn resumes(&self) -> Instant {
        let paid_at = self.paid_at[0].max(self.paid_at[1]);
        paid_at.checked_sub(Self::BURST).unwrap_or(paid_at)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use calve_protocol::channel;

    use super::*;

    #[test]
    fn only_so_many_streams_wait_for_an_agent_that_never_answers() -> io::Result<()> {
        crate::jail::allow_open_files();
        let ((supervisor, its_end), (agent, _silent)) = (UnixStream::pair()?, UnixStream::pair()?);
        channel::send(&its_end, &Some(Fd::new(agent)))?;
        let (mut ports, (mut client, socket)) = (Ports::new(None), UnixStream::pair()?);
        client.set_nonblocking(true)?;
        let mut outcome = [0; 4];
        for _ in 0..MAX_STREAMS {
            ports.connect(Fd::new(socket.try_clone()?), 80, &supervisor).unwrap();
        }
        assert_eq!(client.read(&mut outcome).unwrap_err().kind(), io::ErrorKind::WouldBlock);
        ports.connect(Fd::new(socket), 80, &supervisor).unwrap();
        client.read_exact(&mut outcome)?;
        assert_eq!(i32::from_le_bytes(outcome), libc::EMFILE);
        Ok(())
    }

    #[test]
    fn a_seconds_worth_passes_at_once_and_the_rest_is_waited_for() {
        let (mut pace, now) = (Pace::new(Some(1000)), Instant::now() + Duration::from_secs(60));
        pace.charge([1000, 1000], now);
        assert_eq!(pace.resumes(), now);
        pace.charge([500, 3000], now);
        assert_eq!(pace.resumes(), now + Duration::from_secs(3));
    }
}
