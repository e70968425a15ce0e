//! A pool of clones that are restored ahead of time.

mod stock;

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use calve_home::POOL_PREFIX;
use calve_protocol::launch::Event;
use calve_protocol::{Fd, channel, lock, random_hex};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use self::stock::Stock;
use super::launch::launch_error;
use super::plan::{Files, Plan};
use super::pool_socket::{Address, TIMEOUT, Terms};
use crate::error::{During, from_protocol};
use crate::owner::Owner;
use crate::{Builder, Error, Result};

const RESTORE_TIMEOUT: Duration = Duration::from_secs(300);
/// How often the clones that wait are checked for any that has died.
const CHECK_INTERVAL: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// Keeps clones of one snapshot restored, jailed and prefaulted. They have no identity yet, and
/// neither their guests nor their clocks run.
///
/// While it lives, any start of that snapshot in the same [`Home`](crate::Home) takes one of them
/// if its settings allow, whichever process makes it. Otherwise, or if the pool is empty, the clone
/// starts as it would without a pool. Each clone is used once, and the pool then makes another.
///
/// ```no_run
/// use calve_sandbox::{Builder, Pool};
///
/// let builder = Builder::from_snapshot("py.snap");
/// let pool = Pool::start(&builder, 8)?;
/// pool.wait_until_full()?;
/// let clone = builder.input("task 1").start()?;
/// assert!(clone.info().is_from_pool);
/// # Ok::<(), calve_sandbox::Error>(())
/// ```
#[derive(Debug)]
pub struct Pool {
    stock: Arc<Stock>,
    socket: Arc<Socket>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

/// The pool's socket in the home.
#[derive(Debug)]
struct Socket {
    listener: UnixListener,
    address: Address,
    /// Its lock says that the socket is in use.
    _lock: File,
}

impl Pool {
    /// The most clones that a pool can keep.
    pub const MAX_SIZE: usize = 1000;

    /// Restores the first clone, and makes the rest of `size` in the background.
    ///
    /// A clone is taken only by a start with the same network, rules, proxy and jail as `builder`,
    /// and with no shared directory or debugging. Its name, input, variables, directory, user,
    /// published ports and time to live are that start's own. It has prefetched the working set of
    /// the builder's [job](Builder::job) or, without one, of the job that last ran.
    pub fn start(builder: &Builder, size: usize) -> Result<Self> {
        if !(1..=Self::MAX_SIZE).contains(&size) {
            let limit = Self::MAX_SIZE;
            return Err(Error::Config(format!("a pool has 1 to {limit} clones, and not {size}")));
        }
        if !builder.published.is_empty() {
            return Err(Error::Config("a pool has no ports; give them to each clone".into()));
        }
        // A clone that waits must not depend on a store.
        let builder = builder.clone().without_streaming();
        let plan = Plan::new(&builder, &mut |_| {})?;
        if let Some(reason) = plan.why_not_poolable() {
            return Err(Error::Config(format!("a sandbox that {reason} cannot come from a pool")));
        }
        plan.home.registry()?.sweep();
        let (socket, terms) = (Arc::new(Socket::bind(&plan)?), plan.terms());
        let first = restore(&builder, || false).inspect_err(|_| socket.close())?;
        let stock = Arc::new(Stock::new(size, first));
        let pool = Self { stock: stock.clone(), socket: socket.clone(), threads: Mutex::default() };
        let fillers = thread::available_parallelism().map_or(1, usize::from).div_ceil(2).min(size);
        for _ in 0..fillers {
            let (stock, builder) = (stock.clone(), builder.clone());
            pool.spawn(move || stock.fill(|| restore(&builder, || stock.is_closed())))?;
        }
        pool.spawn(move || serve(&socket.listener, &terms, &stock))?;
        Ok(pool)
    }

    fn spawn(&self, work: impl FnOnce() + Send + 'static) -> Result<()> {
        let thread = thread::Builder::new().name("calve-pool".into()).spawn(work);
        lock(&self.threads).push(thread.during(|| "start a thread")?);
        Ok(())
    }

    /// How many clones are ready to be taken.
    pub fn available(&self) -> usize {
        self.stock.len()
    }

