//! Groups: sandboxes on one private network, which are saved and cloned together.
//!
//! A group has no process or file of its own. Its members are the sandboxes whose records name it,
//! and each pair of them that run has a socket between their network processes.

use std::io::Read;
use std::net::Ipv4Addr;
use std::path::Path;

use calve_snapshot::chain::Chain;
use calve_snapshot::directory::{DirectoryReader, GROUP_MANIFEST, member_of};
use serde::{Deserialize, Serialize};

use crate::error::{During, Error, Result};
use crate::fd::Fd;
use crate::subnet::Subnet;

/// The most sandboxes that a group can have.
pub const MAX_MEMBERS: usize = 32;
/// The most bytes in the name of a sandbox, a member or a group, as in a label of DNS.
pub const MAX_NAME_LEN: usize = 63;
/// How many bytes of frames a network process keeps for each member that is slow to take them.
pub const MAX_BACKLOG_LEN: usize = 1 << 20;
/// What those backlogs and their sockets' buffers can take in all.
pub const MAX_MEMORY_BYTES: u64 = (MAX_MEMBERS * 2 * MAX_BACKLOG_LEN) as u64;
/// Where the members' /30 networks begin, in every group.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 213, 0, 0);

const VERSION: u32 = 1;
const MAX_MANIFEST_LEN: u64 = 64 << 10;

/// Whether a name can be that of a directory, and a hostname.
pub fn is_plain_name(name: &str) -> bool {
    let is_plain = |character: char| character.is_ascii_alphanumeric() || "-_.".contains(character);
    name.len() <= MAX_NAME_LEN
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(is_plain)
}

/// Every address that a member can have, in order.
pub fn member_addresses() -> impl Iterator<Item = Ipv4Addr> {
    let first = Subnet::of_guest(FIRST_ADDRESS).index();
    (first..).take(MAX_MEMBERS).map(|index| Subnet::nth(index).guest())
}

/// Whether an address is in the /30 of any possible member.
pub fn is_in_range(address: Ipv4Addr) -> bool {
    address.to_bits().wrapping_sub(FIRST_ADDRESS.to_bits()) < 4 * MAX_MEMBERS as u32
}

/// A sandbox as the rest of its group knows it. Its copy in a copy of the group has the same.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    /// Its hostname, which is the name that the sandbox had when it joined.
    pub name: String,
    /// One of [`member_addresses`].
    pub address: Ipv4Addr,
}

impl Member {
    /// Whether DNS would take `name` for its own.
    pub fn is_called(&self, name: &str) -> bool {
        self.name.trim_end_matches('.').eq_ignore_ascii_case(name.trim_end_matches('.'))
    }
}

/// A sandbox's place in a group. Its record holds this, so fields are only ever added.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    /// The group's name.
    pub group: String,
    /// What it is in that group.
    pub member: Member,
}

/// The way to another member.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Peer {
    /// Who is at the other end.
    pub member: Member,
    /// A `SOCK_SEQPACKET` socket, on which each message is a frame with its virtio header.
    pub link: Fd,
}

/// The points of a group's snapshot that no member passes before all have reached them.
///
/// Each worker has a socket to the client that takes the snapshot. It sends a byte when it reaches
/// a stage, and gets one when all have. If the socket closes, the snapshot has failed.
#[derive(Clone, Copy, Debug)]
pub enum Stage {
    /// Little of its RAM is left to copy. Its guest runs as usual.
    PreCopied,
    /// Its processes are frozen, so that they give its kernel nothing more to send.
    Frozen,
    /// The frames that were on their way have arrived.
    Settled,
    /// It is paused. Since none goes on before all are, none is saved with a frame that another
    /// sent after it was saved itself.
    Paused,
}

impl Stage {
    /// Every stage, in order.
    pub const ALL: [Self; 4] = [Self::PreCopied, Self::Frozen, Self::Settled, Self::Paused];
}

/// `group.json`: the members in a group's snapshot.
#[derive(Debug, Serialize, Deserialize)]
pub struct GroupManifest {
    version: u32,
    /// In the order of their addresses.
    pub members: Vec<SavedMember>,
}

/// One member in a group's snapshot.
#[derive(Debug, Serialize, Deserialize)]
pub struct SavedMember {
    /// Its name and address.
    #[serde(flatten)]
    pub member: Member,
    /// The id of its snapshot, which shows that this is of the same instant as the others.
    pub snapshot: String,
}

impl SavedMember {
    /// Opens its snapshot in the group's snapshot at `group`.
    pub fn open(&self, group: &Path) -> calve_snapshot::Result<Chain> {
        let path = member_of(group, &self.member.name);
        let refusal = |problem| calve_snapshot::Error::Invalid(format!("{path:?} {problem}"));
        // It could lead to any snapshot of whoever opens a group's from elsewhere.
        if path.ancestors().take(2).any(Path::is_symlink) {
            return Err(refusal("is behind a symbolic link; copy the directory in"));
        }
        let chain = Chain::open(&path)?;
        if chain.info().id.to_string() != self.snapshot {
            return Err(refusal("was not saved together with the rest of its group"));
        }
        Ok(chain)
    }
}

