//! What `calve build` runs in a guest around each RUN, as `/proc/1/exe --build-step ACTION`.
//!
//! | Action | Does |
//! |---|---|
//! | `apply` | Applies the layer on standard input to the root disk |
//! | `stage NAME` | Unpacks that layer out of sight, for a mount to show |
//! | `begin DIRECTORY [MOUNT...]` | Lists the root disk, and makes the directory and the mounts |
//! | `commit` | Ends all other processes, undoes the mounts, and prints the changes as a layer |
//!
//! The host and the guest are of one release here, so this is no part of the agent's protocol.

mod apply;
mod changes;
mod mounts;
mod provided;

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, ErrorKind};
use std::path::Path;
use std::time::Duration;

use rustix::io::{Errno, dup};
use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_bind, mount_change, unmount};
use rustix::process::{Pid, Signal, chdir, getpid, kill_process};
use rustix::stdio::{stdin, stdout};

use self::changes::Listing;
use crate::failure::{Context, Failure, Result};
use crate::files::{self, as_path};
use crate::text::parse_decimal;

/// What one action leaves for the next, in RAM.
const STATE: &str = "/dev/.calve-build";
const LISTING: &str = "/dev/.calve-build/listing";
/// Holds what mounts show. It is on the root disk, where no step looks.
const SCRATCH: &str = "/lost+found/calve-build";
const BUFFER: usize = 128 << 10;

pub(crate) fn run(arguments: &[&[u8]]) -> Result {
    files::make_directory(STATE, 0o700)?;
    let input = || dup(stdin()).map(File::from).or_cannot("open", "the input");
    let apply = || apply::apply(&mut BufReader::with_capacity(BUFFER, input()?), Path::new("."));
    match arguments {
        [b"apply"] => {
            let _ = fs::remove_file(LISTING);
            enter_root_disk().and_then(|()| apply())
        }
        [b"stage", name] => {
            let directory = Path::new(SCRATCH).join(as_path(name));
            let _ = fs::remove_dir_all(&directory);
            fs::create_dir_all(&directory).or_cannot("make", &directory)?;
            chdir(&directory).or_cannot("enter", &directory).and_then(|()| apply())
        }
        [b"begin", directory, mounts @ ..] => {
            if !Path::new(LISTING).exists() {
                enter_root_disk()?;
                Listing::of(Path::new("."))?.save(LISTING.as_ref())?;
            }
            provided::save()?;
            fs::create_dir_all(as_path(directory)).or_cannot("make", as_path(directory))?;
            mounts::make(mounts)
        }
        [b"commit"] => commit(),
        _ => Err(Failure::new(Errno::INVAL, "there is no such action")),
    }
}

fn commit() -> Result {
    end_other_processes()?;
    mounts::undo()?;
    // The next step must not depend on whether this one came from the cache.
    provided::restore();
    for name in files::list("/dev/shm").unwrap_or_default() {
        let _ = remove(&Path::new("/dev/shm").join(name));
    }
    enter_root_disk()?;
    let (before, now) = (Listing::load(LISTING.as_ref())?, Listing::of(Path::new("."))?);
    let output = dup(stdout()).map(File::from).or_cannot("open", "the output")?;
    now.write_changes(&before, Path::new("."), &mut BufWriter::with_capacity(BUFFER, output))?;
    now.save(LISTING.as_ref())
}

/// Makes the working directory a view of the root disk alone, with nothing mounted over its parts.
fn enter_root_disk() -> Result {
    let view = Path::new(STATE).join("root");
    files::make_directory(&view, 0o700)?;
    mount_bind("/", &view)
        .and_then(|()| mount_change(&view, MountPropagationFlags::PRIVATE))
        .and_then(|()| chdir(&view))
        .and_then(|()| unmount(&view, UnmountFlags::DETACH))
        .or_cannot("mount", "the root disk a second time")
}

/// Removes whatever is at `path`, if anything is.
fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() == ErrorKind::IsADirectory => fs::remove_dir_all(path),
        removed => removed,
    }
}

/// A container's processes end with its command.
fn end_other_processes() -> Result {
    loop {
        let mut has_found_any = false;
        for name in files::list("/proc").or_cannot("list", "/proc")? {
            let pid = parse_decimal(name.as_encoded_bytes()).and_then(Pid::from_raw);
            let Some(pid) = pid.filter(|&pid| !pid.is_init() && pid != getpid()) else { continue };
            // Neither a kernel thread nor a process that has ended has a program.
            if fs::read_link(Path::new("/proc").join(name).join("exe")).is_ok() {
                has_found_any |= kill_process(pid, Signal::KILL).is_ok();
            }
        }
        if !has_found_any {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}
