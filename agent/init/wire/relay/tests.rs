//! Both ends of a relay, between clients and servers on the loopback interface.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::thread;

use rustix::net::sockopt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::stream::{NARROW_WINDOW, WIDE_WINDOW};
use super::*;
use crate::Frame;

const FIRST: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);
const SECOND: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 3);
const TICK: Option<Duration> = Some(Duration::from_millis(1));

struct Rig {
    host: Relay,
    guest: Relay,
    published: TcpListener,
    /// It is at the guest's second address.
    server: TcpListener,
}

impl Rig {
    fn new() -> Self {
        let (host, guest) = UnixStream::pair().unwrap();
        let addresses = Box::new(|| vec![FIRST.into(), SECOND.into()]);
        Self {
            host: Relay::new(host.into(), Side::Host).unwrap(),
            guest: Relay::new(guest.into(), Side::Guest(addresses)).unwrap(),
            published: TcpListener::bind("127.0.0.1:0").unwrap(),
            server: TcpListener::bind((SECOND, 0)).unwrap(),
        }
    }

    fn call(&mut self, port: u16, reports_outcome: bool) -> TcpStream {
        let client = TcpStream::connect(self.published.local_addr().unwrap()).unwrap();
        self.host.open(self.published.accept().unwrap().0.into(), port, reports_outcome);
        client
    }

    /// A client, and the server's end of its connection.
    fn connect(&mut self) -> (TcpStream, TcpStream) {
        let client = self.call(self.server.local_addr().unwrap().port(), false);
        self.server.set_nonblocking(true).unwrap();
        loop {
            self.advance(Some(Duration::ZERO));
            if let Ok((server, _)) = self.server.accept() {
                return (client, server);
            }
        }
    }

    fn advance(&mut self, timeout: Option<Duration>) {
        self.host.advance(timeout).unwrap();
        self.guest.advance(Some(Duration::ZERO)).unwrap();
    }

    /// Relays until `work`, which may block, has returned.
    fn during<T: Send>(&mut self, work: impl FnOnce() -> T + Send) -> T {
        thread::scope(|scope| {
            let work = scope.spawn(work);
            while !work.is_finished() {
                self.advance(TICK);
            }
            work.join().unwrap()
        })
    }

    fn await_empty(&mut self) {
        while !(self.host.streams.is_empty() && self.guest.streams.is_empty()) {
            self.advance(TICK);
        }
        for relay in [&self.host, &self.guest] {
            assert_eq!(relay.spare_wide_windows, MAX_WIDE_STREAMS);
        }
    }
}

fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8).collect()
}

fn read_all(mut stream: &TcpStream) -> (Vec<u8>, Option<ErrorKind>) {
    let mut bytes = Vec::new();
    let error = stream.read_to_end(&mut bytes).err().map(|error| error.kind());
    (bytes, error)
}

fn send_and_end(mut stream: &TcpStream, bytes: &[u8]) {
    stream.write_all(bytes).unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
}

#[test]
fn each_direction_ends_by_itself_after_all_its_bytes() {
    let mut rig = Rig::new();
    for length in [0, 1, NARROW_WINDOW, NARROW_WINDOW + 1, 3 << 20] {
        let ((client, server), bytes) = (rig.connect(), pattern(length));
        for (from, to) in [(&client, &server), (&server, &client)] {
            let received = rig.during(|| {
                thread::scope(|scope| {
                    scope.spawn(|| send_and_end(from, &bytes));
                    read_all(to)
                })
            });
            assert!(received == (bytes.clone(), None), "{length}");
        }
        rig.await_empty();
    }
}

#[test]
fn a_reset_passes_either_way_after_what_came_before_it() {
    let mut rig = Rig::new();
    for is_from_client in [true, false] {
        let (client, server) = rig.connect();
        let (mut from, to) = if is_from_client { (client, server) } else { (server, client) };
        from.write_all(b"half").unwrap();
        sockopt::set_socket_linger(&from, Some(Duration::ZERO)).unwrap();
        drop(from);
        let received = rig.during(|| read_all(&to));
        assert_eq!(received, (b"half".into(), Some(ErrorKind::ConnectionReset)));
        rig.await_empty();
    }
}

#[test]
fn a_lost_link_resets_every_stream_that_has_not_ended() {
    let mut rig = Rig::new();
    let ((cut, cut_server), (whole, whole_server)) = (rig.connect(), rig.connect());
    send_and_end(&whole_server, b"whole");
    assert_eq!(rig.during(|| read_all(&whole)), (b"whole".into(), None));
    let Rig { mut host, guest, .. } = rig;
    drop(guest);
    while host.advance(None).is_ok() {}
    drop(host);
    assert_eq!(read_all(&cut).1, Some(ErrorKind::ConnectionReset));
    assert_eq!(read_all(&cut_server).1, Some(ErrorKind::ConnectionReset));
    assert!(whole.take_error().unwrap().is_none());
}

