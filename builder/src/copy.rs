//! Writes the layer of a COPY, an ADD or a WORKDIR, by Docker's rules for where each file goes.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::time::SystemTime;

use calve_image::{Options, read_archive};
use calve_wire::layer::{self, Header, Kind, join, split};

use crate::chmod;
use crate::error::{During, Result, invalid, quoted};
use crate::paths::{self, clean, components};
use crate::select::Selection;
use crate::source::{Source, header_of};
use crate::step::{Copy, Workdir};
use crate::users::Owner;

/// `image` has the files that the layer will lie over.
pub(crate) fn write_copy(
    out: &mut dyn Write,
    image: &dyn Source,
    copy: &Copy,
    source: &dyn Source,
    selections: &[Selection],
) -> Result<()> {
    let owner = copy.chown.as_deref().map(|text| Owner::of_chown(image, text)).transpose()?;
    let mut copier = Copier { layer: LayerWriter::new(out, image, owner), copy, file_count: 0 };
    for selection in selections {
        copier.add_selection(source, selection)?;
    }
    for (name, content) in &copy.inline {
        let header = Header::new(Kind::File(content.len() as u64), 0o644, copier.layer.now);
        let path = copier.place_of_file(&clean(name.as_bytes()))?;
        copier.add(&path, header, &mut content.as_bytes()).during(|| copying(name, &path))?;
    }
    copier.layer.finish()
}

pub(crate) fn write_workdir(
    out: &mut dyn Write,
    image: &dyn Source,
    workdir: &Workdir,
) -> Result<()> {
    // Docker refuses an unknown user only when a command has to run as it.
    let mut layer = LayerWriter::new(out, image, Owner::of_user(image, &workdir.user).ok());
    layer
        .directory(workdir.path.as_bytes())
        .during(|| format!("make {}", quoted(&workdir.path)))?;
    layer.finish()
}

fn copying(from: impl AsRef<[u8]>, to: &[u8]) -> String {
    format!("copy {} to {}", quoted(from), quoted([b"/", &clean(to)[..]].concat()))
}

struct Copier<'a> {
    layer: LayerWriter<'a>,
    copy: &'a Copy,
    /// How many sources have been put at the destination itself.
    file_count: usize,
}

impl Copier<'_> {
    fn add_selection(&mut self, source: &dyn Source, selection: &Selection) -> Result<()> {
        let Selection { name, path, found, below } = selection;
        let destination = self.copy.destination.as_bytes();
        let mut files = Vec::new();
        if found.is_directory() {
            self.add_top(&found.header).during(|| copying(path, destination))?;
            files.extend(
                below.iter().map(|(it, found)| (join(path, it), join(destination, it), found)),
            );
        } else {
            let mut is_archive = false;
            if self.copy.unpacks && found.header.size() > 0 {
                let unpack =
                    &mut |content: &mut dyn Read| self.unpack(content).map(|it| is_archive = it);
                source.read(path, found, unpack).during(|| format!("unpack {}", quoted(path)))?;
            }
            if !is_archive {
                files.push((path.clone(), self.place_of_file(name)?, found));
            }
        }
        let mut first_names: HashMap<_, Vec<u8>> = HashMap::new();
        for (from, to, found) in files {
            let mut header = found.header.clone();
            if matches!(header.kind, Kind::File(_)) {
                match first_names.get(&found.identity) {
                    Some(first) => header.kind = Kind::HardLink(first.clone()),
                    None => drop(first_names.insert(found.identity, to.clone())),
                }
            }
            let added = match header.size() {
                0 => self.add(&to, header, &mut io::empty()),
                _ => {
                    source.read(&from, found, &mut |content| self.add(&to, header.clone(), content))
                }
            };
            added.during(|| copying(&from, &to))?;
        }
        Ok(())
    }

    /// Makes the destination of a directory that has this header, unless it exists.
    fn add_top(&mut self, own: &Header) -> io::Result<()> {
        let (path, kind) = self.layer.resolve(self.copy.destination.as_bytes())?;
        if kind.is_some() {
            return self.layer.directory(&path).map(drop);
        }
        let new = Header::new(Kind::Directory, 0o755, self.layer.now);
        self.add(&path, if self.copy.includes_top { own.clone() } else { new }, &mut io::empty())
    }

    /// Where a source that is not a directory goes.
    fn place_of_file(&mut self, name: &[u8]) -> Result<Vec<u8>> {
        let destination = self.copy.destination.as_bytes();
        let (path, kind) = self.layer.resolve(destination).during(|| copying(name, destination))?;
        if self.copy.is_into_directory || kind == Some(Kind::Directory) {
            return Ok(join(&path, name));
        }
        self.file_count += 1;
        if self.file_count > 1 {
            return invalid("with several sources, the destination must end with /");
        }
        Ok(path)
    }

    fn add(&mut self, path: &[u8], mut header: Header, content: &mut dyn Read) -> io::Result<()> {
        if let Some(mode) =
            self.copy.chmod.as_ref().filter(|_| !matches!(header.kind, Kind::Symlink(_)))
        {
            let changed = chmod::apply(mode, header.permissions, header.kind == Kind::Directory);
            header.permissions = changed.unwrap_or(header.permissions);
        }
        self.layer.put(path, header, content, self.copy.replaces_any_kind)
    }

    /// Unpacks a tar archive at the destination as `tar -x` would. Returns whether it is one.
    fn unpack(&mut self, content: &mut dyn Read) -> io::Result<bool> {
        let mut content = BufReader::new(content);
        let mut plain: Box<dyn Read> = match content.fill_buf()? {
            [b'B', b'Z', b'h', ..] => Box::new(bzip2::bufread::MultiBzDecoder::new(content)),
            _ => Box::new(content),
        };
        // A file that only begins as a compressed one does is copied as it is.
        let mut start = Vec::new();
        if (&mut plain).take(512).read_to_end(&mut start).is_err() {
            return Ok(false);
        }
        let place = |path: &[u8]| join(self.copy.destination.as_bytes(), &clean(path));
        read_archive(&mut start.chain(plain), &Options::default(), &mut |path, info, content| {
            let mut header = header_of(info);
            if let Kind::HardLink(target) = &mut header.kind {
                *target = place(target);
            }
            match clean(path).is_empty() {
                true => self.layer.directory(&place(path)).map(drop),
                false => self.layer.put(&place(path), header, content, true),
            }
        })
    }
}

