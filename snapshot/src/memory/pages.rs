//! Ranges and sets of pages, and their arithmetic.

use serde::de::{Deserialize, Deserializer, Error};

use super::buffer::MappedBuffer;

/// The unit in which an image is sparse.
pub const PAGE_SIZE: usize = 4096;
/// More than any machine has, and few enough that no offset overflows.
pub(crate) const MAX_PAGES: u64 = 1 << 40;
/// The most runs of pages in a diff. Each becomes a mapping in every clone.
pub const MAX_RUNS: usize = 512;
/// The pages in one of the host's huge pages.
pub const HUGE_PAGE_PAGES: u64 = 512;
/// How many pages are looked up, written and handed to the disk at a time.
const CHUNK_PAGES: u64 = HUGE_PAGE_PAGES;

/// A range of pages.
pub type Pages = std::ops::Range<u64>;

/// The offset of a page in an image.
pub fn offset_of(page: u64) -> u64 {
    page * PAGE_SIZE as u64
}

/// The length of a range of pages, in bytes.
pub fn len_of(pages: &Pages) -> usize {
    (pages.end - pages.start) as usize * PAGE_SIZE
}

/// Splits `pages` into ranges that fit a [`chunk_buffer`].
pub fn chunks(pages: Pages) -> impl Iterator<Item = Pages> {
    let end = pages.end;
    pages.step_by(CHUNK_PAGES as usize).map(move |start| start..end.min(start + CHUNK_PAGES))
}

/// A buffer for one of the ranges from [`chunks`].
pub fn chunk_buffer() -> MappedBuffer {
    MappedBuffer::new(CHUNK_PAGES as usize * PAGE_SIZE)
}

/// Whether a page, or the start of one, is all zeros.
pub fn is_zero(page: &[u8]) -> bool {
    page == &[0; PAGE_SIZE][..page.len()]
}

/// The runs of `true` in `flags`, which has one entry for each page from `first` on.
pub fn runs_of(first: u64, flags: &[bool]) -> impl Iterator<Item = Pages> {
    let mut end = first;
    flags.chunk_by(PartialEq::eq).filter_map(move |run| {
        let start = end;
        end += run.len() as u64;
        run[0].then_some(start..end)
    })
}

/// Reads a stored list of at most `MAX` runs, which must neither touch nor overlap.
pub(crate) fn ordered_runs<'de, D: Deserializer<'de>, const MAX: usize>(
    stored: D,
) -> Result<Vec<Pages>, D::Error> {
    let runs = Vec::<Pages>::deserialize(stored)?;
    let bounds = runs.iter().flat_map(|run| [run.start, run.end]).chain([MAX_PAGES]);
    if runs.len() > MAX || !bounds.is_sorted_by(|low, high| low < high) {
        return Err(Error::custom(format!("expected at most {MAX} runs of pages, in order")));
    }
    Ok(runs)
}

/// A set of pages, a bit each. It grows as needed.
#[derive(Clone, Debug, Default)]
pub struct PageSet(Vec<u64>);

impl FromIterator<Pages> for PageSet {
    fn from_iter<I: IntoIterator<Item = Pages>>(runs: I) -> Self {
        let mut set = Self::default();
        runs.into_iter().for_each(|run| set.insert(run));
        set
    }
}

impl PageSet {
    /// Adds a range.
    pub fn insert(&mut self, pages: Pages) {
        self.reserve(pages.end);
        let mut page = pages.start;
        while page < pages.end {
            let count = (pages.end - page).min(64 - page % 64);
            self.0[(page / 64) as usize] |= u64::MAX >> (64 - count) << (page % 64);
            page += count;
        }
    }

    /// Adds a bitmap whose first bit is `first`, a multiple of 64.
    pub fn insert_bitmap(&mut self, first: u64, bitmap: &[u64]) {
        self.reserve(first + 64 * bitmap.len() as u64);
        for (word, bits) in self.0[(first / 64) as usize..].iter_mut().zip(bitmap) {
            *word |= bits;
        }
    }

    /// Adds another set.
    pub fn merge(&mut self, other: &Self) {
        self.insert_bitmap(0, &other.0);
    }

    /// The pages that it shares with another set.
    pub fn intersection(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(own, others)| own & others).collect())
    }

    fn reserve(&mut self, pages: u64) {
        self.0.resize(self.0.len().max(pages.div_ceil(64) as usize), 0);
    }

    /// Whether it has `page`.
    pub fn contains(&self, page: u64) -> bool {
        self.0.get((page / 64) as usize).is_some_and(|word| word >> (page % 64) & 1 == 1)
    }

    /// The number of its pages.
    pub fn count(&self) -> u64 {
        self.0.iter().map(|word| u64::from(word.count_ones())).sum()
    }

    /// Its pages, as ranges that neither touch nor overlap, in order.
    pub fn runs(&self) -> Vec<Pages> {
        let mut runs: Vec<Pages> = Vec::new();
        for (base, mut word) in (0..).step_by(64).zip(self.0.iter().copied()) {
            while word != 0 {
                let first = word.trailing_zeros();
                let len = (word >> first).trailing_ones();
                let run = base + u64::from(first)..base + u64::from(first + len);
                word &= u64::MAX.checked_shl(first + len).unwrap_or(0);
                match runs.last_mut() {
                    Some(last) if last.end == run.start => last.end = run.end,
                    _ => runs.push(run),
                }
            }
        }
        runs
    }

    /// At most `limit` ranges that cover it, with as few other pages as possible.
    pub fn cover(&self, limit: usize) -> Vec<Pages> {
        let runs = self.runs();
        let mut breaks: Vec<_> = (1..runs.len()).collect();
        breaks.sort_by_key(|&index| std::cmp::Reverse(runs[index].start - runs[index - 1].end));
        breaks.truncate(limit - 1);
        if !runs.is_empty() {
            breaks.extend([0, runs.len()]);
        }
        breaks.sort_unstable();
        breaks.windows(2).map(|pair| runs[pair[0]].start..runs[pair[1] - 1].end).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cover_closes_the_smallest_gaps() {
        let mut set = PageSet::default();
        [1..2, 4..130, 131..132, 500..576].into_iter().for_each(|run| set.insert(run));
        assert_eq!(set.cover(9), [1..2, 4..130, 131..132, 500..576]);
        assert_eq!(set.cover(3), [1..2, 4..132, 500..576]);
        assert_eq!(set.cover(2), [1..132, 500..576]);
        assert_eq!(PageSet::default().cover(1), []);
    }
}
