//! Asks the kernel which pages of a mapping this process has used, without touching them.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use calve_snapshot::memory::{PAGE_SIZE, PageSet, Pages, WorkingSet, chunks, len_of};

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_PAGE: u64 = 1 << 61;
const EXCLUSIVE: u64 = 1 << 56;

/// A process's page map. Open it before confinement: a jail has no `/proc`.
#[derive(Debug)]
pub struct PageMap(Option<File>);

/// What has become of a page since it was mapped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum PageState {
    Untouched,
    Read,
    /// It may differ from what was mapped there.
    Dirty,
}

impl PageMap {
    /// Opens the page map. Without one every page counts as dirty, which is slow but correct.
    pub fn open() -> Self {
        Self(File::open("/proc/self/pagemap").ok())
    }

    /// The page map of another process, which has [shared](Self::share) it.
    pub fn shared(file: File) -> Self {
        Self(Some(file))
    }

    /// An fd through which another process can read it.
    pub fn share(&self) -> Option<File> {
        self.0.as_ref()?.try_clone().ok()
    }

    /// The pages that have been used, given each range of RAM and its address in the process.
    pub fn working_set(&self, spans: &[(Pages, usize)]) -> io::Result<WorkingSet> {
        let (mut written, mut used) = (PageSet::default(), PageSet::default());
        for (span, address) in spans {
            for chunk in chunks(span.clone()) {
                let address = address.wrapping_add(len_of(&(span.start..chunk.start)));
                let entries = self.entries(address, len_of(&chunk) / PAGE_SIZE)?;
                for (page, entry) in chunk.zip(entries) {
                    let state = classify(entry);
                    if state != PageState::Untouched {
                        used.insert(page..page + 1);
                    }
                    // Anonymous memory that was only read is the kernel's shared page of zeros.
                    if state == PageState::Dirty && entry & (EXCLUSIVE | SWAPPED) != 0 {
                        written.insert(page..page + 1);
                    }
                }
            }
        }
        Ok(WorkingSet::new(&written, &used))
    }

    pub(crate) fn states(&self, address: usize, pages: usize) -> io::Result<Vec<PageState>> {
        Ok(self.entries(address, pages)?.into_iter().map(classify).collect())
    }

    fn entries(&self, address: usize, pages: usize) -> io::Result<Vec<u64>> {
        let Some(file) = &self.0 else { return Ok(vec![PRESENT | EXCLUSIVE; pages]) };
        let mut entries = vec![0; pages * 8];
        file.read_exact_at(&mut entries, (address / PAGE_SIZE * 8) as u64)?;
        Ok(entries.as_chunks().0.iter().map(|&entry| u64::from_ne_bytes(entry)).collect())
    }

    /// Like [`Self::states`], for anonymous hugetlb pages. The page map shows one that the kernel
    /// is migrating as absent, and `mincore` does not.
    #[allow(unsafe_code)]
    pub(crate) fn hugetlb_states(address: usize, pages: usize) -> io::Result<Vec<PageState>> {
        let mut flags = vec![0_u8; pages];
        // SAFETY: The call writes a byte for each page, and does not touch the pages themselves.
        if unsafe { libc::mincore(address as *mut _, pages * PAGE_SIZE, flags.as_mut_ptr()) } != 0 {
            return Err(io::Error::last_os_error());
        }
        let state_of =
            |flag: u8| if flag & 1 == 0 { PageState::Untouched } else { PageState::Dirty };
        Ok(flags.into_iter().map(state_of).collect())
    }
}

fn classify(entry: u64) -> PageState {
    match entry & (PRESENT | SWAPPED | FILE_PAGE) {
        0 | FILE_PAGE => PageState::Untouched,
        flags if flags == PRESENT | FILE_PAGE => PageState::Read,
        // A page that was swapped out is absent, yet holds data.
        _ => PageState::Dirty,
    }
}
