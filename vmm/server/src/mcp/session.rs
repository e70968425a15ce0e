//! The sandboxes of one MCP client, by the names that its model uses.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use calve_protocol::lock;
use calve_sandbox::{Builder, Sandbox};

use crate::fault::{Kind, Result, invalid};
use crate::turns::Turns;

const MAIN: &str = "main";

pub(super) struct Session {
    builder: Builder,
    limit: usize,
    /// It is held while a sandbox starts, so that the limit holds.
    members: Mutex<Members>,
    pub(super) interpreter_turns: Turns,
}

#[derive(Default)]
struct Members {
    by_name: BTreeMap<String, Arc<Sandbox>>,
    forks_made: u64,
}

impl Session {
    pub(super) fn new(builder: Builder, limit: usize) -> Self {
        Self { builder, limit, members: Mutex::default(), interpreter_turns: Turns::default() }
    }

    /// Without a name it is the main one, which is started if it is missing.
    pub(super) fn get(&self, name: Option<&str>) -> Result<Arc<Sandbox>> {
        let (name, mut members) = (name.unwrap_or(MAIN), lock(&self.members));
        if name == MAIN && !members.by_name.contains_key(MAIN) {
            self.check_room(&members)?;
            let started = self.builder.start().map_err(|it| Kind::Internal.because(it.to_string()));
            members.by_name.insert(MAIN.into(), Arc::new(started?));
        }
        members.by_name.get(name).cloned().ok_or_else(|| {
            let names = Vec::from_iter(members.by_name.keys().map(String::as_str)).join(", ");
            Kind::NotFound.because(format!("there is no sandbox {name:?}; there are: {names}"))
        })
    }

    /// Returns the fork's name.
    pub(super) fn fork(&self, parent: &Sandbox) -> Result<String> {
        let mut members = lock(&self.members);
        self.check_room(&members)?;
        let fork = parent.fork()?.0.start()?;
        members.forks_made += 1;
        let name = format!("fork-{}", members.forks_made);
        members.by_name.insert(name.clone(), Arc::new(fork));
        Ok(name)
    }

    fn check_room(&self, members: &Members) -> Result<()> {
        match members.by_name.len() < self.limit {
            true => Ok(()),
            false => invalid(format!("the limit is {} sandboxes; remove one", self.limit)),
        }
    }

    /// It ends once no call is using it.
    pub(super) fn remove(&self, name: &str) -> Result<()> {
        let removed = lock(&self.members).by_name.remove(name);
        removed
            .map(drop)
            .ok_or_else(|| Kind::NotFound.because(format!("there is no sandbox {name:?}")))
    }

    pub(super) fn close(&self) {
        lock(&self.members).by_name.clear();
    }
}
