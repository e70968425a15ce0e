//! Finds, creates and clears away the directories of this host's sandboxes.
//!
//! A directory is called `NAME@SUFFIX`, and [the suffix](crate::host) proves that calve made it on
//! this host. Nothing else in there is deleted unasked.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use calve_jailer::cgroup;
use calve_protocol::group::Member;
use calve_protocol::record::Record;
use calve_protocol::{During, Error, Result};

use crate::directory::{Directory, is_hidden};
use crate::expired::Expired;
use crate::groups::{GroupLock, Turn};
use crate::host::Host;

/// Begins the name of a clone that is in a pool. No user can give such a name, and it is hidden.
pub const POOL_PREFIX: &str = ".pool-";

/// The directory in a home that holds a directory for each sandbox.
#[derive(Debug)]
pub struct Registry {
    path: PathBuf,
    host: &'static Host,
    suffix: String,
}

impl Registry {
    /// Opens the registry of the home whose state is in `home`, and creates it if it is missing.
    pub fn open(home: &Path) -> Result<Self> {
        let path = home.join("sandboxes");
        let host = Host::this().during(|| "read this host's boot id and machine id")?;
        let create = || DirBuilder::new().recursive(true).mode(0o700).create(&path);
        let metadata = path.metadata().or_else(|_| create().and_then(|()| path.metadata()));
        let suffix = host.suffix(metadata.during(|| format!("create {path:?}"))?.dev());
        Ok(Self { path, host, suffix })
    }

    /// The registry that a directory is in, even if the home has been moved.
    pub fn of(directory: &Directory) -> Result<Self> {
        Self::open(&directory.file("../.."))
    }

    /// What is remembered of the sandboxes that have expired.
    pub fn expired(&self) -> Expired {
        Expired::in_home(self.home())
    }

    /// Where the sandbox of this name is, or would be.
    pub fn path_of(&self, name: &str) -> PathBuf {
        self.path.join(format!("{name}@{}", self.suffix))
    }

    /// The record of every sandbox. What was abandoned is cleared away.
    pub fn list(&self) -> Result<Vec<Record>> {
        let list = || {
            let mut all = Vec::new();
            for entry in self.entries()? {
                let found = if entry.contains('@') {
                    self.find_own(self.path.join(&entry))?.filter(|_| !is_hidden(&entry))
                } else {
                    self.find_unsuffixed(&entry)?
                };
                all.extend(found.map(|(_, record)| record));
            }
            io::Result::Ok(all)
        };
        list().during(|| format!("list the sandboxes in {:?}", self.path))
    }

    /// Clears away what was abandoned, without reading the records of those that run or sleep.
    pub fn sweep(&self) {
        for entry in self.entries().into_iter().flatten().filter(|entry| entry.contains('@')) {
            let is_removed = is_hidden(&entry);
            if let Ok(Some(directory)) = Directory::open(self.path.join(entry))
                && matches!(directory.is_live(), Ok(false))
                && (is_removed || !directory.is_suspended())
            {
                let _ = self.record_unless_abandoned(&directory);
            }
        }
    }

    /// Waits for the supervisor of every sandbox that has been removed, and finishes the work of any
    /// that was killed.
    pub fn await_teardowns(&self) -> Result<()> {
        let wait = || {
            let entries = self.entries()?;
            for entry in entries.iter().filter(|entry| is_hidden(entry) && entry.contains('@')) {
                let Some(directory) = Directory::open(self.path.join(entry))? else { continue };
                // The clones in a pool are hidden too, but have not stopped.
                let is_removed = match directory.read_record()? {
                    Some(record) => record.stop().is_some(),
                    None => !entry.starts_with(POOL_PREFIX),
                };
                if is_removed {
                    directory.wait_until_dead()?;
                    self.record_unless_abandoned(&directory)?;
                }
            }
            io::Result::Ok(())
        };
        wait().during(|| format!("wait for the removed sandboxes in {:?}", self.path))
    }

