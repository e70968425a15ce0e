//! Passes IPv4 frames between this guest and the other members of its group.
//!
//! This process has a socket to each member that runs, and no way to open another, so it can reach
//! no other group. The process at the other end may have been taken over by its own guest, and can
//! send only as the member that the socket was made for.

mod peer;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::io;
use std::net::Ipv4Addr;
use std::rc::Rc;

use calve_devices::virtio::frame_socket::{HEADER_LEN, MAX_LEN};
use calve_protocol::Subnet;
use calve_protocol::group::{self, Member, Peer};
use smoltcp::wire::{EthernetFrame, Ipv4Packet};
use tokio::task::spawn_local;

use self::peer::PeerLink;
use crate::stack::Stack;

/// A member's view of its group.
pub(crate) struct Group {
    own: Member,
    stack: Stack,
    /// The open links, oldest first. A member that is being rolled back has two. The newer one is
    /// used, and if the rollback fails, that closes.
    links: RefCell<Vec<Rc<PeerLink>>>,
}

impl Group {
    /// From here on, no frame for an address of the group's range goes anywhere else.
    pub(crate) fn join(own: Member, stack: &Stack) -> Rc<Self> {
        let group = Rc::new(Self { own, stack: stack.clone(), links: RefCell::default() });
        let router = group.clone();
        stack.divert(move |destination, frame| router.route(destination, frame));
        group
    }

    /// Passes frames to and from another member, until its end of the link closes.
    pub(crate) fn add(self: &Rc<Self>, peer: Peer) -> io::Result<()> {
        let (group, link) = (self.clone(), Rc::new(PeerLink::new(peer)?));
        self.links.borrow_mut().push(link.clone());
        spawn_local(async move {
            group.receive_from(&link).await;
            group.links.borrow_mut().retain(|other| !Rc::ptr_eq(other, &link));
        });
        Ok(())
    }

    /// The address of the member with this hostname, if that runs.
    pub(crate) fn address_of(&self, name: &str) -> Option<Ipv4Addr> {
        let links = self.links.borrow();
        let mut members = links.iter().rev().map(|link| &link.member).chain([&self.own]);
        members.find(|member| member.is_called(name)).map(|member| member.address)
    }

    /// A frame for a member that does not run is dropped without an answer, so that connections
    /// outlast its suspension.
    fn route(&self, destination: Ipv4Addr, frame: &[u8]) -> bool {
        let links = self.links.borrow();
        if let Some(link) = links.iter().rfind(|link| link.member.address == destination) {
            link.send(frame);
        }
        group::is_in_range(destination)
            && destination != Subnet::of_guest(self.own.address).gateway()
    }

    async fn receive_from(&self, link: &PeerLink) {
        // Only the part that frames reach takes any memory.
        let mut frame = Vec::with_capacity(MAX_LEN);
        while link.receive(&mut frame).await {
            if addresses(&frame) == Some((link.member.address, self.own.address)) {
                self.stack.deliver(&frame).await;
            }
        }
    }
}

/// The source and the destination of an IPv4 frame.
fn addresses(frame: &[u8]) -> Option<(Ipv4Addr, Ipv4Addr)> {
    let ethernet = EthernetFrame::new_checked(frame.get(HEADER_LEN..)?).ok()?;
    let packet = Ipv4Packet::new_checked(ethernet.payload()).ok()?;
    (packet.version() == 4).then(|| (packet.src_addr(), packet.dst_addr()))
}
