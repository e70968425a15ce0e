//! A machine whose snapshot is still being downloaded.
//!
//! Its RAM starts as empty mappings, in which every access waits. A thread asks the page server for the
//! pages that faulted, and maps the file over each part that the server reports as ready. So no
//! page is ever copied, and in the end the machine is like any other clone and needs no server.
//! The same thread watches the server until the disks have arrived too.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::path::Path;

use calve_snapshot::memory::{PAGE_SIZE, Pages, len_of};
use calve_snapshot::{During, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::mm;

use crate::Userfault;
use crate::disk_stream::DiskStream;
use crate::download::Progress;
use crate::page_server::{Connection, Request, connection_error};
use crate::ram::{OVERLAY, READ_WRITE, Ram};

/// How often the server is asked for new pages while no fault is pending.
const INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };

/// What a machine needs to run on files that are still being downloaded.
#[derive(Debug)]
pub struct Stream {
    server: Connection,
    /// Without one, all of RAM arrives before the machine starts.
    userfault: Option<Userfault>,
    disks: DiskStream,
    on_failure: fn(&str) -> !,
}

impl Stream {
    /// Connects to the page server of a cached snapshot. Call it before confinement.
    ///
    /// If a page or a part of a disk cannot be fetched, `on_failure` is told why, and must end the
    /// process. Any other way to free a thread that waits for a page would show it zeros.
    pub fn open(directory: &Path, on_failure: fn(&str) -> !) -> Result<Self> {
        let connect = || {
            let server = File::open(directory).and_then(|directory| Connection::open(&directory));
            server.during(|| "reach the page server")
        };
        let (mut server, userfault) = (connect()?, Userfault::open());
        if userfault.is_none() {
            let answer = server.request(&Request::StartAndRam, |_, _| {}).map_err(connection_error);
            answer
                .and_then(|it| it.map_err(io::Error::other))
                .during(|| "fetch the guest's RAM")?;
        }
        Ok(Self { server, userfault, disks: DiskStream::new(connect()?, on_failure), on_failure })
    }

    /// What every read of the snapshot's disks must go through.
    pub fn disks(&self) -> DiskStream {
        self.disks.clone()
    }

    /// Takes charge of RAM that has just been mapped from the file, and that nothing uses yet.
    pub fn start(self, ram: &Ram) -> io::Result<()> {
        if let Some(userfault) = &self.userfault {
            userfault.negotiate(0)?;
            for (pages, address) in ram.spans(0..ram.pages()) {
                let len = len_of(&pages);
                // SAFETY: This replaces a mapping that `ram` owns and nothing uses yet.
                unsafe { mm::mmap_anonymous(address.cast(), len, READ_WRITE, OVERLAY) }?;
                userfault.register(address as usize, len)?;
            }
        }
        ram.download.set(Progress::Running);
        let ram = ram.clone();
        let supply = move || {
            // Not even a panic may close the userfaultfd while a page is missing.
            let mut stream = ManuallyDrop::new(self);
            let mut missing_pages = if stream.userfault.is_some() { ram.pages() } else { 0 };
            if let Err(error) = stream.supply(&ram, &mut missing_pages) {
                let part = if missing_pages > 0 { "RAM" } else { "snapshot" };
                (stream.on_failure)(&format!("the guest's {part} could not be fetched: {error}"));
            }
            stream.disks.finish();
            drop(ManuallyDrop::into_inner(stream));
            ram.download.set(Progress::Complete);
        };
        std::thread::Builder::new().name("pages".into()).spawn(supply).map(drop)
    }

    /// Returns once all of RAM is mapped, and the server has finished every file.
    fn supply(&mut self, ram: &Ram, missing_pages: &mut u64) -> io::Result<()> {
        let mut request = Request::Pages(Vec::new());
        loop {
            match (self.server.request(&request, |_, _| {}).map_err(connection_error)?, &request) {
                (Ok(arrived), _) => {
                    *missing_pages -= self.map(ram, arrived.ranges)?;
                    if arrived.is_all && *missing_pages == 0 {
                        break;
                    }
                }
                (Err(reason), Request::More) => ram.download.set(Progress::Stalled(reason)),
                (Err(reason), _) => return Err(io::Error::other(reason)),
            }
            request = self.next_request(ram)?;
        }
        // The guest runs on meanwhile. The server may yet find that a file was changed.
        let synced = self.server.request(&Request::All, |_, _| {}).map_err(connection_error)?;
        synced.map(drop).map_err(io::Error::other)
    }

    /// Maps the pages that have arrived, and returns how many it mapped.
    fn map(&self, ram: &Ram, runs: Vec<Pages>) -> io::Result<u64> {
        let Some(userfault) = &self.userfault else { return Ok(0) };
        let mut count = 0;
        for (pages, address) in runs.into_iter().flat_map(|run| ram.spans(run)) {
            // SAFETY: The server names each page once, so nothing has seen these yet.
            unsafe { ram.overlay(pages.clone(), 0) }?;
            userfault.wake(address as usize, len_of(&pages))?;
            count += pages.end - pages.start;
        }
        Ok(count)
    }

    fn next_request(&self, ram: &Ram) -> io::Result<Request> {
        let is_awaited = ram.download.is_awaited();
        if !is_awaited {
            let mut wait =
                Vec::from_iter(self.userfault.iter().map(|it| PollFd::new(it, PollFlags::IN)));
            rustix::io::retry_on_intr(|| poll(&mut wait, Some(&INTERVAL)))?;
        }
        let page_at = |address: usize| {
            ram.spans(0..ram.pages()).find_map(|(pages, start)| {
                let page = pages.start + (address.checked_sub(start as usize)? / PAGE_SIZE) as u64;
                pages.contains(&page).then_some(page)
            })
        };
        let faults = self.userfault.as_ref().map(Userfault::faults).transpose()?;
        let pages: Vec<_> = faults.into_iter().flatten().filter_map(page_at).collect();
        Ok(if pages.is_empty() && is_awaited { Request::More } else { Request::Pages(pages) })
    }
}
