//! Finds the files that a COPY or an ADD names, and hashes them for its keys.

use std::io;
use std::time::{Duration, SystemTime};

use calve_wire::layer::{Header, Kind, join, split};

use crate::error::{During, Result, invalid, quoted};
use crate::key::Key;
use crate::paths::{clean, components};
use crate::pattern::{Exclusions, Glob, Pattern};
use crate::source::{Found, Source};
use crate::step::Copy;

/// As many as an image can hold.
const MAX_FILES: usize = 2_000_000;

/// One file or directory that a source path leads to.
pub(crate) struct Selection {
    /// The last name in that path, before any symlink is followed.
    pub(crate) name: Vec<u8>,
    pub(crate) path: Vec<u8>,
    pub(crate) found: Found,
    /// What is to be copied from within a directory, by relative path, with parents first.
    pub(crate) below: Vec<(Vec<u8>, Found)>,
}

impl Selection {
    /// Itself and all below it, by their paths in the source.
    pub(crate) fn files(&self) -> impl Iterator<Item = (Vec<u8>, &Found)> {
        let below = self.below.iter().map(|(relative, found)| (join(&self.path, relative), found));
        [(self.path.clone(), &self.found)].into_iter().chain(below)
    }
}

pub(crate) fn select(source: &dyn Source, copy: &Copy) -> Result<Vec<Selection>> {
    let mut exclusions = Exclusions::default();
    copy.excludes.iter().try_for_each(|pattern| exclusions.add(pattern))?;
    let (mut selections, mut count) = (Vec::new(), 0);
    for written in &copy.sources {
        let (start, kept) = match written.split_once("/./") {
            _ if !copy.keeps_parents => (&**written, None),
            Some((start, rest)) => (start, Some(rest)),
            None => ("", Some(&**written)),
        };
        let only = kept.map(Pattern::new).transpose()?;
        require(source, written, copy.from.is_none())?;
        for mut selection in matches(source, start)? {
            if selection.found.is_directory() {
                let (top, only) = (&selection.path[..], only.as_ref());
                let walk =
                    Walk { source, top, only, exclusions: &exclusions, space: MAX_FILES - count };
                walk.add_below(b"", &mut selection.below)?;
                count += selection.below.len();
                match kept.filter(|_| selection.below.is_empty()) {
                    Some(kept) if Glob::has_wildcard(kept.as_bytes()) => continue,
                    Some(kept) => refuse_linked_parent(source, top, kept)?,
                    None => {}
                }
            } else if exclusions.excludes(&selection.name) {
                continue;
            }
            selections.push(selection);
        }
    }
    Ok(selections)
}

/// Refuses a path that has no wildcard and leads nowhere.
pub(crate) fn require(source: &dyn Source, written: &str, is_context: bool) -> Result<()> {
    if Glob::has_wildcard(written.as_bytes()) || !matches(source, written)?.is_empty() {
        return Ok(());
    }
    let place = if is_context {
        "the context, or .dockerignore leaves it out"
    } else {
        "that stage or image"
    };
    invalid(format!("{} is not in {place}", quoted(written)))
}

/// `--parents` follows no symlink, and would leave such a file out.
fn refuse_linked_parent(source: &dyn Source, top: &[u8], kept: &str) -> Result<()> {
    let parent = clean(&join(top, split(&clean(kept.as_bytes())).0));
    match source.follow(&parent).during(|| format!("read {}", quoted(&parent)))? {
        Some((real, _)) if real != parent => invalid(format!(
            "--parents cannot keep {}, which leads through a symlink; name {} in its place",
            quoted(parent),
            quoted(real)
        )),
        _ => Ok(()),
    }
}

fn matches(source: &dyn Source, written: &str) -> Result<Vec<Selection>> {
    let follow = |path: &[u8]| source.follow(path).during(|| format!("read {}", quoted(path)));
    let mut paths = vec![Vec::new()];
    for name in components(&clean(written.as_bytes())) {
        if !Glob::has_wildcard(name) {
            paths = paths.iter().map(|path| join(path, name)).collect();
            continue;
        }
        let glob = Glob::new(&String::from_utf8_lossy(name))?;
        for path in std::mem::take(&mut paths) {
            let Some((directory, _)) = follow(&path)?.filter(|it| it.1.is_directory()) else {
                continue;
            };
            let names = source.names(&directory).during(|| format!("list {}", quoted(&path)))?;
            paths.extend(names.iter().filter(|it| glob.matches(it)).map(|it| join(&directory, it)));
            // Symlinks to directories can multiply the matches at each wildcard.
            if paths.len() > MAX_FILES {
                return too_many();
            }
        }
    }
    let mut selections = Vec::new();
    for named in paths {
        if let Some((path, found)) = follow(&named)? {
            selections.push(Selection {
                name: split(&named).1.into(),
                path,
                found,
                below: Vec::new(),
            });
        }
    }
    Ok(selections)
}

