//! A member's network process, with the test as its guest and as the other members.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;

use calve_protocol::Fd;
use calve_protocol::group::{MAX_BACKLOG_LEN, member_addresses};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use tokio::task::{LocalSet, yield_now};

use super::*;

const PACKET_OFFSET: usize = HEADER_LEN + 14;

/// The test's end of a socket for frames.
struct End(tokio::net::UnixDatagram);

impl End {
    fn new() -> (Self, OwnedFd) {
        let (kind, flags) = (SocketType::SEQPACKET, SocketFlags::NONBLOCK);
        let (own, theirs) = socketpair(AddressFamily::UNIX, kind, flags, None).unwrap();
        (Self(tokio::net::UnixDatagram::from_std(UnixDatagram::from(own)).unwrap()), theirs)
    }

    /// Sends an IPv4 packet of an experimental protocol.
    async fn send(&self, source: Ipv4Addr, destination: Ipv4Addr, payload: &[u8]) {
        let len = (20 + payload.len() as u16).to_be_bytes();
        let header = [8, 0, 0x45, 0, len[0], len[1], 0, 0, 0, 0, 64, 253, 0, 0];
        let addresses = [source.octets(), destination.octets()].concat();
        let mut frame = [&[0; HEADER_LEN + 12][..], &header, &addresses, payload].concat();
        Ipv4Packet::new_unchecked(&mut frame[PACKET_OFFSET..]).fill_checksum();
        self.0.send(&frame).await.unwrap();
    }

    async fn payload(&self) -> Vec<u8> {
        let mut frame = vec![0; MAX_LEN];
        let len = self.0.recv(&mut frame).await.unwrap();
        frame[PACKET_OFFSET + 20..len].into()
    }
}

fn address(index: usize) -> Ipv4Addr {
    member_addresses().nth(index).unwrap()
}

fn link(group: &Rc<Group>, name: &str, index: usize) -> End {
    let (end, theirs) = End::new();
    let member = Member { name: name.into(), address: address(index) };
    group.add(Peer { member, link: Fd::new(theirs) }).unwrap();
    end
}

/// Runs `test` on the member `app`, which has the first address, and on its guest.
fn as_app(test: impl AsyncFnOnce(Rc<Group>, End)) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    LocalSet::new().block_on(&runtime, async {
        let (guest, device) = End::new();
        let stack = Stack::new(device, Subnet::of_guest(address(0))).unwrap();
        let group = Group::join(Member { name: "app".into(), address: address(0) }, &stack);
        spawn_local(async move { stack.run(drop).await });
        let timeout = std::time::Duration::from_secs(60);
        tokio::time::timeout(timeout, test(group, guest)).await.expect("a frame never came");
    });
}

#[test]
fn a_frame_passes_only_from_the_member_that_its_link_is_for_and_only_to_this_one() {
    as_app(async |group, guest| {
        let (db, cache) = (link(&group, "db", 1), link(&group, "cache", 2));
        for (source, destination) in [(2, 0), (0, 0), (1, 2)] {
            db.send(address(source), address(destination), b"forged").await;
        }
        db.send(Subnet::of_guest(address(0)).gateway(), address(0), b"forged").await;
        for len in 1..PACKET_OFFSET + 20 {
            db.0.send(&vec![0x45; len]).await.unwrap();
        }
        db.send(address(1), address(0), b"true").await;
        assert_eq!(guest.payload().await, b"true");

        guest.send(address(1), address(2), b"forged").await;
        guest.send(address(0), address(1), b"for db").await;
        guest.send(address(0), address(2), b"for cache").await;
        assert_eq!([db.payload().await, cache.payload().await], [&b"for db"[..], b"for cache"]);
    });
}

#[test]
fn no_address_of_the_range_but_the_gateway_is_left_to_the_policy() {
    as_app(async |group, _guest| {
        let is_taken = |address: &str| group.route(address.parse().unwrap(), &[]);
        let addresses = ["10.213.0.1", "10.213.0.5", "10.213.0.6", "10.213.0.130", "192.0.2.1"];
        assert_eq!(addresses.map(is_taken), [false, true, true, false, false]);
    });
}

#[test]
fn the_newest_open_link_is_used_and_a_name_lasts_as_long_as_one_is_open() {
    as_app(async |group, guest| {
        let (old, new) = (link(&group, "db", 1), link(&group, "db", 1));
        let found = ["DB.", "app", "d"].map(|name| group.address_of(name));
        assert_eq!(found, [Some(address(1)), Some(address(0)), None]);
        for (end, left) in [(new, 1), (old, 0)] {
            guest.send(address(0), address(1), &[left]).await;
            assert_eq!(end.payload().await, [left]);
            drop(end);
            while group.links.borrow().len() > left.into() {
                yield_now().await;
            }
        }
        assert_eq!(group.address_of("db"), None);
    });
}

#[test]
fn a_member_that_takes_no_frames_holds_nothing_up_and_gets_a_bounded_backlog_in_order() {
    const LEN: usize = 60_000;
    as_app(async |group, guest| {
        let (slow, other) = (link(&group, "slow", 1), link(&group, "other", 2));
        for number in 0..200 {
            guest.send(address(0), address(1), &[number; LEN]).await;
        }
        guest.send(address(0), address(2), b"passes").await;
        assert_eq!(other.payload().await, b"passes");
        assert_eq!(slow.payload().await, [0; LEN]);
        guest.send(address(0), address(1), b"last").await;
        let mut count = 1;
        while let payload = slow.payload().await
            && payload != b"last"
        {
            assert_eq!(payload, [count as u8; LEN]);
            count += 1;
        }
        assert!((MAX_BACKLOG_LEN / LEN..100).contains(&count), "{count}");
    });
}