    /// The sandbox of this name, once whatever was abandoned under it has been cleared away.
    pub fn find(&self, name: &str) -> Result<Option<(Directory, Record)>> {
        let find = || {
            if let Some(found) = self.find_own(self.path_of(name))? {
                return Ok(Some(found));
            }
            if let Some(found) = self.find_unsuffixed(name)? {
                return Ok(Some(found));
            }
            // It may be from before the host was restarted. That boot's suffix is unknown, so this
            // lists the names, but looks into no other sandbox's directory.
            for entry in self.names()? {
                if let Some(suffix) = entry.strip_prefix(name).and_then(|it| it.strip_prefix('@')) {
                    self.adopt_from_earlier_boot(name, suffix)?;
                }
            }
            self.find_own(self.path_of(name))
        };
        find().during(|| format!("look for {name:?} in {:?}", self.path))
    }

    /// The first sandbox that `is_wanted`, whatever its name. This reads every record.
    pub fn search(
        &self,
        is_wanted: impl Fn(&Record) -> bool,
    ) -> Result<Option<(Directory, Record)>> {
        let search = || {
            for entry in self.entries()?.iter().filter(|it| it.contains('@') && !is_hidden(it)) {
                let found = self.find_own(self.path.join(entry))?;
                if found.as_ref().is_some_and(|(_, record)| is_wanted(record)) {
                    return Ok(found);
                }
            }
            io::Result::Ok(None)
        };
        search().during(|| format!("list the sandboxes in {:?}", self.path))
    }

    /// The members of a group, in the order of their addresses. This reads every record.
    pub fn members(&self, group: &str) -> Result<Vec<(Member, Directory, Record)>> {
        let _turn = GroupLock::take(self.home(), group, Turn::List)?;
        let list = || {
            let mut members = Vec::new();
            for entry in self.entries()?.iter().filter(|it| it.contains('@') && !is_hidden(it)) {
                if let Some((directory, record)) = self.find_own(self.path.join(entry))?
                    && let Some(place) = &record.info.settings.group
                    && place.group == group
                {
                    members.push((place.member.clone(), directory, record));
                }
            }
            members.sort_by_key(|(member, ..)| member.address);
            io::Result::Ok(members)
        };
        list().during(|| format!("list the sandboxes in {:?}", self.path))
    }

    /// Makes a sandbox's directory, locked for as long as the result lives.
    pub fn claim(&self, name: &str) -> Result<Directory> {
        let path = self.path_of(name);
        let create = || {
            if self.find_unsuffixed(name)?.is_some() {
                return Err(ErrorKind::AlreadyExists.into());
            }
            // A sweep must not come between the directory and its lock.
            let _lock = self.lock(File::lock_shared)?;
            DirBuilder::new().mode(0o700).create(&path)?;
            let directory = Directory::open(path.clone())?.ok_or(ErrorKind::NotFound)?;
            directory.handle.lock()?;
            self.host.stamp(&directory.file(".")).map(|()| directory)
        };
        self.with_free_name(name, create)
    }

    /// Waits for a detached sandbox's supervisor to exit, and locks its directory for the next. It
    /// returns the lock and the record, unless the sandbox has been removed.
    pub fn take_over(&self, directory: &Directory) -> Result<Option<(File, Record)>> {
        let take = || {
            directory.wait_until_dead()?;
            // A sweep must not take the next supervisor's cgroups for the last one's.
            let _lock = self.lock(File::lock_shared)?;
            let Some(record) = directory.current_record()?.filter(|it| it.info.is_detached) else {
                return Ok(None);
            };
            let handle = File::open(directory.file("."))?;
            handle.lock().map(|()| Some((handle, record)))
        };
        take().during(|| format!("lock {:?}", directory.path))
    }

    /// Gives a claimed directory another name.
    pub fn rename(&self, directory: &mut Directory, name: &str) -> Result<()> {
        let path = self.path_of(name);
        let rename = || {
            if self.find_unsuffixed(name)?.is_some() {
                return Err(ErrorKind::AlreadyExists.into());
            }
            rename_unless_taken(&directory.path, &path)
        };
        self.with_free_name(name, rename)?;
        directory.path = path;
        Ok(())
    }

