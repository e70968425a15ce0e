//! Guests that never stop, and hosts that never keep up.

use std::io::{ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use virtio_bindings::virtio_mmio::*;

use super::requests::Piece::{Readable, Writable};
use super::requests::vsock::{self, DATA, HOST_PORT, RECEIVE, REQUEST, RESET, TRANSMIT};
use super::rig::{RAM_LEN, Rig};
use super::{Kind, for_each_kind, heap, logs};
use crate::config::TokenBucket;
use crate::{Device, OutputRules, Serial};

#[test]
fn a_driver_that_keeps_breaking_its_device_gets_five_lines_in_the_log() {
    for_each_kind(|kind| {
        let mut rig = Rig::new(kind.config());
        let lines = logs::lines_of(|| {
            for _ in 0..20 {
                let mut writes = rig.plan_set_up(rig.offered());
                writes.insert(writes.len() - 1, (VIRTIO_MMIO_QUEUE_USED_LOW, RAM_LEN as u32));
                rig.set_all(&writes);
            }
        });
        assert_eq!((rig.instance.core.counters().violations, lines), (20, 5));
    });
}

#[test]
fn console_output_that_nobody_reads_is_dropped_and_not_kept() {
    const LEN: usize = 1 << 20;
    for limit in [None, Some(TokenBucket::new(1000, Duration::from_secs(3600)))] {
        let (output, mut reader) = UnixStream::pair().unwrap();
        output.set_nonblocking(true).unwrap();
        let rules = OutputRules { never_waits: true, keeps_backlog: false, limit };
        let serial = Serial::new(Box::new(|| {}), None, Some(output.into()), rules, None).unwrap();
        let flood = || (0..LEN / 4096).for_each(|_| _ = serial.write(0, &[b'x'; 4096]));
        assert!(heap::growth_in(flood) <= 16 << 10);
        let traffic = serial.traffic();
        drop(serial);
        let delivered = reader.read_to_end(&mut Vec::new()).unwrap();
        assert_eq!(delivered + (traffic.lost + traffic.over_limit) as usize, LEN);
        assert!(delivered < LEN && limit.is_none_or(|_| delivered.abs_diff(1000) < 100));
    }
}

fn vsock_rig() -> Rig {
    let ceiling = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: ceiling, maximum: ceiling }).unwrap();
    Rig::live(Kind::Vsock.config())
}

fn send(rig: &mut Rig, guest_port: u32, operation: u16, data: &[u8]) {
    let mut packet = vsock::packet(HOST_PORT, operation, 0, data);
    packet[16..20].copy_from_slice(&guest_port.to_le_bytes());
    rig.exchange(TRANSMIT, &[Readable(packet)]);
}

fn open_connections(rig: &Rig) -> u64 {
    let counters = rig.instance.core.counters();
    counters.connections_opened - counters.connections_closed
}

#[test]
fn connections_past_the_limit_are_reset_and_never_reach_the_host() {
    let mut rig = vsock_rig();
    let (listener, mut accepted, mut resets) = (rig.host.listen(HOST_PORT), Vec::new(), 0);
    for port in 0..1100 {
        send(&mut rig, port, REQUEST, &[]);
        resets += usize::from(rig.exchange(RECEIVE, &[Writable(44)])[30] == RESET as u8);
        accepted.extend(listener.accept());
    }
    assert_eq!((open_connections(&rig), accepted.len(), resets), (1023, 1023, 77));
}

#[test]
fn a_connection_that_the_host_never_reads_holds_no_more_than_its_credit() {
    let mut rig = vsock_rig();
    let _listener = rig.host.listen(HOST_PORT);
    let growth = heap::growth_in(|| {
        for port in 0..4 {
            send(&mut rig, port, REQUEST, &[]);
            rig.exchange(RECEIVE, &[Writable(44)]);
            (0..20).for_each(|_| send(&mut rig, port, DATA, &[0; 50_000]));
            assert_eq!(rig.exchange(RECEIVE, &[Writable(44)])[30], RESET as u8);
        }
    });
    assert!((4 * 200..4 * 270).contains(&(growth >> 10)), "{growth}");
}

#[test]
fn a_guest_that_takes_no_resets_is_not_served_until_it_does() {
    let mut rig = vsock_rig();
    (0..256).for_each(|port| send(&mut rig, port, DATA, &[]));
    rig.offer(TRANSMIT, &Kind::Vsock.request());
    rig.run();
    assert_eq!(rig.rings[TRANSMIT].finished(), 0);
    rig.exchange(RECEIVE, &[Writable(44)]);
    rig.await_used(TRANSMIT);
}

#[test]
fn resets_that_are_never_taken_do_not_pile_up_over_generations() {
    let mut rig = vsock_rig();
    let sizes = [(); 8].map(|()| {
        let connect = |_| {
            let client = rig.host.connect(b"CONNECT 1\n").unwrap();
            rig.run();
            client
        };
        let _clients: Vec<_> = (0..200).map(connect).collect();
        rig.become_clone();
        rig.save().len()
    });
    assert!(sizes[0] < sizes[1] && sizes[6] == sizes[7], "{sizes:?}");
}

#[test]
fn of_too_many_silent_clients_the_oldest_is_dropped() {
    let mut rig = vsock_rig();
    let connect = |_| {
        let client = rig.host.connect(b"").unwrap();
        rig.run();
        client
    };
    let clients: Vec<_> = (0..257).map(connect).collect();
    let read = |mut client: &UnixStream| client.read(&mut [0]).map_err(|error| error.kind());
    assert_eq!([read(&clients[0]), read(&clients[1])], [Ok(0), Err(ErrorKind::WouldBlock)]);
}
