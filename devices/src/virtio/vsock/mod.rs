//! The socket device: streams between ports in the guest and Unix sockets on the host.

mod connection;
mod host;
mod packet;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::OsString;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use calve_snapshot::Section;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::{VIRTIO_ID_CONSOLE, VIRTIO_ID_VSOCK};

use self::connection::Connection;
use self::host::HostEvent;
pub use self::host::{VsockConnector, VsockHost};
use self::packet::{HEADER_LEN, Header, Ports};
use super::buffers::Buffers;
use super::queue::Queue;
use super::{Backend, CoreHandle, DeviceCounters, Queues, Result, Violation, Wake};
use crate::config::{DeviceConfig, VsockConfig};

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;
const EVENTS: usize = 2;

const MAX_CONNECTIONS: usize = 1023;
/// While this many resets wait for a buffer, no more packets are taken from the guest.
const MAX_RESETS: usize = 256;
/// Connections that the host opens get its ports from here up, above those of its listeners.
const FIRST_HOST_PORT: u32 = 1 << 30;

/// How a restored guest learns that its connections are gone.
///
/// A reset packet would read as a clean end of the stream, so it gets the event that makes them
/// fail. That kills new connections too, so all traffic waits until the driver has handled it,
/// which it shows by giving the buffer back.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum TransportReset {
    NotNeeded,
    Unsent,
    Sent { buffers_left: usize },
}

/// The socket device.
pub struct Vsock {
    config: VsockConfig,
    pub(super) host: VsockHost,
    is_active: bool,
    /// A console drops or echoes what comes before the guest's first packet.
    awaits_greeting: bool,
    has_host_events: bool,
    connections: BTreeMap<Ports, Connection>,
    /// Connections that may have a packet for the guest.
    ready: BTreeSet<Ports>,
    /// The connection that had the last packet, so that the next one goes to another.
    last_served: Ports,
    /// Connections that the guest considers open and the host does not have. Each gets a reset.
    resets: VecDeque<Ports>,
    next_host_port: u32,
    transport_reset: TransportReset,
    counters: DeviceCounters,
}

/// Its part of a snapshot.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedVsock {
    guest_cid: u32,
    path: Vec<u8>,
    is_over_console: bool,
    awaits_greeting: bool,
    next_host_port: u32,
    /// The host's and the guest's port of every connection that the guest may think open.
    stale: Vec<(u32, u32)>,
    transport_reset: TransportReset,
}

impl Section for SavedVsock {
    const KIND: &'static str = "vsock";
    const VERSION: u32 = 1;
}

impl SavedVsock {
    pub(super) fn config(&self) -> VsockConfig {
        VsockConfig {
            guest_cid: self.guest_cid,
            path: OsString::from_vec(self.path.clone()).into(),
            is_over_console: self.is_over_console,
        }
    }
}

impl Vsock {
    /// A device that is new, or as it was saved but with no connections.
    pub(super) fn new(config: VsockConfig, host: VsockHost, saved: Option<&SavedVsock>) -> Self {
        let stale = saved.iter().flat_map(|saved| &saved.stale);
        Self {
            awaits_greeting: saved.map_or(config.is_over_console, |saved| saved.awaits_greeting),
            config: VsockConfig { path: host.path.clone().unwrap_or_default(), ..config },
            host,
            is_active: false,
            has_host_events: false,
            connections: BTreeMap::new(),
            ready: BTreeSet::new(),
            last_served: Ports::default(),
            resets: stale.map(|&(host, guest)| Ports { host, guest }).collect(),
            next_host_port: saved.map_or(FIRST_HOST_PORT, |saved| saved.next_host_port),
            transport_reset: saved.map_or(TransportReset::NotNeeded, |saved| saved.transport_reset),
            counters: DeviceCounters::default(),
        }
    }

