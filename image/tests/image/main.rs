//! Makes disks through the public interface and has e2fsprogs check them.

mod archives;
mod cache;
mod directories;
mod fixture;
mod hostile;
mod initramfs;
mod inspect;
#[path = "../../src/fuzz/kernel_files.rs"]
mod kernel_files;
mod layers;
mod mock;
mod names;
mod registry;
