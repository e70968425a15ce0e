//! Live guest RAM: mapping it, finding its dirty pages, copying it to a memory image, prefetching a
//! working set, and fetching pages on demand with userfaultfd. It also fetches the parts of a
//! streamed clone's disks, which come from the same page server.
//!
//! It runs in the VMM, and the page server uses its protocol. The guest may change RAM at any
//! moment, so nothing is assumed about what a page holds. Memory images and working sets come from
//! `calve-snapshot`, which has checked them. The page server is trusted to name each page once.
//!
//! Pages are numbered as in a memory image. This crate is internal to calve and has no stable
//! interface.

mod disk_stream;
mod download;
#[cfg(test)]
mod fuzz;
mod holes;
pub mod page_server;
mod pagemap;
mod ram;
mod stream;
#[cfg(test)]
mod tests;
mod userfault;
mod working_set;
mod writer;

pub use calve_snapshot::memory::{PAGE_SIZE, PageSet, Pages};
pub use disk_stream::{DiskStream, StreamedFile};
pub use pagemap::PageMap;
pub use ram::{Backing, Ram, pages_at};
pub use stream::Stream;
pub use userfault::Userfault;
pub use writer::{ImageWriter, Remainder, write_pages};
