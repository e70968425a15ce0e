//! Waits for the events of many processes, in any sandboxes, on one thread.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;

use crate::connection::deadline_after;
use crate::error::During;
use crate::{Error, ProcessEvent, ProcessEvents, Result};

/// Older kernels refuse a wait of more than 24 days.
const MAX_WAIT: Duration = Duration::from_secs(24 * 3600);

/// A set of processes, each with a key of your choice. They take turns, so none starves another,
/// and an event costs no more when most of them are idle.
///
/// ```no_run
/// use calve_sandbox::{Builder, ProcessEvent, WaitSet};
///
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let (mut clones, mut set) = (Vec::new(), WaitSet::new()?);
/// for task in 0..100 {
///     let clone = Builder::from_snapshot("py.snap").input(task.to_string()).start()?;
///     set.insert(task, clone.attach(None)?.into_events())?;
///     clones.push(clone);
/// }
/// while let Some((task, event)) = set.next(None)? {
///     if let ProcessEvent::Exit(exit) = event? {
///         println!("{task}: {}", exit.status);
///     }
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct WaitSet<K> {
    epoll: OwnedFd,
    members: HashMap<u64, Member<K>>,
    last_token: u64,
    /// The members that may have an event, in the order of their turns.
    ready: VecDeque<u64>,
    /// How many turns remain until the fds of the others are looked at again.
    turns_left: usize,
    deadlines: BTreeSet<(Instant, u64)>,
}

#[derive(Debug)]
struct Member<K> {
    key: K,
    events: ProcessEvents,
    is_ready: bool,
}

impl<K: Clone> WaitSet<K> {
    /// An empty set.
    pub fn new() -> Result<Self> {
        Ok(Self {
            epoll: epoll::create(CreateFlags::CLOEXEC).during(|| "create an epoll instance")?,
            members: HashMap::new(),
            last_token: 0,
            ready: VecDeque::new(),
            turns_left: 0,
            deadlines: BTreeSet::new(),
        })
    }

    /// Adds a process. It leaves the set with its exit, or with its first error.
    pub fn insert(&mut self, key: K, events: ProcessEvents) -> Result<()> {
        self.last_token += 1;
        let token = self.last_token;
        epoll::add(&self.epoll, &events, EventData::new_u64(token), EventFlags::IN)
            .during(|| "wait for a process")?;
        self.deadlines.extend(events.deadline().map(|deadline| (deadline, token)));
        self.members.insert(token, Member { key, events, is_ready: false });
        // It may have received events already.
        self.mark_ready(token);
        Ok(())
    }

    /// Takes a process with this key out of the set.
    pub fn remove(&mut self, key: &K) -> Option<ProcessEvents>
    where
        K: PartialEq,
    {
        let (&token, _) = self.members.iter().find(|(_, member)| member.key == *key)?;
        self.take(token)
    }

    /// How many processes it has.
    pub fn len(&self) -> usize {
        self.members.len()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    /// Waits for the next event or error of any process, and returns `None` if the set is empty.
    /// The outer error is the set's own, such as [`Error::TimedOut`] after `timeout`.
    pub fn next(&mut self, timeout: Option<Duration>) -> Result<Option<(K, Result<ProcessEvent>)>> {
        let deadline = deadline_after(timeout);
        let mut has_polled = false;
        while !self.members.is_empty() {
            if self.turns_left == 0 {
                if has_polled && deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                    return Err(Error::TimedOut);
                }
                self.poll(deadline)?;
                has_polled = true;
            } else if let Some(found) = self.take_turn() {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    fn take_turn(&mut self) -> Option<(K, Result<ProcessEvent>)> {
        self.turns_left -= 1;
        let token = self.ready.pop_front()?;
        let member = self.members.get_mut(&token)?;
        member.is_ready = false;
        let (event, key) = (member.events.try_next().transpose()?, member.key.clone());
        match event {
            Ok(ProcessEvent::Exit(_)) | Err(_) => drop(self.take(token)),
            Ok(_) => self.mark_ready(token),
        }
        Some((key, event))
    }

    /// Begins a round, and waits only if no member is ready.
    fn poll(&mut self, deadline: Option<Instant>) -> Result<()> {
        let first_due = self.deadlines.first().map(|&(due, _)| due);
        let wait = match deadline.into_iter().chain(first_due).min() {
            _ if !self.ready.is_empty() => Duration::ZERO,
            Some(end) => end.saturating_duration_since(Instant::now()).min(MAX_WAIT),
            None => MAX_WAIT,
        };
        let (mut found, wait) = (Vec::with_capacity(256), Timespec::try_from(wait).ok());
        match epoll::wait(&self.epoll, spare_capacity(&mut found), wait.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno).during(|| "wait for processes"),
        }
        for event in found {
            self.mark_ready(event.data.u64());
        }
        while let Some(&(due, token)) = self.deadlines.first()
            && due <= Instant::now()
        {
            self.deadlines.pop_first();
            self.mark_ready(token);
        }
        self.turns_left = self.ready.len();
        Ok(())
    }

    fn mark_ready(&mut self, token: u64) {
        if let Some(member) = self.members.get_mut(&token).filter(|member| !member.is_ready) {
            member.is_ready = true;
            self.ready.push_back(token);
        }
    }

    fn take(&mut self, token: u64) -> Option<ProcessEvents> {
        let events = self.members.remove(&token)?.events;
        // The process's input may keep the socket open.
        let _ = epoll::delete(&self.epoll, &events);
        if let Some(deadline) = events.deadline() {
            self.deadlines.remove(&(deadline, token));
        }
        Some(events)
    }
}
