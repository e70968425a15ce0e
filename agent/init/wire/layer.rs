//! The layers of a build, which pass between the host and the guest as tar archives.
//!
//! They are OCI layers: a name that begins with `.wh.` removes the file with the rest of that name.
//! A path has no leading slash and leads through no symlink, and that of the root is `.`.

use std::io::{self, ErrorKind, Read, Write};
use std::ops::Range;

/// With this as its first argument, the init helps with a step of a build.
pub const BUILD_STEP_FLAG: &str = "--build-step";
/// Begins the name of an entry that removes a file.
pub const WHITEOUT: &[u8] = b".wh.";
/// The length of a layer that changes nothing.
pub const EMPTY_LEN: u64 = 2 * RECORD as u64;

const RECORD: usize = 512;
const XATTR: &[u8] = b"SCHILY.xattr.";

const NAME: Range<usize> = 0..100;
const MODE: Range<usize> = 100..108;
const UID: Range<usize> = 108..116;
const GID: Range<usize> = 116..124;
const SIZE: Range<usize> = 124..136;
const MTIME: Range<usize> = 136..148;
const CHECKSUM: Range<usize> = 148..156;
const TYPE: usize = 156;
const TARGET: Range<usize> = 157..257;
const MAGIC: Range<usize> = 257..265;
const MAJOR: Range<usize> = 329..337;
const MINOR: Range<usize> = 337..345;

/// What an entry is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A directory, which keeps the content of one that is there.
    Directory,
    /// A regular file of this size.
    File(u64),
    /// A symlink with this target.
    Symlink(Vec<u8>),
    /// Another name for the file with this path.
    HardLink(Vec<u8>),
    /// A character device with this major and minor number.
    CharDevice(u32, u32),
    /// A block device with this major and minor number.
    BlockDevice(u32, u32),
    /// A FIFO.
    Fifo,
}

/// All of an entry but its path and its content.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    /// What it is.
    pub kind: Kind,
    /// Its permissions, with the setuid, setgid and sticky bits.
    pub permissions: u32,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// When it was modified, in seconds.
    pub mtime: i64,
    /// The names and values of its extended attributes.
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Header {
    /// One that belongs to root.
    pub fn new(kind: Kind, permissions: u32, mtime: i64) -> Self {
        Self { kind, permissions, uid: 0, gid: 0, mtime, xattrs: Vec::new() }
    }

    /// The length of its content.
    pub fn size(&self) -> u64 {
        if let Kind::File(size) = self.kind { size } else { 0 }
    }
}

/// The path of a file's directory, which is empty for the root, and its name.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    match path.iter().rposition(|&byte| byte == b'/') {
        Some(slash) => (&path[..slash], &path[slash + 1..]),
        None => (b"", path),
    }
}

/// The reverse of [`split`].
pub fn join(directory: &[u8], name: &[u8]) -> Vec<u8> {
    let separator: &[u8] = if directory.is_empty() || name.is_empty() { b"" } else { b"/" };
    [directory, separator, name].concat()
}

/// Adds a file to a layer.
pub fn write_entry(
    out: &mut dyn Write,
    path: &[u8],
    header: &Header,
    content: &mut dyn Read,
) -> io::Result<()> {
    if split(path).1.starts_with(WHITEOUT) {
        let problem = "no image can hold a file whose name begins with .wh.";
        return Err(io::Error::new(ErrorKind::InvalidInput, problem));
    }
    write_header(out, path, header)?;
    write_content(out, content, header.size())
}

/// Has a layer remove a file, or a directory and all within it.
pub fn write_whiteout(out: &mut dyn Write, path: &[u8]) -> io::Result<()> {
    let (directory, name) = split(path);
    write_header(
        out,
        &join(directory, &[WHITEOUT, name].concat()),
        &Header::new(Kind::File(0), 0, 0),
    )
}

/// Completes a layer.
pub fn write_end(out: &mut dyn Write) -> io::Result<()> {
    out.write_all(&[0; EMPTY_LEN as usize])?;
    out.flush()
}

