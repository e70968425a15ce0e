//! Reports the changes within a directory, with inotify.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use calve_wire::{Frame, change, kind};
use rustix::fs::FileType;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use crate::connection::Connection;
use crate::copy::is_temporary_name;
use crate::failure::{Context, Failure, Result};
use crate::files::{self, as_path};
use crate::poll::Poll;
use crate::text::parse_decimal;

const CHANGES: [(ReadFlags, u8); 6] = [
    (ReadFlags::CREATE, change::CREATED),
    (ReadFlags::MODIFY, change::MODIFIED),
    (ReadFlags::DELETE, change::REMOVED),
    (ReadFlags::MOVED_FROM, change::MOVED_FROM),
    (ReadFlags::MOVED_TO, change::MOVED_TO),
    (ReadFlags::ATTRIB, change::ATTRIBUTES),
];
/// What ends the watch of a directory.
const GONE: ReadFlags =
    ReadFlags::DELETE_SELF.union(ReadFlags::MOVE_SELF).union(ReadFlags::UNMOUNT);

struct Watcher<'a> {
    connection: &'a Connection,
    inotify: &'a OwnedFd,
    top: &'a Path,
    is_recursive: bool,
    /// The path below `top` of each watch.
    directories: BTreeMap<i32, PathBuf>,
    /// The last `MOVED_FROM`, until the next event shows whether it has a `MOVED_TO`.
    departure: Option<Departure>,
}

struct Departure {
    cookie: u32,
    path: PathBuf,
    is_directory: bool,
}

/// Sends `DONE` once the watch is in place. It returns when the host hangs up, or `top` has gone.
pub(super) fn watch(connection: &Connection, top: &Path, is_recursive: bool) -> Result {
    let inotify = &inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
        .or_cannot("create an inotify instance for", top)?;
    let directories = BTreeMap::new();
    let mut watcher =
        Watcher { connection, inotify, top, is_recursive, directories, departure: None };
    watcher.add_tree("".as_ref(), false)?;
    connection.report(Ok(()));

    let mut buffer = [MaybeUninit::uninit(); 16 << 10];
    let (mut events, mut poll) = (inotify::Reader::new(inotify, &mut buffer), Poll::default());
    loop {
        match events.next() {
            Ok(event) if watcher.handle(&event)? => {}
            Ok(_) => return Ok(()),
            Err(Errno::AGAIN) => {
                poll.clear();
                poll.watch(inotify, Poll::READABLE);
                poll.watch(&connection.socket, Poll::READABLE);
                poll.wait().or_cannot("watch", top)?;
                if poll.is_ready(&connection.socket) {
                    return Ok(());
                }
            }
            Err(errno) => return Err(Failure::cannot(errno, "watch", top)),
        }
    }
}

