//! Finds what has changed in a directory, and writes that as a layer.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use calve_wire::layer::{self, Header, Kind};
use rustix::fs::{FileType, major, minor};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

use super::provided;
use crate::failure::{Context, Result};
use crate::files::as_path;
use crate::text::split;

/// The most that Linux gives for a list of attribute names, or for one value.
const XATTR_BUFFER: usize = 64 << 10;

/// A file's inode number, its change time, and whether it is a directory. Any change to the file
/// sets that time, and no program can set it back.
type Stamp = [u8; 17];
const IS_DIRECTORY: usize = 16;

/// The stamp of each path. A directory sorts before what it holds.
pub(super) struct Listing(BTreeMap<Vec<u8>, Stamp>);

impl Listing {
    pub(super) fn of(root: &Path) -> Result<Self> {
        let own = stamp(&root.symlink_metadata().or_cannot("read", root)?);
        let (mut stamps, mut pending) = (BTreeMap::from([(Vec::new(), own)]), vec![Vec::new()]);
        while let Some(directory) = pending.pop() {
            let place = root.join(as_path(&directory));
            for entry in fs::read_dir(&place).or_cannot("list", &place)? {
                let entry = entry.or_cannot("list", &place)?;
                let path = layer::join(&directory, entry.file_name().as_encoded_bytes());
                let stat = entry.metadata().or_cannot("read", as_path(&path))?;
                let is_socket = FileType::from_raw_mode(stat.mode()) == FileType::Socket;
                if is_socket || provided::contains(&path) {
                    continue;
                }
                if stat.is_dir() {
                    pending.push(path.clone());
                }
                stamps.insert(path, stamp(&stat));
            }
        }
        // File times advance in ticks, and a change within this one would not show.
        let tick = clock_gettime(ClockId::RealtimeCoarse);
        while clock_gettime(ClockId::RealtimeCoarse) == tick {
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(Self(stamps))
    }

    pub(super) fn save(&self, file: &Path) -> Result {
        let mut bytes = Vec::new();
        for (path, stamp) in &self.0 {
            bytes.extend(stamp.iter().chain(path).chain(&[0]));
        }
        fs::write(file, bytes).or_cannot("write", file)
    }

    pub(super) fn load(file: &Path) -> Result<Self> {
        let bytes = fs::read(file).or_cannot("read", file)?;
        let (mut stamps, mut rest) = (BTreeMap::new(), &bytes[..]);
        while let Some((stamp, after)) = rest.split_first_chunk() {
            let path = split(after, 0).next().unwrap_or_default();
            stamps.insert(path.into(), *stamp);
            rest = after.get(path.len() + 1..).unwrap_or_default();
        }
        Ok(Self(stamps))
    }

    /// Writes the layer that turns `before` into this listing of `root`.
    pub(super) fn write_changes(&self, before: &Self, root: &Path, out: &mut dyn Write) -> Result {
        for path in before.0.keys().filter(|path| !self.0.contains_key(*path)) {
            // Otherwise it goes with its directory.
            if self.0.get(layer::split(path).0).is_some_and(|parent| parent[IS_DIRECTORY] == 1) {
                layer::write_whiteout(out, path).or_cannot("save", "the changes")?;
            }
        }
        let (mut first_names, mut buffer) = (BTreeMap::new(), vec![0; XATTR_BUFFER]);
        for (path, stamp) in &self.0 {
            if before.0.get(path) != Some(stamp) {
                let path = if path.is_empty() { b"." } else { &path[..] };
                write_file(root, path, &mut first_names, &mut buffer, out)
                    .or_cannot("save", Path::new("/").join(as_path(path)))?;
            }
        }
        layer::write_end(out).or_cannot("save", "the changes")
    }
}

fn stamp(stat: &fs::Metadata) -> Stamp {
    let changed = stat.ctime().wrapping_mul(1_000_000_000).wrapping_add(stat.ctime_nsec());
    let mut stamp: Stamp = [stat.is_dir().into(); _];
    stamp[..8].copy_from_slice(&stat.ino().to_le_bytes());
    stamp[8..16].copy_from_slice(&changed.to_le_bytes());
    stamp
}

/// All the names of a file change together, so a hard link finds its first name in the same layer.
fn write_file<'a>(
    root: &Path,
    path: &'a [u8],
    first_names: &mut BTreeMap<u64, &'a [u8]>,
    buffer: &mut [u8],
    out: &mut dyn Write,
) -> io::Result<()> {
    let place = root.join(as_path(path));
    let stat = place.symlink_metadata()?;
    let is_linked = stat.nlink() > 1 && !stat.is_dir();
    let first_name = if is_linked { *first_names.entry(stat.ino()).or_insert(path) } else { path };
    let kind = match FileType::from_raw_mode(stat.mode()) {
        _ if first_name != path => Kind::HardLink(first_name.into()),
        FileType::Directory => Kind::Directory,
        FileType::Symlink => Kind::Symlink(fs::read_link(&place)?.into_os_string().into_vec()),
        FileType::CharacterDevice => Kind::CharDevice(major(stat.rdev()), minor(stat.rdev())),
        FileType::BlockDevice => Kind::BlockDevice(major(stat.rdev()), minor(stat.rdev())),
        FileType::Fifo => Kind::Fifo,
        _ => Kind::File(stat.len()),
    };
    let mut header = Header::new(kind, stat.mode() & 0o7777, stat.mtime());
    (header.uid, header.gid) = (stat.uid(), stat.gid());
    let len = match rustix::fs::llistxattr(&place, &mut *buffer) {
        Err(Errno::NOTSUP) => 0,
        len => len?,
    };
    let names = buffer[..len].to_vec();
    for name in split(&names, 0).filter(|name| !name.is_empty()) {
        let len = rustix::fs::lgetxattr(&place, name, &mut *buffer)?;
        header.xattrs.push((name.into(), buffer[..len].into()));
    }
    match header.size() {
        0 => layer::write_entry(out, path, &header, &mut io::empty()),
        _ => layer::write_entry(out, path, &header, &mut File::open(&place)?),
    }
}

