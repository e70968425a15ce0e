//! A folder's list of checksums: a line for each file but the state file, which has its own.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};

use crate::error::{During, Error, Result};
use crate::folder::{CHECKSUMS, FolderReader, STATE, is_part_of_snapshot};
use crate::memory::{PAGE_SIZE, is_zero};
use crate::sparse;

/// Room for 240 files with the longest names.
const MAX_LEN: u64 = 64 << 10;

/// The text of the list for these files.
pub(crate) fn list(files: &[(String, File)]) -> io::Result<String> {
    let listed = files.iter().filter(|(name, _)| name != STATE);
    listed.map(|(name, file)| Ok(format!("{} {name}\n", checksum(file)?))).collect()
}

/// Each listed checksum, by its file's name.
pub(crate) fn read(folder: &FolderReader) -> Result<BTreeMap<String, String>> {
    let (path, mut bytes) = (folder.path().join(CHECKSUMS), Vec::new());
    let read = folder.file(CHECKSUMS)?.take(MAX_LEN + 1).read_to_end(&mut bytes);
    if read.during(|| format!("read {path:?}"))? as u64 > MAX_LEN {
        return Err(Error::Invalid(format!("{path:?} has more than {MAX_LEN} bytes")));
    }
    let text = String::from_utf8_lossy(&bytes);
    let lines = text.lines().filter_map(|line| line.split_once(' '));
    let lines = lines.filter(|(_, name)| is_part_of_snapshot(name));
    Ok(lines.map(|(sum, name)| (name.into(), sum.into())).collect())
}

/// Fails at the first file that is missing, unlisted or not as it was written.
pub(crate) fn verify(folder: &FolderReader) -> Result<()> {
    let (listed, present) = (read(folder)?, folder.names()?);
    let present = present.iter().filter(|name| ![STATE, CHECKSUMS].contains(&name.as_str()));
    present.chain(listed.keys()).collect::<BTreeSet<_>>().into_iter().try_for_each(|name| {
        let path = folder.path().join(name);
        let found = checksum(&folder.file(name)?).during(|| format!("read {path:?}"))?;
        let problem = match listed.get(name) {
            Some(expected) if *expected == found => return Ok(()),
            Some(expected) => format!("is damaged: its checksum is {found}, and was {expected:?}"),
            None => "is not in the snapshot's list of checksums".into(),
        };
        Err(Error::Invalid(format!("{path:?} {problem}")))
    })
}

/// A CRC-32 of the length, and of the place and content of each page that is not zeros. So a copy
/// that has gained or lost holes has the same one.
fn checksum(file: &File) -> io::Result<String> {
    let mut hasher = crc32fast::Hasher::new();
    let len = sparse::read_data(file, |offset, bytes| {
        let pages = (offset..).step_by(PAGE_SIZE).zip(bytes.chunks(PAGE_SIZE));
        for (offset, page) in pages.filter(|(_, page)| !is_zero(page)) {
            hasher.update(&offset.to_le_bytes());
            hasher.update(page);
        }
        Ok(())
    })?;
    hasher.update(&len.to_le_bytes());
    Ok(format!("{:08x}", hasher.finalize()))
}