#[test]
fn the_outcome_says_whether_the_port_is_open_and_the_first_address_wins() {
    let mut rig = Rig::new();
    let port = rig.server.local_addr().unwrap().port();
    let first = TcpListener::bind((FIRST, port)).unwrap();
    let client = rig.call(port, true);
    let received = rig.during(|| {
        send_and_end(&first.accept().unwrap().0, b"hi");
        read_all(&client)
    });
    assert_eq!(received, (b"\0\0\0\0hi".into(), None));

    rustix::net::shutdown(&first, rustix::net::Shutdown::Read).unwrap();
    rustix::net::shutdown(&rig.server, rustix::net::Shutdown::Read).unwrap();
    let (asking, plain) = (rig.call(port, true), rig.call(port, false));
    let refused = Errno::CONNREFUSED.raw_os_error().to_le_bytes();
    assert_eq!(rig.during(|| read_all(&asking)), (refused.into(), None));
    assert_eq!(rig.during(|| read_all(&plain)), (vec![], Some(ErrorKind::ConnectionReset)));
}

#[test]
fn streams_that_are_not_read_take_bounded_memory_and_hold_up_no_other() {
    let mut rig = Rig::new();
    sockopt::set_socket_send_buffer_size(&rig.published, 4096).unwrap();
    let stalled: Vec<_> = (0..MAX_WIDE_STREAMS + 8).map(|_| rig.connect()).collect();
    let chunk = pattern(64 << 10);
    let is_stalled = |stream: &Stream| stream.held_bytes() > 0;
    while !rig.host.streams.values().all(is_stalled) {
        for (_, server) in &stalled {
            server.set_nonblocking(true).unwrap();
            let _ = (&mut &*server).write(&chunk);
        }
        rig.advance(Some(Duration::ZERO));
    }
    let (client, server) = rig.connect();
    let received = rig.during(|| {
        thread::scope(|scope| {
            scope.spawn(|| send_and_end(&server, &chunk));
            read_all(&client)
        })
    });
    assert!(received == (chunk, None));
    let held: usize = rig.host.streams.values().map(Stream::held_bytes).sum();
    assert!(held <= MAX_WIDE_STREAMS * WIDE_WINDOW + 8 * NARROW_WINDOW, "{held}");
    drop((stalled, client, server));
    rig.await_empty();
}

#[test]
fn the_host_has_room_for_just_so_many_streams() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let (mut rig, mut open) = (Rig::new(), Vec::new());
    while rig.host.has_room() {
        // The client closes, so that the test needs fewer fds.
        let (client, server) = rig.connect();
        open.push(server);
        drop(client);
    }
    assert_eq!(open.len(), MAX_STREAMS);
    drop(open);
    rig.await_empty();
    assert!(rig.host.has_room());
}

/// Gives a host that has one stream these frames, and returns how that ends.
fn after_frames(reports_outcome: bool, frames: Vec<Frame>) -> io::Result<()> {
    let (link, mut guest) = UnixStream::pair()?;
    let mut rig = Rig { host: Relay::new(link.into(), Side::Host)?, ..Rig::new() };
    let _client = rig.call(80, reports_outcome);
    guest.write_all(&frames.into_iter().flat_map(Frame::finish).collect::<Vec<_>>())?;
    Ok(rig.host.advance(None)?)
}

#[test]
fn a_guest_that_breaks_the_rules_loses_the_link() {
    let frame = |kind| Frame::new(kind).u32(1);
    let data = |length| frame(kind::DATA).array(&vec![0; length]);
    for (reports_outcome, frames) in [
        (false, vec![frame(kind::OPEN).u32(22).u32(0)]),
        (false, vec![data(NARROW_WINDOW), data(1)]),
        (false, vec![frame(kind::END), data(1)]),
        (false, vec![Frame::new(kind::DATA).u32(2).array(&[0; MAX_PAYLOAD_BYTES])]),
        (false, vec![frame(kind::CREDIT)]),
        (true, vec![data(4)]),
    ] {
        let errno = after_frames(reports_outcome, frames).unwrap_err().raw_os_error();
        assert_eq!(errno, Some(Errno::PROTO.raw_os_error()));
    }
    let credit = || frame(kind::CREDIT).u32(u32::MAX);
    let harmless = vec![credit(), credit(), frame(200), frame(kind::RESET).u32(!0), data(1)];
    after_frames(false, harmless).unwrap();
}
