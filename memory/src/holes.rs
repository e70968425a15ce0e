//! The holes of memory files that are on a tmpfs.
//!
//! Touching a hole through a mapping, even a private one, makes tmpfs fill it. The snapshot would
//! grow permanently, and its clone would be charged twice for each page that it writes there. So
//! such holes are mapped as anonymous memory.

use std::cmp::Reverse;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use calve_snapshot::memory::{Image, PAGE_SIZE, Pages, is_on_tmpfs, offset_of};
use calve_snapshot::sparse;

/// Each takes two mappings. With those of the longest chain, that is within Linux's default limit.
const MAX_HOLES: usize = 14_000;

/// Pages that take one mapping.
#[derive(Debug, PartialEq)]
pub(crate) enum Part {
    Data(Pages),
    Hole(Pages),
}

#[derive(Debug)]
pub(crate) struct Holes {
    /// For each of an image's files, that file if it is sparse and on a tmpfs.
    files: Vec<Option<Arc<File>>>,
    /// How many more holes can be mapped.
    budget: AtomicUsize,
}

impl Holes {
    pub(crate) fn of(image: Option<&Image>) -> Self {
        let files = image.into_iter().flat_map(Image::files);
        let files = files.map(|file| is_sparse_on_tmpfs(file).then(|| file.clone())).collect();
        Self { files, budget: MAX_HOLES.into() }
    }

    /// Splits `pages` of one file. If there are too many holes, the smallest count as data.
    pub(crate) fn split(&self, pages: Pages, file: usize) -> io::Result<Vec<Part>> {
        let Some(Some(file)) = self.files.get(file) else { return Ok(vec![Part::Data(pages)]) };
        let (mut holes, mut next) = (Vec::new(), pages.start);
        sparse::for_each_data(file, offset_of(pages.start)..offset_of(pages.end), |data| {
            holes.push(next..data.start / PAGE_SIZE as u64);
            next = data.end / PAGE_SIZE as u64;
            Ok(())
        })?;
        holes.push(next..pages.end);
        holes.retain(|hole| !hole.is_empty());
        holes.sort_by_key(|hole| Reverse(hole.end - hole.start));
        holes.truncate(self.budget.load(Ordering::Relaxed));
        self.budget.fetch_sub(holes.len(), Ordering::Relaxed);
        holes.sort_by_key(|hole| hole.start);

        let (mut parts, mut next) = (Vec::new(), pages.start);
        for hole in holes {
            parts.extend((next < hole.start).then_some(Part::Data(next..hole.start)));
            next = hole.end;
            parts.push(Part::Hole(hole));
        }
        parts.extend((next < pages.end).then_some(Part::Data(next..pages.end)));
        Ok(parts)
    }
}

fn is_sparse_on_tmpfs(file: &File) -> bool {
    is_on_tmpfs(file) && file.metadata().is_ok_and(|file| file.blocks() * 512 < file.len())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use rustix::fs::{MemfdFlags, memfd_create};

    use super::Part::{Data, Hole};
    use super::*;

    #[test]
    fn the_largest_holes_are_split_off_until_the_budget_is_spent() {
        let file = File::from(memfd_create("memory", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(offset_of(20)).unwrap();
        for page in [1, 3, 9] {
            file.write_all_at(&[1], offset_of(page)).unwrap();
        }
        let mut holes = Holes::of(Some(&Image::flat(file)));
        assert_eq!(holes.split(2..5, 0).unwrap(), [Hole(2..3), Data(3..4), Hole(4..5)]);
        holes.budget = 2.into();
        let parts = holes.split(0..20, 0).unwrap();
        assert_eq!(parts, [Data(0..4), Hole(4..9), Data(9..10), Hole(10..20)]);
        assert_eq!(holes.split(0..20, 0).unwrap(), [Data(0..20)]);
    }
}
