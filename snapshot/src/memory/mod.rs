//! Memory images: flat, sparse files with a guest's regions of RAM one after another.
//!
//! Pages are numbered by their position in the image, whatever their address in the guest.

mod buffer;
mod file;
mod huge_cache;
mod image;
mod pages;
mod working_set;

pub use buffer::MappedBuffer;
pub use file::{ImageFile, flatten};
pub use huge_cache::is_on_tmpfs;
pub use image::{Extent, Image};
pub use pages::{
    HUGE_PAGE_PAGES, MAX_RUNS, PAGE_SIZE, PageSet, Pages, chunk_buffer, chunks, is_zero, len_of,
    offset_of, runs_of,
};
pub(crate) use pages::{MAX_PAGES, ordered_runs};
pub use working_set::WorkingSet;
