//! Sets of pages.

use serde::de::{Deserialize, Deserializer, Error};

use super::{MAX_PAGES, Pages};

/// Reads a stored list of at most `MAX` runs, which must neither touch nor overlap.
pub(crate) fn ordered_runs<'de, D: Deserializer<'de>, const MAX: usize>(
    stored: D,
) -> Result<Vec<Pages>, D::Error> {
    let runs = Vec::<Pages>::deserialize(stored)?;
    let bounds = runs.iter().flat_map(|run| [run.start, run.end]).chain([MAX_PAGES]);
    match runs.len() <= MAX && bounds.is_sorted_by(|low, high| low < high) {
        true => Ok(runs),
        false => Err(Error::custom(format!("expected at most {MAX} runs of pages, in order"))),
    }
}

/// A set of pages, a bit each. It grows as needed.
#[derive(Clone, Debug, Default)]
pub struct PageSet(Vec<u64>);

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
        self.0[(first / 64) as usize..]
            .iter_mut()
            .zip(bitmap)
            .for_each(|(word, bits)| *word |= bits);
    }

    /// Adds another set.
    pub fn merge(&mut self, other: &Self) {
        self.insert_bitmap(0, &other.0);
    }

    fn reserve(&mut self, pages: u64) {
        self.0.resize(self.0.len().max(pages.div_ceil(64) as usize), 0);
    }

    pub(super) fn contains(&self, page: u64) -> bool {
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
                let (first, len) =
                    (word.trailing_zeros(), (word >> word.trailing_zeros()).trailing_ones());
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

    /// At most `limit` ranges that cover it, with as few other pages as can be.
    pub fn cover(&self, limit: usize) -> Vec<Pages> {
        let runs = self.runs();
        let mut breaks: Vec<_> = (1..runs.len()).collect();
        breaks.sort_by_key(|&index| std::cmp::Reverse(runs[index].start - runs[index - 1].end));
        breaks.truncate(limit - 1);
        breaks.extend(runs.first().map(|_| [0, runs.len()]).into_iter().flatten());
        breaks.sort_unstable();
        breaks.windows(2).map(|pair| runs[pair[0]].start..runs[pair[1] - 1].end).collect()
    }
}