    /// Renames a sandbox for its supervisor, whose `record` changes with it.
    pub fn rename_live(
        &self,
        directory: &Directory,
        record: &mut Record,
        name: &str,
    ) -> Result<()> {
        if record.stop().is_some() {
            return Err(Error::Stopped(None));
        }
        self.check_free(record, name)?;
        let _turn = self.take_turn_to_rename(record)?;
        self.move_with_record(directory, record, name)
    }

    /// Renames a sandbox that has no supervisor, and returns whether this is one. Those of 0.1.0
    /// are left alone, since they may be another host's.
    pub fn rename_if_dead(&self, directory: &Directory, name: &str) -> Result<bool> {
        let operation = || format!("rename {:?}", directory.path);
        let is_suffixed =
            directory.path.file_name().is_some_and(|it| it.to_string_lossy().contains('@'));
        let record = directory.read_record().during(operation)?;
        let Some(record) = record.filter(|it| is_suffixed && it.info.is_detached) else {
            return Ok(false);
        };
        // This may clear the name, and so cannot be done under the lock.
        self.check_free(&record, name)?;
        let _turn = self.take_turn_to_rename(&record)?;
        let Some(_lock) = self.lock_if_dead(directory).during(operation)? else { return Ok(false) };
        let Some(mut record) = directory.read_record().during(operation)? else { return Ok(false) };
        self.move_with_record(directory, &mut record, name).map(|()| true)
    }

    fn take_turn_to_rename(&self, record: &Record) -> Result<Option<GroupLock>> {
        let place = record.info.settings.group.as_ref();
        place.map(|place| GroupLock::take(self.home(), &place.group, Turn::List)).transpose()
    }

    fn home(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    fn check_free(&self, own: &Record, name: &str) -> Result<()> {
        if own.info.name != name && self.find(name)?.is_some() {
            return Err(Error::AlreadyExists(name.into()));
        }
        Ok(())
    }

    fn move_with_record(
        &self,
        directory: &Directory,
        record: &mut Record,
        name: &str,
    ) -> Result<()> {
        if record.info.name == name {
            return Ok(());
        }
        let (old, new) = (directory.place().ok_or(Error::Stopped(None))?, self.path_of(name));
        match rename_unless_taken(&old, &new) {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::AlreadyExists | ErrorKind::DirectoryNotEmpty
                ) =>
            {
                return Err(Error::AlreadyExists(name.into()));
            }
            renamed => renamed.during(|| format!("rename {:?}", directory.path))?,
        }
        let mut renamed = record.clone();
        renamed.info.name = name.into();
        directory.write_record(&renamed).inspect_err(|_| drop(rename_unless_taken(&new, &old)))?;
        *record = renamed;
        Ok(())
    }

    /// Runs `create` and, if the name is taken by what has been abandoned, once more without that.
    fn with_free_name<T>(&self, name: &str, create: impl Fn() -> io::Result<T>) -> Result<T> {
        let path = self.path_of(name);
        let is_taken = |error: &io::Error| error.kind() == ErrorKind::AlreadyExists;
        let mut created = create();
        if created.as_ref().is_err_and(is_taken) {
            created = self.find_own(path.clone()).and_then(|_| create());
        }
        match created {
            Err(error) if is_taken(&error) => Err(Error::AlreadyExists(name.into())),
            created => created.during(|| format!("create {path:?}")),
        }
    }

    /// Removes a sandbox whose supervisor has gone.
    pub fn clear(&self, directory: &Directory) -> Result<()> {
        let clear = || {
            let Some(_lock) = self.lock_if_dead(directory)? else { return Ok(()) };
            if let Some(record) = directory.read_record()? {
                cgroup::remove(&record.all_cgroups()).map_err(io::Error::other)?;
            }
            directory.remove()
        };
        clear().during(|| format!("remove {:?}", directory.path))
    }

