//! The 9P transport: passes each request to a file server outside the jail, and its reply back.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use calve_snapshot::Section;
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_9P;

use super::queue::Chain;
use super::{Backend, DeviceCounters, Queues, Result, SavedBackend, Violation, Wake, field};
use crate::config::DeviceConfig;

/// The longest message from or to a guest.
pub const MAX_MESSAGE_LEN: usize = 256 << 10;
/// The most that a server has to save.
pub const MAX_STATE_LEN: usize = 1 << 20;
/// The type of calve's own request for a server's state, which is the reply's body.
pub const SAVE: u8 = 200;
/// The type of the request that gives that state to another server.
pub const RESTORE: u8 = 202;

const ERROR: u8 = 7;
/// A size, a type and a tag.
const HEADER_LEN: usize = 7;

/// A whole message.
pub fn message(kind: u8, tag: [u8; 2], body: &[u8]) -> Vec<u8> {
    [&((HEADER_LEN + body.len()) as u32).to_le_bytes()[..], &[kind], &tag, body].concat()
}

/// The reply to a request that failed.
pub fn error(tag: [u8; 2], errno: Errno) -> Vec<u8> {
    message(ERROR, tag, &errno.raw_os_error().to_le_bytes())
}

/// The device.
pub struct Share {
    mount_tag: String,
    server: UnixStream,
    /// The one request that the server has, and its tag.
    in_flight: Option<(Chain, [u8; 2])>,
    counters: DeviceCounters,
}

/// Its part of a snapshot.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedShare {
    pub(super) mount_tag: String,
    server: Vec<u8>,
}

impl Section for SavedShare {
    const KIND: &'static str = "share";
    const VERSION: u32 = 1;
}

impl Share {
    /// A device that is new, or whose server is brought to where the saved one was.
    pub fn new(
        mount_tag: String,
        server: UnixStream,
        saved: Option<&SavedBackend>,
    ) -> io::Result<Self> {
        let share =
            Self { mount_tag, server, in_flight: None, counters: DeviceCounters::default() };
        if let Some(SavedBackend::Share(saved)) = saved {
            share.ask(RESTORE, &saved.server)?;
        }
        Ok(share)
    }

    fn ask(&self, kind: u8, body: &[u8]) -> io::Result<Vec<u8>> {
        (&self.server).write_all(&message(kind, [0; 2], body))?;
        match self.receive()? {
            reply if reply[4] == ERROR => Err(io::Error::other("its saved state is malformed")),
            mut reply => Ok(reply.split_off(HEADER_LEN)),
        }
    }

    fn receive(&self) -> io::Result<Vec<u8>> {
        let mut reply = vec![0; HEADER_LEN];
        (&self.server).read_exact(&mut reply)?;
        let len = u32::from_le_bytes(field(&reply, 0)) as usize;
        reply.resize(len.clamp(HEADER_LEN, HEADER_LEN + MAX_STATE_LEN), 0);
        (&self.server).read_exact(&mut reply[HEADER_LEN..])?;
        Ok(reply)
    }

    /// A server writes each reply at once, so only its first byte can be long in coming.
    fn has_reply(&self) -> bool {
        let peeked = recv(&self.server, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT);
        peeked != Err(Errno::AGAIN)
    }
}

impl Backend for Share {
    fn device_id(&self) -> u32 {
        VIRTIO_ID_9P
    }

    fn queue_count(&self) -> usize {
        1
    }

    fn features(&self) -> u64 {
        const HAS_MOUNT_TAG: u64 = 1;
        HAS_MOUNT_TAG
    }

    fn config_space(&self) -> Vec<u8> {
        [&(self.mount_tag.len() as u16).to_le_bytes(), self.mount_tag.as_bytes()].concat()
    }

    fn config(&self) -> DeviceConfig {
        DeviceConfig::Share(self.mount_tag.clone())
    }

    fn host_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.server.as_fd())
    }

    fn serve(&mut self, _wake: Wake, queues: &mut Queues) -> Result<()> {
        self.collect(queues, false);
        while self.in_flight.is_none() {
            let Some(chain) = queues[0].pop()? else { break };
            let len = chain.readable.len();
            if !(HEADER_LEN..=MAX_MESSAGE_LEN).contains(&len) {
                return Err(Violation("a request is too short or too long"));
            }
            let mut request = vec![0; len];
            chain.readable.read(0, &mut request);
            // The guest's own word on the size could put the stream out of step.
            request[..4].copy_from_slice(&(len as u32).to_le_bytes());
            self.counters.from_guest.add(len);
            self.in_flight = Some((chain, field(&request, 5)));
            if (&self.server).write_all(&request).is_err() {
                self.collect(queues, true);
            }
        }
        Ok(())
    }

    fn collect(&mut self, queues: &mut Queues, wait: bool) {
        if self.in_flight.is_some()
            && (wait || self.has_reply())
            && let Some((chain, tag)) = self.in_flight.take()
        {
            let reply = self.receive().unwrap_or_else(|_| error(tag, Errno::IO));
            let written = chain.writable.write(0, &reply);
            self.counters.to_guest.add(written);
            queues[0].complete(chain, written);
            // No event will tell of a reply that was waited for, and more requests may be queued.
            if wait {
                queues.serve_again_in(Duration::ZERO);
            }
        }
    }

    fn counters(&self) -> DeviceCounters {
        self.counters
    }

    /// A server that has gone has no open files.
    fn save(&self) -> SavedBackend {
        let server = self.ask(SAVE, &[]).unwrap_or_default();
        SavedBackend::Share(SavedShare { mount_tag: self.mount_tag.clone(), server })
    }
}
