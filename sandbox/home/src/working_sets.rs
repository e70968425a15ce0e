//! The cache of working sets that calve has learned from real clones.
//!
//! Each snapshot has a directory, named by its id. In it, a file holds the working set of each job,
//! and another that of a clone's start. A page is copied ahead if two of the first three clones
//! wrote it, so no single clone can add a page or take one away. Their reports wait in `NAME.seen` until
//! the third has come. Any file may be deleted at any time, and is then learned again.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use calve_protocol::launch::JobId;
use calve_snapshot::memory::{HUGE_PAGE_PAGES, PageSet, Pages, WorkingSet};
use calve_snapshot::{SnapshotId, StateReader, StateWriter};

const VOTERS: usize = 3;
const MAX_SNAPSHOTS: usize = 64;
const MAX_FILES: usize = 64;
const SEEN: &str = "seen";

/// What a working set is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Subject {
    /// Any clone, until it has its identity.
    Start,
    /// The clones that do one job.
    Job(JobId),
    /// The clones whose job is not known. This one is only ever recorded, since they may differ.
    Unnamed,
}

impl Subject {
    fn file_name(self) -> String {
        match self {
            Self::Start => "start".into(),
            Self::Job(JobId(id)) => format!("{id:016x}"),
            Self::Unnamed => "unnamed".into(),
        }
    }

    /// A clone that writes more pages has not shown what the next one should wait for.
    fn max_written_pages(self) -> u64 {
        match self {
            Self::Start => (8 << 20) / 4096,
            Self::Job(_) | Self::Unnamed => (64 << 20) / 4096,
        }
    }
}

/// One snapshot's part of the cache.
#[derive(Debug)]
pub struct WorkingSets {
    directory: PathBuf,
}

impl WorkingSets {
    /// That of `snapshot`, in the cache at `path`. Neither need exist yet.
    pub fn of(path: &Path, snapshot: SnapshotId) -> Self {
        Self { directory: path.join(snapshot.to_string()) }
    }

    /// Creates its directory. Nothing else does, so that a teardown brings back no deleted home.
    pub fn create(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.directory)
    }

    /// The file of a working set that is known. It has one [`WorkingSet`] section.
    pub fn open(&self, subject: Subject) -> Option<File> {
        File::open(self.path(subject)).ok()
    }

    /// Whether more clones should report on it.
    pub fn is_learning(&self, subject: Subject) -> bool {
        let path = self.path(subject);
        // A power cut can leave a file empty.
        !path.metadata().is_ok_and(|file| file.len() > 0) || path.with_extension(SEEN).exists()
    }

    /// The job that a clone last ended with.
    pub fn latest_job(&self) -> Option<JobId> {
        let job_of = |path: PathBuf| u64::from_str_radix(path.file_stem()?.to_str()?, 16).ok();
        newest_first(&self.directory).into_iter().find_map(job_of).map(JobId)
    }

    /// Notes that a clone has used `subject`. If that is still being learned, `measure` gives the
    /// clone's working set, unless it cannot.
    pub fn learn(
        &self,
        subject: Subject,
        measure: impl FnOnce() -> Option<WorkingSet>,
    ) -> io::Result<()> {
        let (lock, path) = (self.lock()?, self.path(subject));
        let seen_path = path.with_extension(SEEN);
        let mut seen = read(&seen_path);
        if seen.is_empty() && !read(&path).is_empty() {
            lock.set_modified(SystemTime::now())?;
            return File::open(&path)?.set_modified(SystemTime::now());
        }
        seen.extend(measure());
        if seen.len() >= 2 {
            write(&path, &[agreed(&seen, subject.max_written_pages())])?;
        }
        if seen.len() < VOTERS { write(&seen_path, &seen) } else { remove(&seen_path) }?;
        self.evict();
        Ok(())
    }

    /// Sets a working set that the user has vouched for.
    pub fn record(&self, subject: Subject, working_set: &WorkingSet) -> io::Result<()> {
        let (_lock, path) = (self.lock()?, self.path(subject));
        write(&path, std::slice::from_ref(working_set))?;
        remove(&path.with_extension(SEEN))?;
        self.evict();
        Ok(())
    }

    fn path(&self, subject: Subject) -> PathBuf {
        self.directory.join(subject.file_name())
    }

    fn lock(&self) -> io::Result<File> {
        let directory = File::open(&self.directory)?;
        directory.lock().map(|()| directory)
    }

    /// Jobs that have been seen only once go first, so that a stream of them displaces no set.
    fn evict(&self) {
        let mut files = newest_first(&self.directory);
        let is_start = |path: &PathBuf| path.with_extension("") == self.path(Subject::Start);
        files.retain(|path| !is_start(path));
        let (known, seen_once): (Vec<_>, Vec<_>) =
            files.into_iter().partition(|path| path.with_extension("").exists());
        for path in known.iter().skip(MAX_FILES).chain(seen_once.iter().skip(MAX_FILES)) {
            let _ = fs::remove_file(path);
        }
        let snapshots = self.directory.parent().map(newest_first).unwrap_or_default();
        let is_id = |path: &&PathBuf| {
            let name = path.file_name().and_then(|name| name.to_str());
            name.is_some_and(|name| name.len() == 32 && u128::from_str_radix(name, 16).is_ok())
        };
        for path in snapshots.iter().filter(is_id).skip(MAX_SNAPSHOTS) {
            let _ = fs::remove_dir_all(path);
        }
    }
}