    /// Every name in the registry. They are collected first, because the caller may rename some.
    fn names(&self) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            names.extend(entry?.file_name().into_string());
        }
        Ok(names)
    }

    /// The names that have this boot's suffix or none. Those of an earlier boot are given it first.
    fn entries(&self) -> io::Result<Vec<String>> {
        let mut entries = Vec::new();
        for entry in self.names()? {
            match entry.split_once('@') {
                Some((name, suffix)) if suffix != self.suffix => {
                    if self.adopt_from_earlier_boot(name, suffix)? {
                        entries.push(format!("{name}@{}", self.suffix));
                    }
                }
                _ => entries.push(entry),
            }
        }
        Ok(entries)
    }

    /// Gives a directory this boot's suffix if an earlier boot of this host made it, and returns
    /// whether it did.
    fn adopt_from_earlier_boot(&self, name: &str, suffix: &str) -> io::Result<bool> {
        let path = self.path.join(format!("{name}@{suffix}"));
        if !self.host.made_in_earlier_boot(&path, suffix) {
            return Ok(false);
        }
        let _lock = self.lock(File::lock)?;
        // This fails if the name is taken, or if another command came first.
        Ok(fs::rename(path, self.path_of(name)).is_ok())
    }

    fn find_own(&self, path: PathBuf) -> io::Result<Option<(Directory, Record)>> {
        let Some(directory) = Directory::open(path)? else { return Ok(None) };
        Ok(self.record_unless_abandoned(&directory)?.map(|record| (directory, record)))
    }

    /// A sandbox that 0.1.0 started. It may be another host's, so it is listed until `rm` removes
    /// it.
    fn find_unsuffixed(&self, name: &str) -> io::Result<Option<(Directory, Record)>> {
        let find = || {
            let Some(directory) = Directory::open(self.path.join(name))? else { return Ok(None) };
            let is_its_own = |Record { info, .. }: &Record| info.name == name && info.pid != 0;
            let record = directory.current_record()?.filter(is_its_own);
            io::Result::Ok(record.map(|record| (directory, record)))
        };
        match find() {
            // calve can read all that it makes.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(None),
            found => found,
        }
    }

    /// Returns no record for a sandbox that is half made, or that was abandoned and is now removed.
    fn record_unless_abandoned(&self, directory: &Directory) -> io::Result<Option<Record>> {
        let Some(_lock) = self.lock_if_dead(directory)? else {
            // Until it has a worker, its supervisor takes no requests.
            return Ok(directory.read_record()?.filter(|record| record.info.pid != 0));
        };
        let record = directory.current_record()?;
        // What cannot be removed now is tried again by the next command.
        let removed =
            record.as_ref().map_or(Ok(()), |record| cgroup::remove(&record.all_cgroups()));
        let mut kept = record.filter(|record| record.info.is_detached);
        if let Some(expired) = kept.take_if(|record| record.has_expired_asleep()) {
            self.expired().add(expired);
        }
        if kept.is_none() && removed.is_ok() {
            let _ = directory.remove();
        }
        Ok(kept)
    }

    /// The lock under which a directory can be cleared, unless its supervisor lives.
    fn lock_if_dead(&self, directory: &Directory) -> io::Result<Option<File>> {
        if directory.is_live()? {
            return Ok(None);
        }
        // Every start waits for the lock, so what may be large or on a hung mount goes first.
        directory.remove_half_written();
        let lock = self.lock(File::lock)?;
        // It may have been new, and about to be locked.
        Ok((!directory.is_live()?).then_some(lock))
    }

    fn lock(&self, lock: fn(&File) -> io::Result<()>) -> io::Result<File> {
        let opened = File::open(&self.path)?;
        lock(&opened).map(|()| opened)
    }
}

fn rename_unless_taken(from: &Path, to: &Path) -> io::Result<()> {
    use rustix::fs::{CWD, RenameFlags, renameat_with};
    match renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE) {
        // NFS lacks the flag, but no rename replaces a directory that has anything in it.
        Err(rustix::io::Errno::INVAL) => fs::rename(from, to),
        renamed => Ok(renamed?),
    }
}
