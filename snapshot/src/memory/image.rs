//! The RAM that a snapshot holds: one flat file, and perhaps pages of diffs in front of it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, PoisonError};

use serde::{Deserialize, Serialize};

use super::{PAGE_SIZE, Pages, len_of, offset_of};
use crate::error::{During, Error, Result};
use crate::sparse;

/// Pages that come from a diff. They have the same offset in its file as in the flat one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    /// The pages.
    pub pages: Pages,
    /// Which of the image's files has them.
    pub file: usize,
}

/// A snapshot's RAM. Its files are only ever read.
#[derive(Clone, Debug)]
pub struct Image {
    files: Vec<Arc<File>>,
    extents: Vec<Extent>,
    /// For each file that has been read, the range of data that was found last.
    known: Arc<Mutex<BTreeMap<usize, Range<u64>>>>,
}

impl Image {
    /// The image that is one file.
    pub fn flat(file: File) -> Self {
        Self { files: vec![Arc::new(file)], extents: Vec::new(), known: Arc::default() }
    }

    /// Rebuilds an image from [`Self::files`] and [`Self::extents`].
    pub fn from_parts(files: Vec<File>, extents: Vec<Extent>) -> Result<Self> {
        let is_sorted = extents.is_sorted_by(|one, next| one.pages.end <= next.pages.start)
            && extents.iter().all(|extent| extent.file < files.len() && !extent.pages.is_empty());
        if files.is_empty() || !is_sorted {
            return Err(Error::Invalid("the snapshot's list of pages is out of order".into()));
        }
        Ok(Self {
            files: files.into_iter().map(Arc::new).collect(),
            extents,
            known: Arc::default(),
        })
    }

    /// This image, with the ordered `runs` of `file` in front.
    pub fn with_diff(mut self, file: File, runs: &[Pages]) -> Self {
        let mut extents: Vec<_> =
            runs.iter().map(|run| Extent { pages: run.clone(), file: self.files.len() }).collect();
        for Extent { pages: Pages { mut start, end }, file } in self.extents {
            let covering = runs[runs.partition_point(|run| run.end <= start)..]
                .iter()
                .take_while(|run| run.start < end);
            for run in covering.chain([&(end..end)]) {
                if start < run.start {
                    extents.push(Extent { pages: start..run.start, file });
                }
                start = run.end;
            }
        }
        extents.sort_by_key(|extent| extent.pages.start);
        self.files.push(Arc::new(file));
        Self { files: self.files, extents, known: Arc::default() }
    }

    /// This image without its extents of at most `pages` pages, and those extents.
    pub fn split_off_short(&self, pages: u64) -> (Self, Vec<Extent>) {
        let is_long = |extent: &Extent| extent.pages.end - extent.pages.start > pages;
        let (extents, short) = self.extents.iter().cloned().partition(is_long);
        (Self { files: self.files.clone(), extents, known: self.known.clone() }, short)
    }

    /// The flat file, and then the diffs.
    pub fn files(&self) -> &[Arc<File>] {
        &self.files
    }

    /// The pages that do not come from the flat file, in order.
    pub fn extents(&self) -> &[Extent] {
        &self.extents
    }

    /// Checks that it has `pages` pages. Mapping past the end of a file succeeds, and kills the
    /// process on the first access.
    pub fn check(&self, pages: u64) -> Result<()> {
        if self.extents.last().is_some_and(|last| last.pages.end > pages) {
            return Err(Error::Invalid(
                "the snapshot lists pages that the guest does not have".into(),
            ));
        }
        let size = offset_of(pages);
        for file in &self.files {
            let metadata = file.metadata().during(|| "read the memory file")?;
            if !metadata.is_file() {
                return Err(Error::Invalid("the memory file is not a regular file".into()));
            }
            if metadata.len() < size {
                return Err(Error::Invalid(format!(
                    "the memory file is too short: it has {} bytes, and the guest has {size} bytes \
                     of RAM",
                    metadata.len()
                )));
            }
        }
        Ok(())
    }

    /// Splits `pages` into ranges, each with the index of the file that holds it.
    pub fn pieces(&self, pages: Pages) -> Vec<(Pages, usize)> {
        let (mut pieces, mut start) = (Vec::new(), pages.start);
        let later =
            &self.extents[self.extents.partition_point(|extent| extent.pages.end <= pages.start)..];
        for extent in later.iter().take_while(|extent| extent.pages.start < pages.end) {
            let own = extent.pages.start.max(start)..extent.pages.end.min(pages.end);
            pieces.extend([(start..own.start, 0), (own.clone(), extent.file)]);
            start = own.end;
        }
        pieces.push((start..pages.end, 0));
        pieces.retain(|(pages, _)| !pages.is_empty());
        pieces
    }

    /// Reads into `buffer` those of `pages` that are not holes, and returns a flag for each
    /// page that says whether it was read.
    pub fn read(&self, pages: Pages, buffer: &mut [u8]) -> io::Result<Vec<bool>> {
        let mut has_data = vec![false; len_of(&pages) / PAGE_SIZE];
        let known = || self.known.lock().unwrap_or_else(PoisonError::into_inner);
        for (piece, number) in self.pieces(pages.clone()) {
            let (file, bytes) = (&self.files[number], offset_of(piece.start)..offset_of(piece.end));
            let mut last_data = known().get(&number).cloned().unwrap_or_default();
            sparse::resume_data(file, bytes, &mut last_data, |data| {
                let start = (data.start - offset_of(pages.start)) as usize;
                let end = start + (data.end - data.start) as usize;
                has_data[start / PAGE_SIZE..end / PAGE_SIZE].fill(true);
                file.read_exact_at(&mut buffer[start..end], data.start)
            })?;
            known().insert(number, last_data);
        }
        Ok(has_data)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Seek;

    use super::*;

    /// On tmpfs each such search takes as long as the data is, so flattening would be quadratic.
    #[test]
    fn the_end_of_a_range_of_data_is_looked_for_once() {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all_at(&[1; 4 * PAGE_SIZE], 0).unwrap();
        let image = Image::flat(file.try_clone().unwrap());
        for page in 0..4 {
            file.rewind().unwrap();
            assert_eq!(image.read(page..page + 1, &mut [0; PAGE_SIZE]).unwrap(), [true]);
            assert_eq!(file.stream_position().unwrap() > 0, page == 0);
        }
    }
}
