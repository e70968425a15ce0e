//! Makes a snapshot directory from a store.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{fs, io};

use calve_snapshot::Unfinished;
use calve_snapshot::directory::DirectoryWriter;

use crate::download::Download;
use crate::error::cannot;
use crate::hash::Hash;
use crate::{Cache, Progress, Result, Store, directory, parallel};

/// Downloads into a work directory beside `target`, and then publishes it. If that is interrupted,
/// a later pull resumes it. The cache is only read.
pub fn pull(store: &Store, target: &Path, cache: &Cache, progress: &Progress<'_>) -> Result<()> {
    // This also keeps other writers of the target away.
    let mut snapshot = DirectoryWriter::create(target)?;
    let directory = work_directory(snapshot.target());
    let can_resume = can_resume(&directory).map_err(cannot("download into", &directory))?;
    let unfinished = Unfinished::track(&directory, |path| fs::remove_dir_all(path), || Ok(()));
    let _unfinished = unfinished.map_err(cannot("download into", &directory))?;
    let hash = store.resolve()?;
    if !(can_resume && directory::has_manifest(&directory, &hash)) {
        directory::prepare(&directory, &store.manifest(&hash)?.1)?;
    }
    let download = Download::open(&directory, &cache.recent())?;

    let len = |index: &usize| download.pieces[*index].len as u64;
    let has_arrived = download.arrivals();
    let missing: Vec<_> = (0..has_arrived.len()).filter(|&index| !has_arrived[index]).collect();
    let total = download.manifest.bytes();
    let done = AtomicU64::new(total - missing.iter().map(len).sum::<u64>());
    parallel::for_each(&missing, |index| {
        download.fetch(store, *index)?;
        progress(done.fetch_add(len(index), Relaxed) + len(index), total);
        Ok(())
    })?;
    download.finish()?;

    for (listing, file) in download.manifest.files.iter().zip(&download.files) {
        snapshot.add_existing(&listing.name, file)?;
    }
    // Publishing lets the next pull in, which must wait until the directory has gone.
    let lock =
        directory::open(&directory).and_then(|directory| directory.lock().map(|()| directory));
    let _lock = lock.map_err(cannot("lock", &directory))?;
    snapshot.publish()?;
    // The pull has succeeded, and the next one removes what is left.
    let _ = directory::remove(&directory);
    Ok(())
}

pub(crate) fn work_directory(target: &Path) -> PathBuf {
    let tag = Hash::of(target.file_name().unwrap_or_default().as_bytes());
    target.with_file_name(format!(".calve-pull-{}", &tag.as_str()[..16]))
}

/// Whether an earlier pull left `directory` unpublished. Anybody can predict its name, so one that
/// somebody else could have filled is an error.
pub(crate) fn can_resume(directory: &Path) -> io::Result<bool> {
    let check = || {
        let (found, user) = (fs::symlink_metadata(directory)?, rustix::process::geteuid());
        if !found.is_dir() || found.uid() != user.as_raw() || found.mode() & 0o077 != 0 {
            let cause = "it is not a directory that is private to this user; remove it";
            return Err(io::Error::other(cause));
        }
        let handle = directory::open(directory)?;
        handle.lock()?;
        // A file with a second name is part of a published snapshot, and must not be written.
        Ok(handle.metadata()?.nlink() > 0 && directory::linked_files(directory).next().is_none())
    };
    check().or_else(|error| match error.kind() {
        io::ErrorKind::NotFound => Ok(false),
        _ => Err(error),
    })
}