fn write_header(out: &mut dyn Write, path: &[u8], header: &Header) -> io::Result<()> {
    let (flag, target, device): (_, &[u8], _) = match &header.kind {
        Kind::File(_) => (b'0', b"", (0, 0)),
        Kind::HardLink(target) => (b'1', target, (0, 0)),
        Kind::Symlink(target) => (b'2', target, (0, 0)),
        &Kind::CharDevice(major, minor) => (b'3', b"", (major, minor)),
        &Kind::BlockDevice(major, minor) => (b'4', b"", (major, minor)),
        Kind::Directory => (b'5', b"", (0, 0)),
        Kind::Fifo => (b'6', b"", (0, 0)),
    };
    let (mut record, mut extensions) = ([0; RECORD], Vec::new());
    for (field, key, text) in [(NAME, "path", path), (TARGET, "linkpath", target)] {
        match record[field].get_mut(..text.len()) {
            Some(start) => start.copy_from_slice(text),
            None => add_extension(&mut extensions, key.as_bytes(), text),
        }
    }
    for (name, value) in &header.xattrs {
        add_extension(&mut extensions, &[XATTR, name].concat(), value);
    }
    if !extensions.is_empty() {
        let mut record = [0; RECORD];
        record[..3].copy_from_slice(b"pax");
        put_number(&mut record[SIZE], extensions.len() as i64);
        write_record(out, record, b'x')?;
        write_content(out, &mut &extensions[..], extensions.len() as u64)?;
    }
    let ids = [(UID, header.uid), (GID, header.gid), (MAJOR, device.0), (MINOR, device.1)];
    for (field, number) in ids {
        put_number(&mut record[field], number.into());
    }
    put_number(&mut record[MODE], header.permissions.into());
    put_number(&mut record[SIZE], header.size().cast_signed());
    put_number(&mut record[MTIME], header.mtime);
    write_record(out, record, flag)
}

fn write_record(out: &mut dyn Write, mut record: [u8; RECORD], flag: u8) -> io::Result<()> {
    record[TYPE] = flag;
    record[MAGIC].copy_from_slice(b"ustar\x0000");
    record[CHECKSUM].fill(b' ');
    let sum = record.iter().map(|&byte| i64::from(byte)).sum();
    put_number(&mut record[CHECKSUM], sum);
    out.write_all(&record)
}