#[cfg(test)]
mod tests {
    // These start no process, which would hold the fds of other tests open until its exec.
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::super::apply::apply;
    use super::*;

    fn write(root: &Path, path: &str, content: &str) -> io::Result<()> {
        fs::create_dir_all(root.join(path).with_file_name(""))?;
        fs::write(root.join(path), content)
    }

    fn change(root: &Path) -> io::Result<()> {
        let at = |path| root.join(path);
        let modified = at("edited").metadata()?.modified()?;
        write(root, "edited", "EDITED")?;
        File::open(at("edited"))?.set_modified(modified)?;
        ["gone", "replaced", "remade"].map(at).iter().try_for_each(fs::remove_dir_all)?;
        ["second", "file"].map(at).iter().try_for_each(fs::remove_file)?;
        fs::rename(at("moved"), at("there"))?;
        symlink("there", at("replaced"))?;
        write(root, "remade/b", "")?;
        fs::create_dir(at("file"))?;
        fs::hard_link(at("linked"), at("file/link"))?;
        rustix::fs::mkfifoat(rustix::fs::CWD, at("fifo"), 0o644.into())?;
        fs::set_permissions(at("linked"), fs::Permissions::from_mode(0o4711))
    }

    /// A line for `path` and for each path below it, but those of `etc`.
    fn describe(root: &Path, path: &Path) -> io::Result<Vec<String>> {
        let place = root.join(path);
        let stat = place.symlink_metadata()?;
        let content = stat.is_file().then(|| fs::read_to_string(&place)).transpose()?;
        let (numbers, target) = ((stat.mode(), stat.nlink(), stat.mtime()), place.read_link());
        let mut lines = vec![format!("{path:?} {numbers:?} {:?} {content:?}", target.ok())];
        if stat.is_dir() {
            for entry in fs::read_dir(&place)? {
                let below = path.join(entry?.file_name());
                if below != Path::new("etc") {
                    lines.extend(describe(root, &below)?);
                }
            }
        }
        lines.sort();
        Ok(lines)
    }

    #[test]
    fn the_changes_turn_a_copy_of_the_old_directory_into_the_new_one() -> io::Result<()> {
        let top = tempfile::tempdir()?;
        let [new, old, saved] = ["new", "old", "listing"].map(|name| top.path().join(name));
        let pass_on_changes = |before: Listing| {
            let mut changes = Vec::new();
            Listing::of(&new).unwrap().write_changes(&before, &new, &mut changes).unwrap();
            apply(&mut &changes[..], &old).unwrap();
            let [old, new] = [&old, &new].map(|root| describe(root, Path::new("")).unwrap());
            assert_eq!(old, new);
            changes
        };
        let files =
            "same edited linked unlinked file remade/a moved/sub/b gone/sub/c replaced/sub/d";
        files.split(' ').try_for_each(|path| write(&new, path, path))?;
        fs::hard_link(new.join("unlinked"), new.join("second"))?;
        write(&new, "etc/hosts", "")?;
        write(&old, "etc/hosts", "provided")?;
        pass_on_changes(Listing(BTreeMap::new()));

        Listing::of(&new).unwrap().save(&saved).unwrap();
        change(&new)?;
        write(&new, "etc/hosts", "changed")?;
        let changes = pass_on_changes(Listing::load(&saved).unwrap());
        assert_eq!(fs::read_to_string(old.join("etc/hosts"))?, "provided");
        assert!(!changes.windows(4).any(|bytes| bytes == b"same"));
        Ok(())
    }
}
