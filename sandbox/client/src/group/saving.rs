//! Snapshots and forks of a whole group, as of one instant.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use calve_home::Turn;
use calve_protocol::control::{Forked, Reply, Request, SnapshotCost};
use calve_protocol::group::{GroupManifest, Member, SavedMember, Stage};
use calve_protocol::{Fd, Text, channel, printable};
use calve_snapshot::chain::Chain;
use calve_snapshot::directory::GroupWriter;
use rustix::net::SendFlags;

use super::{Group, in_parallel};
use crate::error::{During, from_protocol, from_snapshot};
use crate::source::{GroupSource, MemberSource, Source};
use crate::{Builder, Result, Sandbox, SnapshotReport};

impl Group {
    /// Saves every member as of one instant, in a directory for [`Builder::from_group_snapshot`].
    /// The members pause briefly and keep running, and those that are suspended are resumed. If any
    /// cannot be saved, nothing is written.
    ///
    /// The report has the longest pause of any member.
    pub fn snapshot(&self, directory: impl AsRef<Path>) -> Result<SnapshotReport> {
        let writer = GroupWriter::create(directory.as_ref()).map_err(from_snapshot)?;
        let request = |member: &Member, barrier| Request::SnapshotInGroup {
            path: Text::new(writer.member(&member.name)),
            barrier,
        };
        let costs: Vec<SnapshotCost> = self.save(request, channel::receive)?;
        let mut saved = Vec::new();
        for (member, _) in &self.members {
            let chain = Chain::open(&writer.member(&member.name)).map_err(from_snapshot)?;
            saved.push(SavedMember {
                member: member.clone(),
                snapshot: chain.info().id.to_string(),
            });
        }
        let manifest = GroupManifest::new(saved).to_json().map_err(from_protocol)?;
        writer.publish(&manifest).map_err(from_snapshot)?;
        Ok(self.report(&costs))
    }

    /// Takes a snapshot that has no directory, and returns a builder whose
    /// [`start_group`](Builder::start_group) starts a copy of the group. Each member's copy inherits
    /// what a [fork](Sandbox::fork) of it alone would.
    pub fn fork(&self) -> Result<(Builder, SnapshotReport)> {
        let forks = self.save(|_, barrier| Request::ForkInGroup { barrier }, Forked::receive)?;
        let (mut members, mut costs) = (Vec::new(), Vec::new());
        for ((member, sandbox), forked) in self.members.iter().zip(forks) {
            let (Builder { source, inherited, secrets, .. }, cost) =
                sandbox.builder_of_fork(forked)?;
            members.push(MemberSource {
                member: member.clone(),
                source,
                inherited,
                secrets: secrets.inherited,
            });
            costs.push(cost);
        }
        let source = Source::Group(Arc::new(GroupSource::Fork(members)));
        Ok((Builder::new(source).home(self.home.clone()), self.report(&costs)))
    }

    /// Sends each member its request, keeps them in step, and returns their replies.
    fn save<T: Send>(
        &self,
        request: impl Fn(&Member, Fd) -> Request + Sync,
        receive: fn(&UnixStream) -> io::Result<Reply<T>>,
    ) -> Result<Vec<T>> {
        let _turn = self.home.take_turn(&self.name, Turn::Save)?;
        let pairs = self.members.iter().map(|_| UnixStream::pair());
        let (own, theirs): (Vec<_>, Vec<_>) =
            pairs.collect::<io::Result<_>>().during(|| "create a socket")?;
        let ask = |((member, sandbox), barrier): (&(Member, Sandbox), UnixStream)| {
            sandbox.connection.request_with(&request(member, Fd::new(barrier)), receive)
        };
        let (mut replies, first_to_fail) =
            in_parallel(self.members.iter().zip(theirs), ask, || keep_in_step(own));
        // The others have failed only because that one has.
        if let Some(index) = first_to_fail {
            let hostname = &self.members[index].0.name;
            replies.remove(index).map_err(|error| error.of_member(hostname))?;
            return Err(io::Error::from(io::ErrorKind::InvalidData))
                .during(|| format!("keep the member {hostname:?} in step with its group"));
        }
        let named = replies.into_iter().zip(&self.members);
        named
            .map(|(reply, (member, _))| reply.map_err(|error| error.of_member(&member.name)))
            .collect()
    }

    fn report(&self, costs: &[SnapshotCost]) -> SnapshotReport {
        let longest = |of: fn(&SnapshotCost) -> Duration| costs.iter().map(of).max();
        let mut warnings = Vec::new();
        for ((member, _), cost) in self.members.iter().zip(costs) {
            warnings.extend(
                cost.warnings.iter().map(|it| format!("{}: {}", member.name, printable(it))),
            );
        }
        SnapshotReport {
            pause: longest(|cost| cost.pause).unwrap_or_default(),
            frozen: longest(|cost| cost.frozen).unwrap_or_default(),
            bytes_copied_in_pause: costs
                .iter()
                .fold(0, |sum, cost| cost.bytes_copied_in_pause.saturating_add(sum)),
            warnings,
        }
    }
}

/// Lets the workers pass each stage once all have reached it. If one drops out, this returns its
/// index, and closing the sockets makes the others give up.
fn keep_in_step(workers: Vec<UnixStream>) -> Option<usize> {
    for _ in Stage::ALL {
        let has_failed = |mut worker: &UnixStream| worker.read_exact(&mut [0]).is_err();
        if let Some(index) = workers.iter().position(has_failed) {
            return Some(index);
        }
        for worker in &workers {
            // One that has gone is found at the next stage, or by its reply.
            let _ = rustix::net::send(worker, &[0], SendFlags::NOSIGNAL);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn no_worker_passes_a_stage_that_another_has_not_reached() {
        let (own, mut workers): (Vec<_>, Vec<_>) =
            (0..3).map(|_| UnixStream::pair().unwrap()).unzip();
        for (worker, stages) in workers.iter_mut().zip([4, 3, 4]) {
            worker.write_all(&vec![0; stages]).unwrap();
        }
        workers[1].shutdown(std::net::Shutdown::Write).unwrap();
        assert_eq!(keep_in_step(own), Some(1));
        let mut passed = Vec::new();
        workers[0].read_to_end(&mut passed).unwrap();
        assert_eq!(passed.len(), 3);
    }
}