    pub(super) fn save(&self) -> SavedVsock {
        // A guest that never takes its resets would otherwise pass more on to each generation.
        let stale = self.connections.keys().chain(&self.resets).take(MAX_CONNECTIONS + MAX_RESETS);
        SavedVsock {
            guest_cid: self.config.guest_cid,
            path: self.config.path.as_os_str().as_bytes().into(),
            is_over_console: self.config.is_over_console,
            awaits_greeting: self.awaits_greeting,
            next_host_port: self.next_host_port,
            stale: stale.map(|ports| (ports.host, ports.guest)).collect(),
            transport_reset: if self.connections.is_empty() {
                self.transport_reset
            } else {
                TransportReset::Unsent
            },
        }
    }

    /// Says whether traffic may flow.
    fn finish_transport_reset(&mut self, events: &mut Queue) -> Result<bool> {
        const TRANSPORT_RESET: [u8; 4] = [0; 4];
        if self.transport_reset != TransportReset::NotNeeded {
            let buffers = events.look_ahead(|_| false)?.len();
            self.transport_reset = match self.transport_reset {
                TransportReset::Sent { buffers_left } if buffers <= buffers_left => {
                    return Ok(false);
                }
                TransportReset::Unsent if buffers > 0 => {
                    let event = events.take();
                    let written = event.writable.write(0, &TRANSPORT_RESET);
                    events.complete(event, written);
                    // Looking past the last buffer asks the driver to kick when it adds one.
                    events.look_ahead(|_| false)?;
                    TransportReset::Sent { buffers_left: buffers - 1 }
                }
                // A driver that takes no events learns only from the reset packets.
                _ => TransportReset::NotNeeded,
            };
        }
        Ok(self.transport_reset == TransportReset::NotNeeded)
    }

    fn serve_host(&mut self) {
        let events;
        (events, self.has_host_events) = self.host.poll();
        for event in events {
            match event {
                HostEvent::Client(stream, guest) => {
                    let ports = self.unused_ports(guest);
                    self.open(stream, ports, packet::REQUEST);
                }
                HostEvent::Socket { ports, is_readable, has_hung_up } => {
                    self.update_connection(ports, |connection| {
                        connection.on_host_event(is_readable, has_hung_up)
                    });
                }
            }
        }
    }

    /// The counter is saved, so a clone does not reuse a port that the guest remembers.
    fn unused_ports(&mut self, guest: u32) -> Ports {
        loop {
            let ports = Ports { host: self.next_host_port, guest };
            self.next_host_port = FIRST_HOST_PORT | (ports.host.wrapping_add(1) % FIRST_HOST_PORT);
            if !self.connections.contains_key(&ports) {
                return ports;
            }
        }
    }

    fn open(&mut self, stream: UnixStream, ports: Ports, opening: u16) {
        if self.connections.len() < MAX_CONNECTIONS && self.host.watch(&stream, ports).is_ok() {
            self.connections.insert(ports, Connection::new(stream, ports, opening));
            self.counters.connections_opened += 1;
            self.ready.insert(ports);
        }
    }

    /// Says whether there is such a connection.
    fn update_connection(&mut self, ports: Ports, update: impl FnOnce(&mut Connection)) -> bool {
        let Some(connection) = self.connections.get_mut(&ports) else { return false };
        update(connection);
        if connection.is_finished() {
            self.connections.remove(&ports);
            self.ready.remove(&ports);
        } else {
            self.ready.insert(ports);
        }
        true
    }

    fn transmit(&mut self, queue: &mut Queue) -> Result<()> {
        while self.resets.len() < MAX_RESETS {
            let Some(packet) = queue.pop()? else { break };
            match Header::parse(&packet.readable.read_array(0)?, self.config.guest_cid) {
                Some(Ok(header)) => self.handle_packet(&header, &packet.readable),
                Some(Err(ports)) => self.resets.push_back(ports),
                None => {}
            }
            self.counters.from_guest.add(packet.readable.len() - HEADER_LEN);
            queue.complete(packet, 0);
        }
        Ok(())
    }

