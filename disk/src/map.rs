//! One layer's L1 and L2 tables: loaded a page at a time, changed in memory, written on demand.
//!
//! A loaded page is never dropped, so memory is always at least as new as the file. The lock is
//! never held across a system call.

use std::collections::btree_map::Entry::Vacant;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, RwLock};

use crate::allocator::Allocator;
use crate::error::{Error, Result};
use crate::file::Wait;
use crate::layout::{
    Bounds, CLUSTER, Content, Entry, L1_ENTRY_LEN, L1_OFFSET, L2_ENTRY_LEN, TABLE_SPAN,
    encode_pointer, round_down, subcluster_mask,
};
use crate::{POISONED, Supplier, sys};

const PAGE_LEN: usize = 4096;
const PAGE_ENTRIES: usize = PAGE_LEN / L2_ENTRY_LEN;
/// How much of the disk one page of an L2 table maps: 32 MiB.
const PAGE_SPAN: u64 = PAGE_ENTRIES as u64 * CLUSTER;

type Page = [Entry; PAGE_ENTRIES];

pub(crate) struct ClusterMap {
    /// `None` if the file had no tables when it was opened, so there is nothing to load.
    stored: Option<Stored>,
    state: RwLock<State>,
}

struct Stored {
    bounds: Bounds,
    position: usize,
    supplier: Option<Arc<dyn Supplier>>,
}

impl Stored {
    fn read(&self, file: &File, bytes: &mut [u8], offset: u64) -> Result<()> {
        if let Some(supplier) = &self.supplier {
            supplier.wait_for(offset..offset + bytes.len() as u64);
        }
        sys::read_exact(file, bytes, offset)
    }
}

/// Tables and pages are keyed by the first disk offset that they map.
#[derive(Default)]
struct State {
    tables: BTreeMap<u64, Table>,
    pages: BTreeMap<u64, Box<Page>>,
    unwritten: BTreeSet<Part>,
}

#[derive(Clone, Copy)]
enum Table {
    Absent,
    /// At this offset in the file, from which its pages have to be loaded.
    Stored(u64),
    /// Allocated at this offset since the file was opened: a page not in memory is empty.
    New(u64),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Page(u64),
    L1Entry(u64),
}

/// A copy of the parts of the tables that the file lacks, each with its offset there.
pub(crate) struct Changes(Vec<(Part, u64, Vec<u8>)>);

impl Changes {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn write(&self, file: &File) -> Result<()> {
        self.0.iter().try_for_each(|(_, offset, bytes)| sys::write_all(file, bytes, *offset))
    }
}

impl ClusterMap {
    pub(crate) fn empty() -> Self {
        Self { stored: None, state: RwLock::default() }
    }

    /// The map of the file at `position` in a chain. Nothing is read yet.
    pub(crate) fn stored(
        bounds: Bounds,
        position: usize,
        supplier: Option<Arc<dyn Supplier>>,
    ) -> Self {
        Self { stored: Some(Stored { bounds, position, supplier }), state: RwLock::default() }
    }

    /// The content at the start of `range`, and for how many of the range's bytes it goes on.
    pub(crate) fn run(&self, file: &File, range: Range<u64>, wait: Wait) -> Result<(Content, u64)> {
        let left_in = |span: u64| (span - range.start % span).min(range.end - range.start);
        loop {
            let state = match wait {
                Wait::Yes => self.state.read().expect(POISONED),
                Wait::No => self.state.try_read().map_err(|_| Error::WouldBlock)?,
            };
            if let Some(page) = state.pages.get(&round_down(range.start, PAGE_SPAN)) {
                return Ok(run_in_page(page, range.start, left_in(PAGE_SPAN)));
            }
            let table = state.tables.get(&round_down(range.start, TABLE_SPAN)).copied();
            drop(state);
            match (table, &self.stored) {
                (Some(Table::New(_)), _) => return Ok((Content::Absent, left_in(PAGE_SPAN))),
                (Some(Table::Absent), _) | (_, None) => {
                    return Ok((Content::Absent, left_in(TABLE_SPAN)));
                }
                _ if wait == Wait::No => return Err(Error::WouldBlock),
                (None, Some(stored)) => self.load_l1_entry(file, stored, range.start)?,
                (Some(Table::Stored(table)), Some(stored)) => {
                    self.load_page(file, stored, table, range.start)?;
                }
            }
        }
    }

    // Both loads drop what they have read if another thread loaded it first, because that thread
    // may have changed the same bytes in the file since.

    fn load_l1_entry(&self, file: &File, stored: &Stored, offset: u64) -> Result<()> {
        let mut bytes = [0; L1_ENTRY_LEN];
        stored.read(file, &mut bytes, l1_entry_offset(offset))?;
        let mut state = self.state.write().expect(POISONED);
        if let Vacant(slot) = state.tables.entry(round_down(offset, TABLE_SPAN)) {
            let table =
                stored.bounds.pointer(bytes).map_err(|defect| defect.at(stored.position))?;
            slot.insert(table.map_or(Table::Absent, Table::Stored));
        }
        Ok(())
    }

