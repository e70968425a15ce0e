//! The page server: the one process that fills a snapshot in the cache. It has the credentials, is
//! outside every jail, and lasts only while a command or a clone is connected to it.

mod head_start;
mod queue;

use std::io;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use calve_memory::page_server::{Arrived, Connection, Reply, Request};

use self::head_start::HeadStart;
use self::queue::{Outcome, Queue};
use crate::download::Download;
use crate::parallel::TRANSFERS;
use crate::{Cache, Error, Result, Store};

/// The others are kept free for what a guest is waiting for.
const BACKGROUND_TRANSFERS: usize = TRANSFERS / 2;
/// How often a waiting client is sent the progress, which also shows that the server is alive.
const HEARTBEAT: Duration = Duration::from_millis(200);
/// How long a thread does no background transfer after a failure.
const BACKOFF: Duration = Duration::from_secs(10);

struct Server {
    store: Store,
    download: Download,
    state: Mutex<State>,
    /// For transfers: there is more to do.
    work: Condvar,
    /// For clients, and for the main thread: a transfer has ended, or a client has left.
    changed: Condvar,
}

struct State {
    queue: Queue,
    clients: usize,
    has_had_client: bool,
    /// Whether a guest has asked for pages. Background transfers then sync what they write, so that
    /// little is left to sync while a guest waits.
    is_streaming: bool,
    head_start: HeadStart,
    /// The result of turning the directory into a finished snapshot.
    finished: Option<Outcome<()>>,
}

/// Serves the snapshot in `directory` until the last client has left. Transfers may still be under
/// way then, so the process should exit.
pub fn serve(listener: UnixListener, directory: &Path, store: Store, cache: &Cache) -> Result<()> {
    let download = Download::open(directory, &cache.recent()).inspect_err(|error| {
        let first = listener.accept().map(|(socket, _)| Connection::from(socket));
        let _ = first.and_then(|mut client| {
            client.receive::<Request>()?;
            client.send(&Reply::Failed(error.to_string()))
        });
    })?;
    let queue = Queue::new(&download);
    let state = State {
        head_start: HeadStart::new(download.arrivals().contains(&true)),
        queue,
        clients: 0,
        has_had_client: false,
        is_streaming: false,
        finished: None,
    };
    let (work, changed) = Default::default();
    let server = Arc::new(Server { store, download, state: Mutex::new(state), work, changed });
    let no_thread = |cause| Error::io("start a thread", cause);
    server.spawn(move |server| server.accept(&listener)).map_err(no_thread)?;
    for number in 0..TRANSFERS {
        let transfer = move |server: &Arc<Server>| server.transfer(number < BACKGROUND_TRANSFERS);
        server.spawn(transfer).map_err(no_thread)?;
    }

    let has_no_clients = |state: &State| state.has_had_client && state.clients == 0;
    if server.wait_until(|state| state.queue.is_done() || has_no_clients(state)).queue.is_done() {
        let outcome = server.download.finish().map(|()| drop(server.download.seal()));
        let outcome = outcome.map_err(|error| error.to_string());
        server.lock().finished = Some(outcome);
        server.changed.notify_all();
    }
    // The lock stays taken, so that no new client is answered and then left.
    let state = server.wait_until(has_no_clients);
    if state.finished.is_none() {
        // A transfer that is still under way must not break the seal.
        std::mem::forget(server.download.seal());
    }
    std::mem::forget(state);
    Ok(())
}

impl Server {
    fn spawn(self: &Arc<Self>, work: impl FnOnce(&Arc<Self>) + Send + 'static) -> io::Result<()> {
        let server = self.clone();
        thread::Builder::new().spawn(move || work(&server)).map(drop)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no thread panics while it holds the lock")
    }

    fn wait_until(&self, condition: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        self.changed
            .wait_while(self.lock(), |state| !condition(state))
            .expect("no thread panics while it holds the lock")
    }

    fn accept(self: &Arc<Self>, listener: &UnixListener) {
        for socket in listener.incoming() {
            let Ok(socket) = socket else {
                thread::sleep(HEARTBEAT);
                continue;
            };
            let mut state = self.lock();
            let serve_client = move |server: &Arc<Self>| {
                let _ = server.serve_client(socket);
                server.lock().clients -= 1;
                server.changed.notify_all();
            };
            state.clients += usize::from(self.spawn(serve_client).is_ok());
            state.has_had_client = true;
        }
    }