    fn handle_packet(&mut self, header: &Header, packet: &Buffers) {
        let ports = header.ports;
        if header.operation == packet::REQUEST
            && ports.guest != u32::MAX
            && self.connections.len() < MAX_CONNECTIONS
            && !self.connections.contains_key(&ports)
            && let Ok(stream) = self.host.connect(ports)
        {
            self.open(stream, ports, packet::RESPONSE);
        }
        let is_known =
            self.update_connection(ports, |connection| connection.on_packet(header, packet));
        if !is_known && header.operation != packet::RESET {
            self.resets.push_back(ports);
        }
    }

    fn receive(&mut self, queue: &mut Queue) -> Result<()> {
        while !(self.resets.is_empty() && self.ready.is_empty()) {
            let Some(buffer) = queue.peek()? else { break };
            if buffer.writable.len() < HEADER_LEN {
                return Err(Violation("a receive buffer is shorter than the header"));
            }
            if let Some(header) = self.next_packet(&buffer.writable) {
                let buffer = queue.take();
                let written = buffer.writable.write(0, &header.encode(self.config.guest_cid));
                self.counters.to_guest.add(header.len as usize);
                queue.complete(buffer, written + header.len as usize);
            }
        }
        Ok(())
    }

    /// The next reset, or else a packet from the next ready connection. One that has no packet
    /// stops being ready.
    fn next_packet(&mut self, buffer: &Buffers) -> Option<Header> {
        if let Some(ports) = self.resets.pop_front() {
            return Some(Header { ports, operation: packet::RESET, ..Header::default() });
        }
        let later = self.ready.range(self.last_served..).find(|&&ports| ports != self.last_served);
        self.last_served = *later.or(self.ready.first())?;
        let mut header = None;
        self.update_connection(self.last_served, |connection| {
            header = connection.next_packet(buffer)
        });
        if header.is_none() {
            self.ready.remove(&self.last_served);
        }
        header
    }
}

impl Backend for Vsock {
    fn device_id(&self) -> u32 {
        if self.config.is_over_console { VIRTIO_ID_CONSOLE } else { VIRTIO_ID_VSOCK }
    }

    fn queue_count(&self) -> usize {
        3
    }

    fn features(&self) -> u64 {
        0
    }

    fn config_space(&self) -> Vec<u8> {
        u64::from(self.config.guest_cid).to_le_bytes().into()
    }

    fn config(&self) -> DeviceConfig {
        DeviceConfig::Vsock(self.config.clone())
    }

    fn activate(&mut self, _features: u64, _core: CoreHandle) {
        self.is_active = true;
    }

    fn reset(&mut self) {
        (self.connections, self.ready, self.resets) = Default::default();
        (self.is_active, self.transport_reset) = (false, TransportReset::NotNeeded);
        self.awaits_greeting = self.config.is_over_console;
    }

    fn host_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.host.fd())
    }

    /// Until there is a driver, clients wait in the listener's backlog.
    fn serve(&mut self, wake: Wake, queues: &mut Queues) -> Result<()> {
        self.has_host_events |= wake == Wake::Host;
        self.awaits_greeting = self.awaits_greeting && queues[TRANSMIT].peek()?.is_none();
        if !self.is_active
            || self.awaits_greeting
            || !self.finish_transport_reset(&mut queues[EVENTS])?
        {
            return Ok(());
        }
        if self.has_host_events {
            self.serve_host();
        }
        self.transmit(&mut queues[TRANSMIT])?;
        let was_stalled = self.resets.len() >= MAX_RESETS;
        self.receive(&mut queues[RECEIVE])?;
        if self.has_host_events || was_stalled && self.resets.len() < MAX_RESETS {
            queues.serve_again_in(Duration::ZERO);
        }
        Ok(())
    }

    fn counters(&self) -> DeviceCounters {
        let connections_closed = self.counters.connections_opened - self.connections.len() as u64;
        DeviceCounters { connections_closed, ..self.counters }
    }
}
