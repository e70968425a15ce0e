//! The pages that a clone used, which later clones prefetch.

use std::fs::File;

use serde::{Deserialize, Serialize};

use super::{PageSet, Pages, ordered_runs};
use crate::error::{During, Error, Result};
use crate::{NewFile, Section, SnapshotId, SnapshotInfo, StateReader};

/// An optional section of the state file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WorkingSet {
    /// The pages that the clone wrote.
    #[serde(deserialize_with = "ordered_runs::<_, { WorkingSet::MAX_COPIED_PAGES }>")]
    pub written: Vec<Pages>,
    /// A few ranges that cover all that it read or wrote.
    #[serde(deserialize_with = "ordered_runs::<_, { WorkingSet::MAX_READS }>")]
    pub used: Vec<Pages>,
}

impl Section for WorkingSet {
    const KIND: &'static str = "workset";
    const VERSION: u32 = 1;
}

impl WorkingSet {
    /// A disk is quickest with a few long reads, even if they include pages that nobody wants.
    pub const MAX_READS: usize = 256;
    /// Whatever a file says, no more of a clone's pages than this are made private ahead of time.
    pub const MAX_COPIED_PAGES: usize = 1 << 16;

    /// The working set of a clone that wrote these pages, and read or wrote those.
    pub fn new(written: &PageSet, used: &PageSet) -> Self {
        let mut written = written.runs();
        written.truncate(Self::MAX_COPIED_PAGES);
        Self { written, used: used.cover(Self::MAX_READS) }
    }

    /// How many pages were written.
    pub fn written_pages(&self) -> u64 {
        self.written.iter().map(|run| run.end - run.start).sum()
    }

    /// Publishes `new` as a copy of the state file that it replaces, with this as its working set.
    /// That state file must belong to snapshot `id`.
    pub fn store(&self, id: SnapshotId, new: NewFile) -> Result<()> {
        let path = new.target();
        let old_file = File::open(path).during(|| format!("open {path:?}"))?;
        let mut old = StateReader::read_from(&old_file)?;
        let info: SnapshotInfo = old.take()?;
        if info.id != id {
            return Err(Error::Invalid(format!(
                "{path:?} is not the snapshot that this clone came from"
            )));
        }
        old.take_all::<Self>()?;
        let mut sections = old.into_writer();
        sections.add(&info);
        sections.add(self);
        sections.write_to(new.file())?;
        new.publish_in_place()
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::StateWriter;

    #[test]
    fn a_stored_working_set_must_be_short_and_in_order() {
        let spaced = |count: u64| (0..count).map(|index| 2 * index..2 * index + 1).collect();
        let is_read = |written, used| {
            let (mut state, file) = (StateWriter::default(), tempfile::tempfile().unwrap());
            state.add(&WorkingSet { written, used });
            state.write_to(&file).unwrap();
            StateReader::read_from(&file).unwrap().take::<WorkingSet>().is_ok()
        };
        assert!(is_read(spaced(65_536), spaced(256)));
        assert!(!is_read(spaced(65_537), Vec::new()) && !is_read(Vec::new(), spaced(257)));
        for second in [0..1, Range { start: 9, end: 3 }, 2..u64::MAX] {
            assert!(!is_read(Vec::new(), vec![0..1, second]));
        }
    }
}