fn too_many<T>() -> Result<T> {
    invalid(format!("there are more than {MAX_FILES} files to copy"))
}

struct Walk<'a> {
    source: &'a dyn Source,
    top: &'a [u8],
    only: Option<&'a Pattern>,
    exclusions: &'a Exclusions,
    /// How many files it may find.
    space: usize,
}

impl Walk<'_> {
    fn add_below(&self, directory: &[u8], files: &mut Vec<(Vec<u8>, Found)>) -> Result<()> {
        let reading = |relative: &[u8]| format!("read {}", quoted(join(self.top, relative)));
        for name in self.source.names(&join(self.top, directory)).during(|| reading(directory))? {
            let relative = join(directory, &name);
            let is_included = self.only.is_none_or(|only| only.matches(&relative));
            let is_excluded = self.exclusions.excludes(&relative);
            if !is_included && !self.only.is_some_and(|only| only.may_match_below(&relative))
                || is_excluded && !self.exclusions.may_spare_below(&relative)
            {
                continue;
            }
            let found =
                self.source.stat(&join(self.top, &relative)).during(|| reading(&relative))?;
            let Some(found) = found else { continue };
            if files.len() == self.space {
                return too_many();
            }
            let (is_directory, count) = (found.is_directory(), files.len());
            files.push((relative.clone(), found));
            if is_directory {
                self.add_below(&relative, files)?;
            }
            // A directory that is not wanted stays if something in it is.
            if (!is_included || is_excluded) && files.len() == count + 1 {
                files.pop();
            }
        }
        Ok(())
    }
}

/// Adds what is known of the files without reading them. Any change to one sets its change time.
pub(crate) fn add_stamps(key: &mut Key, selections: &[Selection]) {
    for selection in selections {
        key.add(&selection.name);
        for (path, Found { header, identity, changed }) in selection.files() {
            add_header(key, &path, header);
            // That of a directory also changes with the files that are left out of it.
            if header.kind != Kind::Directory {
                key.add_numbers(&[*identity, changed.map(i64::cast_unsigned)].concat());
            }
        }
    }
}

/// Adds the content of the files. As with Docker, their times do not count.
pub(crate) fn add_contents(
    key: &mut Key,
    source: &dyn Source,
    selections: &[Selection],
) -> Result<()> {
    wait_for_next_tick(selections);
    for selection in selections {
        key.add(&selection.name);
        for (path, found) in selection.files() {
            add_header(key, &path, &found.header);
            if found.header.size() > 0 {
                let read =
                    source.read(&path, found, &mut |content| io::copy(content, key).map(drop));
                read.during(|| format!("read {}", quoted(&path)))?;
            }
        }
    }
    Ok(())
}

fn add_header(key: &mut Key, path: &[u8], header: &Header) {
    let (kind, numbers, target): (_, _, &[u8]) = match &header.kind {
        Kind::Directory => (0, [0; 2], b""),
        &Kind::File(size) => (1, [size, 0], b""),
        Kind::Symlink(target) | Kind::HardLink(target) => (2, [0; 2], target),
        &Kind::CharDevice(major, minor) => (3, [major.into(), minor.into()], b""),
        &Kind::BlockDevice(major, minor) => (4, [major.into(), minor.into()], b""),
        Kind::Fifo => (5, [0; 2], b""),
    };
    key.add(path);
    key.add(target);
    key.add_numbers(&numbers);
    key.add_numbers(&[kind, header.permissions, header.uid, header.gid].map(u64::from));
    key.add_numbers(&[header.xattrs.len() as u64]);
    header.xattrs.iter().flat_map(|(name, value)| [name, value]).for_each(|part| key.add(part));
}

/// File times advance in ticks, so a change between reading a file and the end of its tick would
/// leave its stamp the same.
fn wait_for_next_tick(selections: &[Selection]) {
    let times = selections.iter().flat_map(Selection::files).map(|(_, found)| found.changed);
    let [seconds, nanoseconds] = times.max().unwrap_or_default();
    let tick = Duration::from_millis(if nanoseconds == 0 { 2000 } else { 20 });
    let changed = Duration::new(seconds.max(0).cast_unsigned(), nanoseconds as u32);
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    std::thread::sleep((changed + tick).saturating_sub(now).min(tick));
}
