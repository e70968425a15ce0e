//! Gives a sandbox its place in a group, and links its VM to those of the other members.

use std::io;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use calve_home::{Directory, GroupLock, Turn};
use calve_protocol::control::{Reply, Request};
use calve_protocol::group::{MAX_MEMBERS, Member, Membership, Peer, member_addresses};
use calve_protocol::{Fd, channel};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

use super::plan::Plan;
use crate::error::{During, from_protocol};
use crate::{Error, Result};

/// A supervisor that takes longer is busy or has been stopped, and finds its link when it goes on.
const LINK_TIMEOUT: Duration = Duration::from_secs(1);

impl Plan<'_> {
    /// For a new sandbox of this name. The turn must be kept until its supervisor has started, since
    /// only then do others see it.
    pub(super) fn join_group(&mut self, name: &str) -> Result<Option<GroupLock>> {
        let Some(group) = &self.builder.group else { return Ok(None) };
        let turn = self.home.take_turn(group, Turn::Join)?;
        let others = self.home.registry()?.members(group).map_err(from_protocol)?;
        if let Some((.., holder)) = others.iter().find(|(member, ..)| member.is_called(name)) {
            return Err(match &holder.info.name {
                same if same == name => Error::AlreadyExists(name.into()),
                holder => Error::Config(format!(
                    "the sandbox {holder:?} has the hostname {name:?} in the group {group:?}; choose \
                     another name"
                )),
            });
        }
        let is_free = |address: &_| others.iter().all(|(member, ..)| member.address != *address);
        let address = member_addresses().find(is_free).ok_or_else(|| {
            Error::Config(format!(
                "the group {group:?} has {MAX_MEMBERS} members, which is the limit"
            ))
        })?;
        let member = Member { name: name.into(), address };
        for (other, directory, _) in &others {
            self.link(&member, other, directory)?;
        }
        self.settings.group = Some(Membership { group: group.clone(), member });
        Ok(Some(turn))
    }

    /// The same for a member that is getting another VM.
    pub(super) fn rejoin_group(&mut self) -> Result<Option<GroupLock>> {
        let Some(Membership { group, member }) = self.settings.group.clone() else {
            return Ok(None);
        };
        let turn = self.home.take_turn(&group, Turn::Join)?;
        for (other, directory, _) in self.home.registry()?.members(&group).map_err(from_protocol)? {
            if other != member {
                self.link(&member, &other, &directory)?;
            }
        }
        Ok(Some(turn))
    }

    /// A member that has no VM makes the link itself when it gets one. One that is being rolled back
    /// has two, and either may be the one that stays.
    fn link(&mut self, own: &Member, other: &Member, directory: &Directory) -> Result<()> {
        let [_, [control, parked_control]] = Directory::PARKED_SOCKETS;
        let known = self.peers.len();
        // Its socket may be parked between the first two attempts.
        for (attempt, socket) in [parked_control, control, parked_control].into_iter().enumerate() {
            if attempt == 2 && self.peers.len() > known {
                break;
            }
            let [link, theirs] = new_link()?;
            let offer = || {
                let supervisor = UnixStream::connect(directory.file(socket))?;
                channel::send(
                    &supervisor,
                    &Request::Link(Peer { member: own.clone(), link: theirs }),
                )?;
                if socket == control {
                    supervisor.set_read_timeout(Some(LINK_TIMEOUT))?;
                    // If it has ended meanwhile, the link is closed, and does no harm.
                    let _ = channel::receive::<Reply<()>>(&supervisor);
                }
                io::Result::Ok(())
            };
            match offer() {
                Err(error) if has_no_supervisor(&error) => continue,
                offered => offered.during(|| format!("reach the member {:?}", other.name))?,
            }
            self.peers.push(Peer { member: other.clone(), link });
        }
        Ok(())
    }
}

fn has_no_supervisor(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound};
    matches!(error.kind(), NotFound | ConnectionRefused | ConnectionReset | BrokenPipe)
}

/// The two ends of a [`Peer::link`].
pub(crate) fn new_link() -> Result<[Fd; 2]> {
    let pair = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None);
    Ok(<[_; 2]>::from(pair.during(|| "create a socket")?).map(Fd::new))
}