impl Watcher<'_> {
    /// Returns whether the watch goes on.
    fn handle(&mut self, event: &inotify::Event) -> Result<bool> {
        let flags = event.events();
        let mut origin = self.departure.take();
        let is_arrival = flags.contains(ReadFlags::MOVED_TO);
        if let Some(left) = origin.take_if(|it| !is_arrival || it.cookie != event.cookie()) {
            self.remove_tree(&left);
        }
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            // The lost events may have made or moved directories.
            self.add_tree("".as_ref(), false)?;
            return self.send(change::OVERFLOW, "".as_ref(), true).map(|()| true);
        }
        let Some(directory) = self.directories.get(&event.wd()) else { return Ok(true) };
        let Some(name) = event.file_name() else {
            if directory.as_os_str().is_empty() && flags.intersects(GONE) {
                return self.send(change::REMOVED, directory, true).map(|()| false);
            }
            if flags.contains(ReadFlags::IGNORED) {
                self.directories.remove(&event.wd());
            }
            return Ok(true);
        };
        let Some(&(_, mut change)) = CHANGES.iter().find(|(flag, _)| flags.contains(*flag)) else {
            return Ok(true);
        };
        let path = directory.join(as_path(name.to_bytes()));
        let is_directory = flags.contains(ReadFlags::ISDIR);
        if change == change::MOVED_FROM {
            self.departure =
                Some(Departure { cookie: event.cookie(), path: path.clone(), is_directory });
        }
        // The agent replaces a file by a rename, which to its user is a write.
        if origin.as_ref().is_some_and(|origin| is_temporary(&origin.path)) {
            change = change::MODIFIED;
        }
        let is_of_content = matches!(change, change::MODIFIED | change::ATTRIBUTES);
        if !(is_temporary(&path) || is_of_content && self.is_unnamed(&path)) {
            self.send(change, &path, is_directory)?;
        }
        if is_directory && self.is_recursive && matches!(change, change::CREATED | change::MOVED_TO)
        {
            origin.iter().for_each(|origin| self.move_tree(&origin.path, &path));
            self.add_tree(&path, change == change::CREATED)?;
        }
        Ok(true)
    }

    /// Watches a directory and, if the watch is recursive, those in it. A new one may have got
    /// entries before its watch was in place, so those are reported as made.
    fn add_tree(&mut self, relative: &Path, is_new: bool) -> Result {
        let mut pending = vec![relative.to_owned()];
        while let Some(relative) = pending.pop() {
            if !self.add(&relative)? || !self.is_recursive {
                continue;
            }
            for name in files::list(self.top.join(&relative)).unwrap_or_default() {
                let inner = relative.join(name);
                let Ok(stat) = rustix::fs::lstat(self.top.join(&inner)) else { continue };
                let is_directory = FileType::from_raw_mode(stat.st_mode).is_dir();
                if is_new && !is_temporary(&inner) {
                    self.send(change::CREATED, &inner, is_directory)?;
                }
                if is_directory {
                    pending.push(inner);
                }
            }
        }
        Ok(())
    }

    /// Returns false for a directory below the top that has gone, or that the user cannot read.
    fn add(&mut self, relative: &Path) -> Result<bool> {
        let is_top = relative.as_os_str().is_empty();
        let path = if is_top { self.top.into() } else { self.top.join(relative) };
        let mut flags = WatchFlags::CREATE | WatchFlags::MODIFY | WatchFlags::DELETE;
        flags |= WatchFlags::MOVE | WatchFlags::ATTRIB | WatchFlags::ONLYDIR;
        flags |= WatchFlags::EXCL_UNLINK;
        if is_top {
            flags |= WatchFlags::DELETE_SELF | WatchFlags::MOVE_SELF;
        } else {
            flags |= WatchFlags::DONT_FOLLOW;
        }
        match inotify::add_watch(self.inotify, &path, flags) {
            Ok(watch) => drop(self.directories.insert(watch, relative.into())),
            Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS) if !is_top => return Ok(false),
            Err(Errno::NOSPC) => {
                let problem = "cannot watch more directories than the guest's \
                    /proc/sys/fs/inotify/max_user_watches allows";
                return Err(Failure::new(Errno::DQUOT, problem));
            }
            Err(errno) => return Err(Failure::cannot(errno, "watch", path)),
        }
        Ok(true)
    }

    fn move_tree(&mut self, from: &Path, to: &Path) {
        for path in self.directories.values_mut() {
            if let Ok(below) = path.strip_prefix(from) {
                *path = to.components().chain(below.components()).collect();
            }
        }
    }

    /// Stops watching what has been moved out of the top directory.
    fn remove_tree(&mut self, departure: &Departure) {
        if departure.is_directory {
            self.directories.retain(|&watch, path| {
                let has_left = path.starts_with(&departure.path);
                if has_left {
                    let _ = inotify::remove_watch(self.inotify, watch);
                }
                !has_left
            });
        }
    }

    /// Linux reports a change to a file from `O_TMPFILE` under the name `#INODE`.
    fn is_unnamed(&self, path: &Path) -> bool {
        let digits = path.file_name().and_then(|name| name.as_bytes().strip_prefix(b"#"));
        digits.and_then(parse_decimal::<u64>).is_some()
            && rustix::fs::lstat(self.top.join(path)).is_err()
    }

    fn send(&self, change: u8, path: &Path, is_directory: bool) -> Result {
        let frame = Frame::new(kind::CHANGE).u8(change).flag(is_directory);
        self.connection.send(frame.bytes(path.as_os_str().as_bytes()))
    }
}

fn is_temporary(path: &Path) -> bool {
    path.file_name().is_some_and(|name| is_temporary_name(name.as_bytes()))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use calve_wire::MAX_PAYLOAD_BYTES;
    use calve_wire::change::*;

    use super::*;
    use crate::fd;

    #[test]
    fn a_recursive_watch_follows_directories_that_are_made_and_moved() {
        let outer = tempfile::tempdir().unwrap();
        let path = |name: &str| outer.path().join("top").join(name);
        fs::create_dir_all(path("old/inner")).unwrap();
        let (mut host, agent) = Connection::pair();
        fd::set_blocking(&host.socket, true).unwrap();
        let top = outer.path().join("top");
        let watcher = std::thread::spawn(move || watch(&agent, &top, true));
        assert_eq!(host.receive(MAX_PAYLOAD_BYTES).unwrap().kind(), kind::DONE);
        let mut expect = |changes: &[(u8, &str)]| {
            for &(change, name) in changes {
                let frame = host.receive(MAX_PAYLOAD_BYTES).unwrap();
                let mut fields = frame.fields();
                let (found, _) = (fields.u8().unwrap(), fields.flag());
                assert_eq!((found, as_path(fields.bytes().unwrap())), (change, Path::new(name)));
            }
        };

        fs::rename(path("old"), path("new")).unwrap();
        fs::write(path("new/inner/file"), "").unwrap();
        expect(&[(MOVED_FROM, "old"), (MOVED_TO, "new"), (CREATED, "new/inner/file")]);
        fs::write(path(".calve-0123456789abcdef"), "x").unwrap();
        fs::rename(path(".calve-0123456789abcdef"), path("new/inner/file")).unwrap();
        expect(&[(MODIFIED, "new/inner/file")]);
        fs::rename(path("new"), path("../away")).unwrap();
        fs::write(path("../away/inner/file"), "unseen").unwrap();
        fs::create_dir_all(path("a/b")).unwrap();
        expect(&[(MOVED_FROM, "new"), (CREATED, "a"), (CREATED, "a/b")]);
        fs::rename(outer.path().join("top"), outer.path().join("gone")).unwrap();
        watcher.join().unwrap().unwrap();
    }
}
