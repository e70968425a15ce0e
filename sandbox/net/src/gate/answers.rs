//! Remembers which names the guest was given each address for.
//!
//! That is only a hint of which name it means. A flow that relies on it goes to the name, and not
//! to the address.

use std::collections::HashMap;
use std::net::IpAddr;

use calve_protocol::network::policy::HostName;

const MAX_ADDRESSES: usize = 1024;
const MAX_NAMES: usize = 8;

/// When the newer half is full, it replaces the older.
#[derive(Default)]
pub(super) struct Answers {
    newer: HashMap<IpAddr, Vec<HostName>>,
    older: HashMap<IpAddr, Vec<HostName>>,
}

impl Answers {
    pub(super) fn add(&mut self, name: &HostName, address: IpAddr) {
        let known = self.newer.remove(&address).or_else(|| self.older.remove(&address));
        let others = known.into_iter().flatten().filter(|other| other != name);
        let names = [name.clone()].into_iter().chain(others).take(MAX_NAMES).collect();
        if self.newer.len() == MAX_ADDRESSES {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.insert(address, names);
    }

    /// The latest comes first.
    pub(super) fn names_of(&self, address: IpAddr) -> &[HostName] {
        self.newer.get(&address).or_else(|| self.older.get(&address)).map_or(&[], Vec::as_slice)
    }
}