impl GroupManifest {
    /// The manifest of these members.
    pub fn new(members: Vec<SavedMember>) -> Self {
        Self { version: VERSION, members }
    }

    /// The content of `group.json`.
    pub fn to_json(&self) -> Result<Vec<u8>> {
        serde_json::to_vec_pretty(self).during(|| "encode group.json")
    }

    /// Reads and checks that of the group's snapshot at `path`, which may be hostile.
    pub fn open(path: &Path) -> Result<Self> {
        Self::read(DirectoryReader::open(path)?.file(GROUP_MANIFEST)?)
    }

    fn read(file: impl Read) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let mut json = Vec::new();
        file.take(MAX_MANIFEST_LEN + 1).read_to_end(&mut json).during(|| "read group.json")?;
        if json.len() as u64 > MAX_MANIFEST_LEN {
            return Err(damaged(format_args!("it is longer than {} KiB", MAX_MANIFEST_LEN >> 10)));
        }
        let Versioned { version } = serde_json::from_slice(&json).map_err(damaged)?;
        if version != VERSION {
            return Err(Error::Config(format!(
                "the snapshot's group.json is version {version}, and this calve reads {VERSION}; \
                 upgrade calve"
            )));
        }
        let manifest: Self = serde_json::from_slice(&json).map_err(damaged)?;
        manifest.check().map(|()| manifest)
    }

    fn check(&self) -> Result<()> {
        let count = self.members.len();
        if !(1..=MAX_MEMBERS).contains(&count) {
            return Err(damaged(format_args!(
                "a group has 1 to {MAX_MEMBERS} members, not {count}"
            )));
        }
        for (index, SavedMember { member, .. }) in self.members.iter().enumerate() {
            let Member { name, address } = member;
            let mut earlier = self.members[..index].iter().map(|saved| &saved.member);
            if !is_plain_name(name) {
                return Err(damaged(format_args!("no member can be called `{name}`")));
            } else if !member_addresses().any(|possible| possible == *address) {
                return Err(damaged(format_args!("no member can have the address {address}")));
            } else if earlier.any(|other| other.is_called(name) || other.address == *address) {
                return Err(damaged(format_args!("`{name}` has another's name or address")));
            }
        }
        Ok(())
    }
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    let cause = cause.to_string();
    // It may quote the file.
    let start = cause.chars().take(200).flat_map(char::escape_debug);
    Error::Config(format!("the snapshot's group.json is damaged: {}", String::from_iter(start)))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn member(name: &str, address: &str) -> Value {
        json!({"name": name, "address": address, "snapshot": "0"})
    }

    fn read(version: u32, members: &[Value]) -> Result<GroupManifest> {
        GroupManifest::read(json!({"version": version, "members": members}).to_string().as_bytes())
    }

    #[test]
    fn the_range_holds_the_members_and_their_gateways_and_no_more() {
        let all = Vec::from_iter(member_addresses().map(|address| address.to_string()));
        assert_eq!([&all[0], &all[1], &all[31]], ["10.213.0.2", "10.213.0.6", "10.213.0.126"]);
        let within = ["10.212.255.255", "10.213.0.0", "10.213.0.127", "10.213.0.128"];
        assert_eq!(within.map(|it| is_in_range(it.parse().unwrap())), [false, true, true, false]);
    }

    #[test]
    fn a_manifest_that_no_group_could_have_is_refused_in_a_short_line() {
        let db = member("db", "10.213.0.2");
        assert_eq!(read(1, std::slice::from_ref(&db)).unwrap().members[0].member.name, "db");
        for (version, members, cause) in [
            (2, vec![db.clone()], "upgrade calve"),
            (1, vec![], "not 0"),
            (1, vec![db.clone(); 33], "not 33"),
            (1, vec![db.clone(); 9999], "longer than 64 KiB"),
            (1, vec![member("../db", "10.213.0.2")], "no member can be called"),
            (1, vec![member(&"\x1b[2J".repeat(999), "10.213.0.2")], "no member can be called"),
            (1, vec![member("db", "169.254.169.254")], "the address 169.254.169.254"),
            (1, vec![member("db", "10.213.0.1")], "the address 10.213.0.1"),
            (1, vec![db.clone(), member("DB.", "10.213.0.6")], "name or address"),
            (1, vec![db.clone(), member("app", "10.213.0.2")], "name or address"),
        ] {
            let error = read(version, &members).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
            assert!(error.len() < 2000 && !error.contains(char::is_control), "{error:?}");
        }
    }
}