    /// Answers a client until it leaves. It may be a VMM that its guest has taken over.
    fn serve_client(&self, socket: UnixStream) -> io::Result<()> {
        let (mut client, mut reported) = (Connection::from(socket), 0);
        loop {
            let request = client.receive()?;
            let outcome = self.handle(&request, &mut client)?;
            let ready = outcome.and_then(|()| self.arrived(&request, &mut reported));
            client.send(&ready.map_or_else(Reply::Failed, Reply::Ready))?;
        }
    }

    /// A write that the disk lost would read as zeros once it had left the page cache. So no client
    /// learns of a piece before it has been synced.
    fn arrived(&self, request: &Request, reported: &mut usize) -> Outcome<Arrived> {
        let state = self.lock();
        let ranges = if let Request::Disks(parts) = request {
            let widened = parts.iter().map(|part| state.queue.widen(part, &self.download));
            widened.collect::<Outcome<_>>()?
        } else {
            state.queue.ready_since(reported)
        };
        let arrived = Arrived { ranges, is_all: state.queue.is_done() };
        drop(state);
        self.download.sync().map(|()| arrived).map_err(|error| error.to_string())
    }

    fn handle(&self, request: &Request, client: &mut Connection) -> io::Result<Outcome<()>> {
        let health = match request {
            Request::Start | Request::StartAndRam | Request::All => self.download.confirm(),
            Request::Pages(_) | Request::Disks(_) | Request::More => self.download.check_health(),
        };
        if let Err(error) = health {
            return Ok(Err(error.to_string()));
        }
        let mut state = self.lock();
        state.is_streaming |= matches!(request, Request::Pages(_));
        let mut wanted = match state.queue.enqueue(request, &self.download) {
            Ok(wanted) => wanted,
            Err(reason) => return Ok(Err(reason)),
        };
        let has_to_wait = !wanted.is_empty();
        if has_to_wait {
            self.work.notify_all();
        }
        let mut next_heartbeat = Instant::now() + HEARTBEAT;
        let outcome = loop {
            match (state.queue.outcome(&mut wanted), request, &state.finished) {
                // Any page may be wrong, even one that this client has mapped.
                (.., Some(Err(reason))) => break Err(reason.clone()),
                (Some(Ok(())), Request::All, None) | (None, ..) => {}
                (Some(outcome), ..) => break outcome,
            }
            let left = next_heartbeat.saturating_duration_since(Instant::now());
            if left.is_zero() {
                let (done, total) = state.queue.progress();
                drop(state);
                client.send(&Reply::Waiting { done, total })?;
                (state, next_heartbeat) = (self.lock(), Instant::now() + HEARTBEAT);
            } else {
                state = self
                    .changed
                    .wait_timeout(state, left)
                    .expect("no thread panics while it holds the lock")
                    .0;
            }
        };
        let is_first_answer = state.head_start.end().is_none();
        if is_first_answer || has_to_wait {
            state.head_start.note_answer(Instant::now());
        }
        if is_first_answer {
            self.work.notify_all();
        }
        Ok(outcome)
    }

    fn transfer(&self, works_in_background: bool) {
        let (mut state, mut backoff_until) = (self.lock(), Instant::now());
        while !state.queue.is_done() {
            let from = state.head_start.end().filter(|_| works_in_background);
            let delay =
                from.map(|it| it.max(backoff_until).saturating_duration_since(Instant::now()));
            let Some(piece) = state.queue.take(delay == Some(Duration::ZERO)) else {
                let delay = delay.filter(|delay| !delay.is_zero()).unwrap_or(BACKOFF);
                state = self
                    .work
                    .wait_timeout(state, delay)
                    .expect("no thread panics while it holds the lock")
                    .0;
                continue;
            };
            let syncs = state.is_streaming && delay == Some(Duration::ZERO);
            drop(state);
            let fetched = self.download.fetch(&self.store, piece);
            let outcome = fetched.and_then(|()| if syncs { self.download.sync() } else { Ok(()) });
            if outcome.is_err() {
                backoff_until = Instant::now() + BACKOFF;
            }
            state = self.lock();
            state.queue.report(piece, outcome, &self.download);
            self.changed.notify_all();
        }
    }
}