/// A layer that is being written, whose paths may lead through the symlinks of its image.
struct LayerWriter<'a> {
    out: &'a mut dyn Write,
    image: &'a dyn Source,
    written: HashMap<Vec<u8>, Kind>,
    /// Takes the place of each file's own.
    owner: Option<Owner>,
    now: i64,
    /// The last argument and result of [`Self::directory`].
    last_directory: Option<(Vec<u8>, Vec<u8>)>,
}

impl<'a> LayerWriter<'a> {
    fn new(out: &'a mut dyn Write, image: &'a dyn Source, owner: Option<Owner>) -> Self {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().cast_signed();
        Self { out, image, written: HashMap::new(), owner, now, last_directory: None }
    }

    /// Puts a file at `path`, in place of any that is there. A directory merges with a directory.
    fn put(
        &mut self,
        path: &[u8],
        mut header: Header,
        content: &mut dyn Read,
        replaces_any_kind: bool,
    ) -> io::Result<()> {
        let (directory, name) = split(path);
        let path = join(&self.directory(directory)?, name);
        let (is_directory, old) = (header.kind == Kind::Directory, self.kind(&path)?);
        match &old {
            // Otherwise a copy of `bin` would cut an image off from its `/usr/bin`.
            Some(Kind::Symlink(_))
                if is_directory && self.resolve(&path)?.1 == Some(Kind::Directory) =>
            {
                return Ok(());
            }
            Some(old) if (*old == Kind::Directory) != is_directory && !replaces_any_kind => {
                let kinds = [io::ErrorKind::IsADirectory, io::ErrorKind::NotADirectory];
                return Err(kinds[usize::from(is_directory)].into());
            }
            Some(Kind::Symlink(_) | Kind::Directory) => self.last_directory = None,
            _ => {}
        }
        let mut kind = header.kind.clone();
        if let Kind::HardLink(target) = &mut header.kind {
            let (directory, name) = split(target);
            *target = join(&self.resolve(directory)?.0, name);
            let linked = self.written.get(target).filter(|kind| **kind != Kind::Directory);
            kind =
                linked.ok_or_else(|| io::Error::other("a hard link has no earlier file"))?.clone();
            if *target == path {
                return Ok(());
            }
        }
        self.write(&path, header, content)?;
        self.written.insert(path, kind);
        Ok(())
    }

    /// Makes a directory and those that lead to it, unless they exist. Returns its real path.
    fn directory(&mut self, path: &[u8]) -> io::Result<Vec<u8>> {
        if let Some((_, real)) = self.last_directory.as_ref().filter(|(last, _)| last == path) {
            return Ok(real.clone());
        }
        let mut real = Vec::new();
        for name in components(&self.resolve(path)?.0) {
            real = join(&real, name);
            match self.kind(&real)? {
                Some(Kind::Directory) => {}
                Some(_) => return Err(io::ErrorKind::NotADirectory.into()),
                None => {
                    self.write(
                        &real,
                        Header::new(Kind::Directory, 0o755, self.now),
                        &mut io::empty(),
                    )?;
                    self.written.insert(real.clone(), Kind::Directory);
                }
            }
        }
        self.last_directory = Some((path.into(), real.clone()));
        Ok(real)
    }

    fn write(&mut self, path: &[u8], mut header: Header, content: &mut dyn Read) -> io::Result<()> {
        if let Some(Owner { uid, gid }) = self.owner {
            (header.uid, header.gid) = (uid, gid);
        }
        layer::write_entry(self.out, path, &header, content)
    }

    fn kind(&self, path: &[u8]) -> io::Result<Option<Kind>> {
        match self.written.get(path) {
            Some(kind) => Ok(Some(kind.clone())),
            None => Ok(self.image.stat(path)?.map(|found| found.header.kind)),
        }
    }

    fn resolve(&self, path: &[u8]) -> io::Result<(Vec<u8>, Option<Kind>)> {
        paths::resolve(path, &|path| self.kind(path))
    }

    fn finish(self) -> Result<()> {
        layer::write_end(self.out).during(|| "store a layer")
    }
}
