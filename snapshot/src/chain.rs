//! Opens a snapshot directory together with the parents that a diff depends on.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use crate::directory::{
    DIFF, DirectoryReader, GROUP_MANIFEST, MEMORY, MEMORY_DIFF, STATE, member_of, seal,
};
use crate::error::{Error, Result};
use crate::info::Diff;
pub use crate::info::{SnapshotId, SnapshotInfo};
use crate::memory::{Image, MAX_PAGES, Pages};

/// The most diffs over one flat snapshot.
pub const MAX_DIFFS: usize = 32;

/// One directory of a chain.
#[derive(Debug)]
pub struct Link {
    /// The directory.
    pub directory: DirectoryReader,
    /// Its id and size.
    pub info: SnapshotInfo,
    /// If it is a diff, the pages that it holds.
    pub runs: Option<Vec<Pages>>,
}

/// A snapshot directory and its ancestors, open and known to belong together.
#[derive(Debug)]
pub struct Chain {
    /// The snapshot itself, and then each parent.
    pub links: Vec<Link>,
    /// Its RAM.
    pub image: Image,
}

impl Chain {
    /// Opens a snapshot directory, whether it is a diff or not. Parents are checked by their ids,
    /// and nothing is hashed.
    pub fn open(path: &Path) -> Result<Self> {
        let (mut link, mut memory, mut diff) = open_link(path)?;
        let mut links = Vec::new();
        let mut diffs = Vec::new();
        while let Some(Diff { parent, parent_path, runs }) = diff {
            if diffs.len() == MAX_DIFFS {
                return Err(Error::Invalid(format!(
                    "{path:?} is at the end of a chain of more than {MAX_DIFFS} diffs"
                )));
            }
            let child = link.directory.path().to_owned();
            let location = child.join(OsString::from_vec(parent_path));
            let location = location.canonicalize().unwrap_or(location);
            let bad_parent = |problem| {
                Error::Invalid(format!(
                    "{child:?} is a diff, and its parent {location:?} {problem}"
                ))
            };
            diffs.push((memory, runs.clone()));
            links.push(Link { runs: Some(runs), ..link });
            (link, memory, diff) = open_link(&location)
                .map_err(|error| bad_parent(format!("is missing or damaged: {error}")))?;
            if link.info.id != parent {
                let found = link.info.id;
                return Err(bad_parent(format!(
                    "has changed: it is snapshot {found}, and was {parent}"
                )));
            }
        }
        links.push(link);
        links[0].directory.parents = links[1..].iter().map(|link| link.directory.clone()).collect();

        let mut image = Image::flat(memory);
        for (file, runs) in diffs.into_iter().rev() {
            image = image.with_diff(file, &runs);
        }
        Ok(Self { links, image })
    }

    /// Opens a snapshot in the cache of stores. Until it is complete, its RAM may only be used
    /// through a `calve_memory::Stream`.
    pub fn open_cached(path: &Path) -> Result<Self> {
        let directory = DirectoryReader::open(path)?;
        let info = read_info(&directory)?;
        let image = Image::flat(directory.cached_memory()?);
        Ok(Self { image, links: vec![Link { directory, info, runs: None }] })
    }

    /// The snapshot's own directory.
    pub fn directory(&self) -> &DirectoryReader {
        &self.links[0].directory
    }

    /// The snapshot's id and size.
    pub fn info(&self) -> SnapshotInfo {
        self.links[0].info
    }
}

/// Opens one directory, with its memory file and any `diff`, and checks that they belong together.
fn open_link(path: &Path) -> Result<(Link, File, Option<Diff>)> {
    let directory = DirectoryReader::open(path)?;
    let info = read_info(&directory).map_err(|error| match directory.has(GROUP_MANIFEST) {
        true => Error::Invalid(format!(
            "{path:?} is a group's snapshot, and this takes that of one sandbox; each member has \
             its own at {:?}",
            member_of(path, "HOSTNAME")
        )),
        false => error,
    })?;
    let (diff, memory_name) = if directory.has(DIFF) {
        (Some(directory.section::<Diff>(DIFF)?), MEMORY_DIFF)
    } else {
        (None, MEMORY)
    };
    let memory = directory.file(memory_name)?;
    seal::check(&directory, &info, memory_name, &memory)?;
    if diff.as_ref().and_then(|diff| diff.runs.last()).is_some_and(|run| run.end > info.pages) {
        return Err(Error::Invalid(format!(
            "{path:?} is malformed: it lists pages beyond the end of its RAM"
        )));
    }
    Ok((Link { directory, info, runs: None }, memory, diff))
}

fn read_info(directory: &DirectoryReader) -> Result<SnapshotInfo> {
    let info: SnapshotInfo = directory.section(STATE)?;
    if info.pages >= MAX_PAGES {
        let (path, pages) = (directory.path(), info.pages);
        return Err(Error::Invalid(format!(
            "{path:?} is malformed: it claims {pages} pages of RAM"
        )));
    }
    Ok(info)
}