    /// Waits until the pool has all its clones. It fails if the pool is closed, or if a clone could
    /// not be restored meanwhile; the pool then tries again after a second.
    pub fn wait_until_full(&self) -> Result<()> {
        self.stock.wait_until_full()
    }

    /// Waits up to `timeout` for the pool to lack a clone, and returns whether it does.
    pub fn wait_until_taken(&self, timeout: Duration) -> bool {
        self.stock.wait_until_short(timeout)
    }

    /// Removes the clones that are still in it, and makes no more. Those that were taken run on.
    /// Dropping the pool does the same.
    pub fn close(&self) {
        let mut threads = lock(&self.threads);
        if self.stock.is_closed() {
            return;
        }
        self.stock.close();
        self.socket.close();
        for thread in threads.drain(..) {
            let _ = thread.join();
        }
        self.stock.remove_all();
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.close();
    }
}

impl Socket {
    fn bind(plan: &Plan<'_>) -> Result<Self> {
        let create = |path: &_| DirBuilder::new().recursive(true).mode(0o700).create(path);
        let bind = || {
            create(&plan.home.state.join("pools"))?;
            let address = plan.pool_address()?;
            create(&address.directory)?;
            // Under this lock, nobody comes between a lock file and its removal.
            let directory = File::open(&address.directory)?;
            directory.lock()?;
            let lock = File::create(address.directory.join(&address.name).with_extension("lock"))?;
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) => return Ok(None),
                locked => locked?,
            }
            // A pool that was killed has left its socket.
            let _ = fs::remove_file(address.socket_in(&directory));
            let listener = UnixListener::bind(address.socket_in(&directory))?;
            io::Result::Ok(Some(Self { listener, address, _lock: lock }))
        };
        let bound = bind().during(|| format!("create a pool's socket in {:?}", plan.home.state))?;
        bound.ok_or_else(|| Error::Config("this snapshot has a pool already".into()))
    }

    /// Frees its name, and wakes the thread that accepts clients.
    fn close(&self) {
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
        let Address { directory, name } = &self.address;
        let _locked = File::open(directory).and_then(|opened| opened.lock().map(|()| opened));
        let _ = fs::remove_file(directory.join(name));
        let _ = fs::remove_file(directory.join(name).with_extension("lock"));
    }
}

/// Restores one clone, and returns once it waits for its claim.
fn restore(builder: &Builder, is_closed: impl Fn() -> bool) -> Result<Owner> {
    let mut plan = Plan::new(builder, &mut |_| {})?;
    if let Files::Restore(restore) = &mut plan.files {
        restore.is_pooled = true;
    }
    let name = format!("{POOL_PREFIX}{}", random_hex(4).map_err(from_protocol)?);
    let owner = plan.start_supervisor(&name, None)?;
    let deadline = Instant::now() + RESTORE_TIMEOUT;
    while !owner.stop_message.arrives_within(Duration::from_millis(100)) {
        if is_closed() || Instant::now() >= deadline {
            return Err(Error::StartTimedOut("a clone for the pool was not restored".into()));
        }
    }
    match channel::receive(&owner.socket) {
        Ok(Event::Pooled) => Ok(owner),
        failure => Err(launch_error(failure)),
    }
}

fn serve(listener: &UnixListener, terms: &Terms, stock: &Stock) {
    while !stock.is_closed() {
        let mut polled = [PollFd::new(listener, PollFlags::IN)];
        if poll(&mut polled, Some(&CHECK_INTERVAL)) != Ok(1) {
            stock.discard_dead();
        } else if let Ok((client, _)) = listener.accept() {
            // A client that fails here starts a clone of its own.
            let _ = hand_out(&client, terms, stock);
        } else if !stock.is_closed() {
            // There is no fd for the client yet.
            thread::sleep(Duration::from_millis(10));
        }
    }
}

fn hand_out(client: &UnixStream, terms: &Terms, stock: &Stock) -> io::Result<()> {
    client.set_read_timeout(Some(TIMEOUT))?;
    let is_match = channel::receive::<Terms>(client)? == *terms;
    let Some(owner) = is_match.then(|| stock.take()).flatten() else {
        return channel::send(client, &None::<Fd>);
    };
    channel::send(client, &Some(Fd::new(owner.socket.as_fd().try_clone_to_owned()?)))?;
    owner.release();
    Ok(())
}