/// The pages that at least two of the clones agree on. If too many were written, none is copied.
fn agreed(seen: &[WorkingSet], max_written_pages: u64) -> WorkingSet {
    let vote = |runs_of: fn(&WorkingSet) -> &Vec<Pages>| {
        let (mut once, mut twice) = (PageSet::default(), PageSet::default());
        for set in seen {
            let pages: PageSet = runs_of(set).iter().cloned().collect();
            twice.merge(&once.intersection(&pages));
            once.merge(&pages);
        }
        (once, twice)
    };
    let (_, written) = vote(|set| &set.written);
    let written = Some(written).filter(|written| written.count() <= max_written_pages);
    // A first write in a huge page unmaps the rest of it, so a clone that did not prefetch can miss
    // reads there. In the huge pages that are agreed on, one clone's word is enough for a read.
    let (used_once, used_twice) = vote(|set| &set.used);
    let round_out = |run: Pages| {
        run.start / HUGE_PAGE_PAGES * HUGE_PAGE_PAGES..run.end.next_multiple_of(HUGE_PAGE_PAGES)
    };
    let agreed_huge_pages: PageSet = used_twice.runs().into_iter().map(round_out).collect();
    WorkingSet::new(&written.unwrap_or_default(), &used_once.intersection(&agreed_huge_pages))
}

/// A file that is missing or damaged holds none.
fn read(path: &Path) -> Vec<WorkingSet> {
    let sets = || StateReader::read_from(&File::open(path).ok()?).ok()?.take_all().ok();
    sets().unwrap_or_default()
}

fn write(path: &Path, sets: &[WorkingSet]) -> io::Result<()> {
    let mut sections = StateWriter::default();
    for set in sets {
        sections.add(set);
    }
    let new = path.with_file_name(".new");
    sections.write_to(&File::create(&new)?).map_err(io::Error::other)?;
    fs::rename(new, path)
}

fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

fn newest_first(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut dated: Vec<_> = entries
        .filter_map(|entry| Some((entry.metadata().ok()?.modified().ok()?, entry.path())))
        .collect();
    dated.sort_unstable();
    dated.into_iter().rev().map(|(_, path)| path).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const JOB: Subject = Subject::Job(JobId(7));

    fn in_cache(cache: &tempfile::TempDir, number: usize) -> WorkingSets {
        let sets = WorkingSets { directory: cache.path().join(format!("{number:032x}")) };
        sets.create().map(|()| sets).unwrap()
    }

    fn report(sets: &WorkingSets, subject: Subject, pages: Pages) {
        let runs = Vec::from_iter(Some(pages).filter(|pages| !pages.is_empty()));
        sets.learn(subject, || Some(WorkingSet { written: runs.clone(), used: runs })).unwrap();
    }

    fn written(sets: &WorkingSets, subject: Subject) -> Option<Vec<(u64, u64)>> {
        let set: WorkingSet = StateReader::read_from(&sets.open(subject)?).unwrap().take().unwrap();
        Some(set.written.iter().map(|run| (run.start, run.end)).collect())
    }

    #[test]
    fn one_clone_can_neither_add_a_page_nor_take_one_away() {
        let cache = tempfile::tempdir().unwrap();
        for (number, (hostile, turn)) in
            [(0..9000, 0), (0..9000, 2), (0..0, 0), (0..0, 1)].into_iter().enumerate()
        {
            let sets = in_cache(&cache, number);
            for clone in 0..VOTERS {
                assert!(sets.is_learning(JOB));
                report(&sets, JOB, if clone == turn { hostile.clone() } else { 10..20 });
                assert!(written(&sets, JOB).is_none_or(|it| it.is_empty() || it == [(10, 20)]));
            }
            assert!(!sets.is_learning(JOB));
            sets.learn(JOB, || panic!("a fourth clone was measured")).unwrap();
            assert_eq!(written(&sets, JOB), Some(vec![(10, 20)]));
        }
    }

    #[test]
    fn a_set_past_its_limit_copies_nothing_and_a_damaged_one_is_learned_again() {
        let cache = tempfile::tempdir().unwrap();
        let sets = in_cache(&cache, 0);
        (0..VOTERS).for_each(|_| report(&sets, Subject::Start, 0..2049));
        assert_eq!(written(&sets, Subject::Start), Some(Vec::new()));
        fs::write(sets.path(Subject::Start), "").unwrap();
        assert!(sets.is_learning(Subject::Start));
        (0..2).for_each(|_| report(&sets, Subject::Start, 0..2048));
        assert_eq!(written(&sets, Subject::Start), Some(vec![(0, 2048)]));
    }

    #[test]
    fn the_cache_is_bounded_and_passing_jobs_displace_no_set() {
        let cache = tempfile::tempdir().unwrap();
        let sets = in_cache(&cache, 0);
        (0..VOTERS).for_each(|_| report(&sets, JOB, 1..2));
        (100..300).for_each(|id| report(&sets, Subject::Job(JobId(id)), 1..2));
        assert_eq!(fs::read_dir(&sets.directory).unwrap().count(), MAX_FILES + 1);
        assert_eq!(written(&sets, JOB), Some(vec![(1, 2)]));

        fs::create_dir(cache.path().join("not calve's")).unwrap();
        (1..100).for_each(|number| report(&in_cache(&cache, number), JOB, 1..2));
        assert_eq!(fs::read_dir(cache.path()).unwrap().count(), MAX_SNAPSHOTS + 1);
    }
}
