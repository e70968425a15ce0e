//! Snapshots and forks of a running sandbox.

use std::path::Path;
use std::time::Duration;

use calve_home::Directory;
use calve_protocol::control::{Forked, Request, SnapshotCost};
use calve_protocol::settings::{Origin, Settings};
use calve_protocol::{Text, printable};
use serde::de::IgnoredAny;

use crate::error::{During, from_protocol};
use crate::secrets::Inherited;
use crate::source::{OpenSnapshot, Source};
use crate::{Builder, Result, Sandbox};

/// What a snapshot or a fork cost the sandbox.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SnapshotReport {
    /// How long its vCPUs were stopped.
    pub pause: Duration,
    /// The longest that its processes were frozen, which includes the pause.
    pub frozen: Duration,
    /// The RAM that was copied during the pause. It is large if the guest dirties pages faster than
    /// pre-copy saves them.
    pub bytes_copied_in_pause: u64,
    /// A message for each process whose random number generators may not be reseeded in clones.
    pub warnings: Vec<String>,
}

impl SnapshotReport {
    fn of(cost: SnapshotCost) -> Self {
        let SnapshotCost { pause, frozen, bytes_copied_in_pause, warnings } = cost;
        let warnings = warnings.iter().map(printable).collect();
        Self { pause, frozen, bytes_copied_in_pause, warnings }
    }
}

impl Sandbox {
    /// Saves the RAM, devices and disk as of one instant, in a directory that holds all that a
    /// clone needs. The sandbox pauses briefly and keeps running.
    pub fn snapshot(&self, directory: impl AsRef<Path>) -> Result<SnapshotReport> {
        let request = Request::Snapshot { path: absolute(directory)?, parent: None };
        self.connection.request(&request).map(SnapshotReport::of)
    }

    /// As [`Self::snapshot`], but saves only the RAM that differs from the snapshot `parent`. The
    /// new snapshot finds its parent by a relative path, so move the two together.
    pub fn snapshot_diff(
        &self,
        directory: impl AsRef<Path>,
        parent: impl AsRef<Path>,
    ) -> Result<SnapshotReport> {
        let request =
            Request::Snapshot { path: absolute(directory)?, parent: Some(absolute(parent)?) };
        self.connection.request(&request).map(SnapshotReport::of)
    }

    /// Takes a snapshot that has no directory, and returns a builder for clones of it. The snapshot
    /// lasts as long as the builder, its copies and those clones.
    ///
    /// The clones get this sandbox's deadline and limits, unless the builder is given others.
    pub fn fork(&self) -> Result<(Builder, SnapshotReport)> {
        let forked = self.connection.request_with(&Request::Fork, Forked::receive)?;
        let (builder, cost) = self.builder_of_fork(forked)?;
        Ok((builder, SnapshotReport::of(cost)))
    }

    pub(crate) fn builder_of_fork(&self, forked: Forked) -> Result<(Builder, SnapshotCost)> {
        let Forked { cost, manifest, snapshot } = forked;
        manifest.check().map_err(from_protocol)?;
        let source = Source::Fork(Box::new(OpenSnapshot {
            manifest,
            fds: snapshot,
            id: None,
            streamed_from: None,
        }));
        let record = self.connection.directory.current_record().ok().flatten();
        let parent = &record.as_ref().unwrap_or(&self.connection.record).info;
        let mut builder = Builder::new(source).home(self.home.clone());
        let sealed = self.connection.directory.file(Directory::SECRETS);
        builder.secrets.inherited = Inherited::open(&parent.settings.secrets, &sealed)?;
        builder.inherited = Settings {
            limits: parent.settings.limits,
            deadline: parent.settings.deadline,
            origin: Some(Origin::Fork { parent: parent.name.clone() }),
            ..Settings::default()
        };
        Ok((builder, cost))
    }

    /// Records in `snapshot`, of which this sandbox must be a clone, the pages that it has used so
    /// far. Later clones with the same [job](Builder::job), or likewise with none, prefetch those.
    pub fn record_working_set(&self, snapshot: impl AsRef<Path>) -> Result<()> {
        let request = Request::RecordWorkingSet { snapshot: absolute(snapshot)? };
        self.connection.request::<IgnoredAny>(&request).map(drop)
    }
}

/// The supervisor has a different working directory.
fn absolute(path: impl AsRef<Path>) -> Result<Text> {
    let path = path.as_ref();
    std::path::absolute(path).map(Text::new).during(|| format!("resolve {path:?}"))
}
