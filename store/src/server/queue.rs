//! Which piece to fetch next, which pages of RAM are ready to be mapped, and which parts of a disk
//! are ready to be read.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use calve_memory::page_server::{DiskPart, MAX_DISK_PARTS, Request};
use calve_snapshot::directory::MEMORY;
use calve_snapshot::memory::{PAGE_SIZE, Pages};

use crate::Result;
use crate::download::Download;
use crate::manifest::{self, Piece};
use crate::parallel::TRANSFERS;

const PAGE: u64 = PAGE_SIZE as u64;
/// RAM becomes ready in at most this many *blocks* of whole chunks. Each may become a mapping in a
/// clone, and the kernel allows 65,530 by default.
const MAX_BLOCKS: u64 = 16_384;
/// The most pieces that are fetched ahead of a guest that reads in order.
const MAX_READ_AHEAD: usize = TRANSFERS / 2;
/// One piece is fetched ahead for every this many in a row that have been fetched. Scattered reads
/// make short runs by chance.
const RUN_PER_PIECE_AHEAD: usize = 6;
/// How many pieces to each side of a disk's part are looked at, to tell its reader of them too.
const MAX_WIDENING: usize = 1024;

/// The error is what a client is told.
pub(super) type Outcome<T> = std::result::Result<T, String>;

/// A piece is identified by its index in the download's list.
pub(super) struct Queue {
    has_arrived: Vec<bool>,
    /// The pieces that have not arrived and are not being fetched.
    unclaimed: BTreeSet<usize>,
    /// The pieces that clients need, the most urgent first. Some may have been taken since.
    requested: VecDeque<usize>,
    /// Where background transfers continue: after the last page that a guest touched.
    cursor: usize,
    failures: BTreeMap<usize, String>,
    done_bytes: u64,
    total_bytes: u64,

    ram_pieces: Range<usize>,
    ram_pages: u64,
    block_pages: u64,
    /// How many pieces each block lacks.
    missing_pieces: Vec<usize>,
    /// Each block once, in the order in which they became ready.
    ready: Vec<u64>,
}

impl Queue {
    pub(super) fn new(download: &Download) -> Self {
        let (Download { manifest, pieces, .. }, has_arrived) = (download, download.arrivals());
        let (memory, chunk_pages) = (manifest.memory(), manifest.chunk_bytes / PAGE);
        let ram_pieces = pieces_of_file(pieces, memory);
        let ram_pages = manifest.files[memory].bytes / PAGE;
        let block_pages = ram_pages.div_ceil(MAX_BLOCKS).max(1).next_multiple_of(chunk_pages);
        let unclaimed: BTreeSet<_> =
            (0..pieces.len()).filter(|&piece| !has_arrived[piece]).collect();
        let mut missing_pieces = vec![0; ram_pages.div_ceil(block_pages) as usize];
        for &piece in unclaimed.range(ram_pieces.clone()) {
            missing_pieces[(pieces[piece].offset / PAGE / block_pages) as usize] += 1;
        }
        let is_in_working_set = |piece: &usize| {
            let number = pieces[*piece].offset / manifest.chunk_bytes;
            manifest.working_set.binary_search(&number).is_ok()
        };
        let total_bytes = manifest.bytes();
        Self {
            has_arrived,
            requested: (0..pieces.len())
                .filter(|&piece| is_needed_to_start(download, piece))
                .chain(ram_pieces.clone().filter(is_in_working_set))
                .collect(),
            cursor: ram_pieces.start,
            failures: BTreeMap::new(),
            done_bytes: total_bytes
                - unclaimed.iter().map(|&it| pieces[it].len as u64).sum::<u64>(),
            total_bytes,
            unclaimed,
            ram_pieces,
            ram_pages,
            block_pages,
            ready: (0..).zip(&missing_pieces).filter(|it| *it.1 == 0).map(|it| it.0).collect(),
            missing_pieces,
        }
    }