fn write_content(out: &mut dyn Write, content: &mut dyn Read, size: u64) -> io::Result<()> {
    if io::copy(&mut content.take(size), out)? < size {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    out.write_all(&[0; RECORD][..padding(size)])
}

fn padding(size: u64) -> usize {
    size.wrapping_neg() as usize % RECORD
}

/// A pax record is `LENGTH KEY=VALUE\n`, where the length counts all of it.
fn add_extension(extensions: &mut Vec<u8>, key: &[u8], value: &[u8]) {
    let rest = [b" ", key, b"=", value, b"\n"].concat();
    let with_digits_of = |len: usize| rest.len() + len.to_string().len();
    extensions.extend(with_digits_of(with_digits_of(rest.len())).to_string().bytes().chain(rest));
}

/// In octal if that fits, and otherwise in two's complement with the top bit set.
fn put_number(field: &mut [u8], number: i64) {
    let digits = field.len() - 1;
    if (0..1 << (3 * digits)).contains(&number) {
        for (place, digit) in field[..digits].iter_mut().rev().enumerate() {
            *digit = b'0' + (number >> (3 * place) & 7) as u8;
        }
        field[digits] = 0;
    } else {
        field.copy_from_slice(&i128::from(number).to_be_bytes()[16 - field.len()..]);
        field[0] |= 0x80;
    }
}

fn number(field: &[u8]) -> i64 {
    if field[0] & 0x80 == 0 {
        return until_nul(field).iter().fold(0, |number, digit| number << 3 | i64::from(digit & 7));
    }
    let top = i64::from((field[0] << 1).cast_signed() >> 1);
    field[1..].iter().fold(top, |number, &byte| number << 8 | i64::from(byte))
}

fn until_nul(field: &[u8]) -> &[u8] {
    field.split(|&byte| byte == 0).next().unwrap_or_default()
}

/// Gets a layer's entry: its path, its header and its content.
pub type Visit<'a> = dyn FnMut(&[u8], &Header, &mut dyn Read) -> io::Result<()> + 'a;

/// Reads a layer that this module wrote. It is for the guest: the host has a reader of any archive.
pub fn read(input: &mut dyn Read, visit: &mut Visit) -> io::Result<()> {
    let mut extensions = Vec::new();
    loop {
        let mut record = [0; RECORD];
        input.read_exact(&mut record)?;
        if record[TYPE] == 0 {
            return input.read_exact(&mut record);
        }
        let size = number(&record[SIZE]).cast_unsigned();
        let mut content = (&mut *input).take(size);
        if record[TYPE] == b'x' {
            content.read_to_end(&mut extensions)?;
        } else {
            let (path, header) = parse(&record, &extensions).ok_or(ErrorKind::InvalidData)?;
            visit(path, &header, &mut content)?;
            extensions.clear();
        }
        io::copy(&mut content, &mut io::sink())?;
        input.read_exact(&mut record[..padding(size)])?;
    }
}

fn parse<'a>(record: &'a [u8; RECORD], mut extensions: &'a [u8]) -> Option<(&'a [u8], Header)> {
    let (mut path, mut target) = (until_nul(&record[NAME]), until_nul(&record[TARGET]));
    let mut xattrs = Vec::new();
    while let Some(space) = extensions.iter().position(|&byte| byte == b' ') {
        let len = str::from_utf8(&extensions[..space]).ok()?.parse().ok()?;
        let (line, rest) = extensions.split_at_checked(len)?;
        let mut pair = line.get(space + 1..)?.strip_suffix(b"\n")?.splitn(2, |&byte| byte == b'=');
        match (pair.next()?, pair.next()?) {
            (b"path", value) => path = value,
            (b"linkpath", value) => target = value,
            (key, value) => xattrs.push((key.strip_prefix(XATTR)?.into(), value.into())),
        }
        extensions = rest;
    }
    let id = |field| number(&record[field]) as u32;
    let kind = match record[TYPE] {
        b'0' => Kind::File(number(&record[SIZE]).cast_unsigned()),
        b'1' => Kind::HardLink(target.into()),
        b'2' => Kind::Symlink(target.into()),
        b'3' => Kind::CharDevice(id(MAJOR), id(MINOR)),
        b'4' => Kind::BlockDevice(id(MAJOR), id(MINOR)),
        b'5' => Kind::Directory,
        b'6' => Kind::Fifo,
        _ => return None,
    };
    let (permissions, mtime) = (id(MODE), number(&record[MTIME]));
    Some((path, Header { kind, permissions, uid: id(UID), gid: id(GID), mtime, xattrs }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_written_is_read_back_whatever_its_lengths_and_numbers() {
        let mut entries = Vec::new();
        // The length of a pax record gains a digit at 100 and at 1,000.
        for len in (70..110).chain(980..1010) {
            let mut header = Header::new(Kind::Symlink(vec![b't'; len]), 0o777, -(len as i64));
            (header.uid, header.gid) = (u32::MAX - 1, 1 << 21);
            header.xattrs.push((b"user.a".into(), [b"\n =\0", &vec![7; len][..]].concat()));
            entries.push((vec![b'p'; len], header, Vec::new()));
            let header = Header::new(Kind::File(len as u64), 0o4755, 1 << 40);
            entries.push((b"d/file".into(), header, vec![b'c'; len]));
        }
        let (mut layer, mut found) = (Vec::new(), Vec::new());
        for (path, header, content) in &entries {
            write_entry(&mut layer, path, header, &mut &content[..]).unwrap();
        }
        write_end(&mut layer).unwrap();
        let visit: &mut Visit = &mut |path, header, content| {
            found.push((path.to_vec(), header.clone(), io::read_to_string(content)?.into_bytes()));
            Ok(())
        };
        read(&mut &layer[..], visit).unwrap();
        assert!(read(&mut &layer[..layer.len() - 1], &mut |_, _, _| Ok(())).is_err());
        assert_eq!(found, entries);
    }

    #[test]
    fn a_file_cannot_pass_for_a_whiteout() {
        let header = Header::new(Kind::Fifo, 0, 0);
        assert!(write_entry(&mut Vec::new(), b"a/.wh.b", &header, &mut io::empty()).is_err());
    }
}