    fn load_page(&self, file: &File, stored: &Stored, table: u64, offset: u64) -> Result<()> {
        let mut bytes = [0; PAGE_LEN];
        stored.read(file, &mut bytes, page_offset(table, offset))?;
        let mut state = self.state.write().expect(POISONED);
        if let Vacant(slot) = state.pages.entry(round_down(offset, PAGE_SPAN)) {
            let mut page = empty_page();
            for (entry, &bytes) in page.iter_mut().zip(bytes.as_chunks().0) {
                *entry = stored.bounds.entry(bytes).map_err(|defect| defect.at(stored.position))?;
            }
            slot.insert(page);
        }
        Ok(())
    }

    /// Readies the entry for `offset` to be changed, by loading or allocating its table.
    ///
    /// The exclusive borrow of `allocator` keeps two threads from allocating the same table.
    pub(crate) fn prepare(
        &self,
        file: &File,
        allocator: &mut Allocator,
        offset: u64,
    ) -> Result<()> {
        self.run(file, offset..offset + 1, Wait::Yes)?;
        let start = round_down(offset, TABLE_SPAN);
        let table = self.state.read().expect(POISONED).table_offset(start);
        if table.is_none() {
            let table = Table::New(allocator.allocate_zeroed(file)?);
            let mut state = self.state.write().expect(POISONED);
            state.tables.insert(start, table);
            state.unwritten.insert(Part::L1Entry(start));
        }
        Ok(())
    }

    /// Prepares the entry for `offset`, and gives its cluster a place in the file if it has none.
    pub(crate) fn place(
        &self,
        file: &File,
        allocator: &mut Allocator,
        offset: u64,
    ) -> Result<Entry> {
        self.prepare(file, allocator, offset)?;
        Ok(self.edit(offset, |entry| {
            if entry.host == 0 {
                entry.host = allocator.allocate();
            }
            *entry
        }))
    }

    /// Records that the subclusters which `piece` touches in a placed cluster have been written.
    pub(crate) fn mark_data(&self, piece: &Range<u64>) {
        let mask = subcluster_mask(piece);
        self.edit(piece.start, |entry| {
            entry.data |= mask;
            entry.zero &= !mask;
        });
    }

    /// Makes the subclusters which `piece` touches in a prepared cluster read as zeros.
    /// Returns the entry as it was before.
    pub(crate) fn mark_zero(&self, piece: &Range<u64>) -> Entry {
        let mask = subcluster_mask(piece);
        self.edit(piece.start, |entry| {
            let before = *entry;
            entry.zero |= mask;
            entry.data &= !mask;
            before
        })
    }

    fn edit<T>(&self, offset: u64, change: impl FnOnce(&mut Entry) -> T) -> T {
        let start = round_down(offset, PAGE_SPAN);
        let mut state = self.state.write().expect(POISONED);
        state.unwritten.insert(Part::Page(start));
        let entry = &mut state.pages.entry(start).or_insert_with(empty_page)[entry_index(offset)];
        change(entry)
    }

    /// How many pages and L1 entries the file lacks.
    pub(crate) fn unwritten(&self) -> usize {
        self.state.read().expect(POISONED).unwritten.len()
    }

    /// Takes the changes so far, which the caller must then write.
    pub(crate) fn take_changes(&self) -> Changes {
        let mut state = self.state.write().expect(POISONED);
        let parts = std::mem::take(&mut state.unwritten).into_iter().map(|part| {
            let (Part::Page(start) | Part::L1Entry(start)) = part;
            let table = state.table_offset(start).expect("only prepared entries are changed");
            match part {
                Part::Page(_) => {
                    let bytes = state.pages[&start].map(Entry::encode);
                    (part, page_offset(table, start), bytes.as_flattened().to_vec())
                }
                Part::L1Entry(_) => {
                    (part, l1_entry_offset(start), encode_pointer(table).to_be_bytes().to_vec())
                }
            }
        });
        Changes(parts.collect())
    }

    /// Marks the changes as unwritten again, after the caller has failed to write them.
    pub(crate) fn return_changes(&self, changes: &Changes) {
        let parts = changes.0.iter().map(|(part, ..)| part);
        self.state.write().expect(POISONED).unwritten.extend(parts);
    }
}

impl State {
    fn table_offset(&self, offset: u64) -> Option<u64> {
        match self.tables.get(&round_down(offset, TABLE_SPAN))? {
            Table::Absent => None,
            Table::Stored(table) | Table::New(table) => Some(*table),
        }
    }
}

/// Joins runs across clusters, so that a large request needs few system calls.
fn run_in_page(page: &Page, offset: u64, limit: u64) -> (Content, u64) {
    let run_at = |offset| page[entry_index(offset)].run(offset);
    let (content, mut len) = run_at(offset);
    while len < limit {
        match run_at(offset + len) {
            (next, more) if next == content.advanced(len) => len += more,
            _ => break,
        }
    }
    (content, len.min(limit))
}

fn empty_page() -> Box<Page> {
    Box::new([Entry::default(); PAGE_ENTRIES])
}

fn entry_index(offset: u64) -> usize {
    (offset % PAGE_SPAN / CLUSTER) as usize
}

fn page_offset(table: u64, offset: u64) -> u64 {
    table + offset % TABLE_SPAN / PAGE_SPAN * PAGE_LEN as u64
}

fn l1_entry_offset(offset: u64) -> u64 {
    L1_OFFSET + offset / TABLE_SPAN * L1_ENTRY_LEN as u64
}