    /// Queues the pieces that `request` still needs, and returns them.
    pub(super) fn enqueue(
        &mut self,
        request: &Request,
        download: &Download,
    ) -> Outcome<BTreeSet<usize>> {
        let missing = (0..self.has_arrived.len()).filter(|&piece| !self.has_arrived[piece]);
        let wanted: BTreeSet<_> = match request {
            Request::Start => missing.filter(|&it| is_needed_to_start(download, it)).collect(),
            Request::StartAndRam => missing
                .filter(|it| self.ram_pieces.contains(it) || is_needed_to_start(download, *it))
                .collect(),
            Request::All => missing.collect(),
            Request::More => missing.take(TRANSFERS).collect(),
            Request::Pages(pages) => {
                let blocks: BTreeSet<_> =
                    pages.iter().map(|page| page / self.block_pages).collect();
                let pieces = blocks.into_iter().flat_map(|block| self.pieces_of(block, download));
                pieces.filter(|&piece| !self.has_arrived[piece]).collect()
            }
            Request::Disks(parts) if parts.len() > MAX_DISK_PARTS => {
                return Err(format!("a request has more than {MAX_DISK_PARTS} parts"));
            }
            Request::Disks(parts) => {
                let mut wanted = BTreeSet::new();
                for part in parts {
                    let (_, pieces) = pieces_of_part(part, download)?;
                    wanted.extend(pieces.filter(|&piece| !self.has_arrived[piece]));
                }
                wanted
            }
        };
        self.failures.retain(|piece, _| !wanted.contains(piece));
        if let (Request::Pages(_) | Request::Disks(_), Some(&last)) = (request, wanted.last()) {
            let ahead = self.read_ahead(last, download);
            self.requested.retain(|piece| !wanted.contains(piece) && !ahead.contains(piece));
            for piece in wanted.iter().copied().chain(ahead).rev() {
                self.requested.push_front(piece);
            }
            if self.ram_pieces.contains(&last) {
                self.cursor = last;
            }
        } else if !wanted.is_empty() {
            let queued: BTreeSet<_> = self.requested.iter().copied().collect();
            self.requested.extend(wanted.difference(&queued));
        }
        Ok(wanted)
    }

    /// The pieces after `last` that a guest will probably want next. The more of those just before
    /// it have been fetched, the likelier it is that the guest reads in order.
    fn read_ahead(&self, last: usize, download: &Download) -> Range<usize> {
        let file = pieces_of_file(&download.pieces, download.pieces[last].file);
        let before = (file.start..last).rev().take(RUN_PER_PIECE_AHEAD * MAX_READ_AHEAD);
        let run = before.take_while(|piece| !self.unclaimed.contains(piece)).count();
        last + 1..(last + 1 + run / RUN_PER_PIECE_AHEAD).min(file.end)
    }

    /// The bytes in and around `part` that may be read. All of `part` must have arrived.
    pub(super) fn widen(&self, part: &DiskPart, download: &Download) -> Outcome<Range<u64>> {
        let (file, own) = pieces_of_part(part, download)?;
        let all = pieces_of_file(&download.pieces, file);
        let is_limit = |&(distance, piece): &(usize, usize)| {
            distance == MAX_WIDENING || !self.has_arrived[piece]
        };
        let before = (all.start..own.start).rev().enumerate().find(is_limit);
        let after = (own.end..all.end).enumerate().find(is_limit);
        let start = before.map_or(0, |(_, piece)| download.pieces[piece].end());
        let len = download.manifest.files[file].bytes;
        Ok(start..after.map_or(len, |(_, piece)| download.pieces[piece].offset))
    }

    fn pieces_of(&self, block: u64, download: &Download) -> Range<usize> {
        let pieces = &download.pieces[self.ram_pieces.clone()];
        let block_at = |offset: u64| offset / PAGE / self.block_pages;
        self.ram_pieces.start + pieces.partition_point(|piece| block_at(piece.offset) < block)
            ..self.ram_pieces.start + pieces.partition_point(|it| block_at(it.offset) <= block)
    }

    /// The result of fetching `wanted`, once it is known. Pieces that have arrived are removed.
    pub(super) fn outcome(&self, wanted: &mut BTreeSet<usize>) -> Option<Outcome<()>> {
        while wanted.first().is_some_and(|&piece| self.has_arrived[piece]) {
            wanted.pop_first();
        }
        match self.failures.iter().find(|(piece, _)| wanted.contains(piece)) {
            Some((_, reason)) => Some(Err(reason.clone())),
            None => wanted.is_empty().then_some(Ok(())),
        }
    }

    /// The next piece to fetch. One that nobody has asked for is taken only `in_background`.
    pub(super) fn take(&mut self, in_background: bool) -> Option<usize> {
        while let Some(piece) = self.requested.pop_front() {
            if self.unclaimed.remove(&piece) {
                return Some(piece);
            }
        }
        // RAM goes first, because a guest that waits for a page can do nothing else meanwhile.
        let ram = [self.cursor..self.ram_pieces.end, self.ram_pieces.clone()];
        let ram = ram.into_iter().flat_map(|pieces| self.unclaimed.range(pieces));
        let mut others = ram.chain(&self.unclaimed);
        let piece = *others.next().filter(|_| in_background)?;
        self.unclaimed.remove(&piece);
        self.cursor = (piece + 1).clamp(self.ram_pieces.start, self.ram_pieces.end);
        Some(piece)
    }

    /// Records the result of fetching a piece from [`Self::take`].
    pub(super) fn report(&mut self, piece: usize, outcome: Result<()>, download: &Download) {
        if let Err(error) = outcome {
            self.failures.insert(piece, error.to_string());
            self.unclaimed.insert(piece);
            return;
        }
        self.failures.remove(&piece);
        self.has_arrived[piece] = true;
        self.done_bytes += download.pieces[piece].len as u64;
        if self.ram_pieces.contains(&piece) {
            let block = download.pieces[piece].offset / PAGE / self.block_pages;
            self.missing_pieces[block as usize] -= 1;
            self.ready.extend((self.missing_pieces[block as usize] == 0).then_some(block));
        }
    }

    /// The pages that became ready after the first `reported` blocks. A client must not be sent a
    /// page twice: mapping it again would undo its guest's writes.
    pub(super) fn ready_since(&self, reported: &mut usize) -> Vec<Pages> {
        let mut blocks = self.ready[std::mem::replace(reported, self.ready.len())..].to_vec();
        blocks.sort_unstable();
        let page = |block: u64| (block * self.block_pages).min(self.ram_pages);
        let runs = blocks.chunk_by(|block, next| block + 1 == *next);
        runs.map(|run| page(run[0])..page(run[run.len() - 1] + 1)).collect()
    }

    pub(super) fn progress(&self) -> (u64, u64) {
        (self.done_bytes, self.total_bytes)
    }

    pub(super) fn is_done(&self) -> bool {
        self.done_bytes == self.total_bytes
    }
}

/// A disk's header is read before its VMM can ask for anything, and also by other processes.
fn is_needed_to_start(download: &Download, piece: usize) -> bool {
    let Piece { file, offset, .. } = download.pieces[piece];
    let name = &download.manifest.files[file].name;
    if manifest::is_disk(name) { offset == 0 } else { name != MEMORY }
}

fn pieces_of_file(pieces: &[Piece], file: usize) -> Range<usize> {
    pieces.partition_point(|piece| piece.file < file)
        ..pieces.partition_point(|piece| piece.file <= file)
}

/// The file that `part` is in, and the pieces that it overlaps.
fn pieces_of_part(part: &DiskPart, download: &Download) -> Outcome<(usize, Range<usize>)> {
    let file = download.file_with_inode(part.inode);
    let file = file.ok_or("its file in the cache was replaced; run the command again")?;
    let (pieces, Range { start, end }) = (&download.pieces, part.range.clone());
    let first = pieces.partition_point(|piece| (piece.file, piece.end()) <= (file, start));
    let last = pieces.partition_point(|piece| (piece.file, piece.offset) < (file, end));
    Ok((file, first..last.max(first)))
}
