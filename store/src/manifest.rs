//! The list of a stored snapshot's files and chunks. A released version never changes, and a
//! manifest that is read may be hostile.

use std::collections::BTreeSet;
use std::fmt;

use calve_snapshot::directory;
use calve_snapshot::memory::PAGE_SIZE;
use serde::de::{DeserializeOwned, IgnoredAny, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::hash::Hash;
use crate::{Error, Result};

const VERSION: u32 = 1;
/// A guest that touches one page waits for a whole chunk, and a diff stores whole chunks again. But
/// below this size a request costs more than its bytes do.
pub(crate) const CHUNK_BYTES: u64 = 256 << 10;
pub(crate) const MAX_LEN: usize = 128 << 20;
/// The most text that a chunk's number takes in a list, and that its hash adds.
const NUMBER_LEN: usize = 10;
const HASH_LEN: usize = 69;
const MAX_FILES: usize = 128;
/// Above the largest disk with its tables.
const MAX_FILE_BYTES: u64 = 1 << 45;

/// The object that a snapshot's name leads to.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Head {
    calve_snapshot: u32,
    pub(crate) manifest: Hash,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    calve_snapshot: u32,
    pub(crate) chunk_bytes: u64,
    #[serde(deserialize_with = "files")]
    pub(crate) files: Vec<Listing>,
    /// The numbers of the chunks of RAM that a clone is likely to need.
    #[serde(deserialize_with = "working_set")]
    pub(crate) working_set: Vec<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Listing {
    pub(crate) name: String,
    pub(crate) bytes: u64,
    /// The number and the hash of each chunk that is not zeros, in order.
    pub(crate) chunks: Vec<(u64, Hash)>,
}

/// A chunk at one place in one file.
#[derive(Debug)]
pub(crate) struct Piece {
    pub(crate) file: usize,
    pub(crate) offset: u64,
    pub(crate) len: usize,
    pub(crate) hash: Hash,
}

impl Piece {
    pub(crate) fn end(&self) -> u64 {
        self.offset + self.len as u64
    }
}

impl Head {
    pub(crate) const MAX_LEN: usize = 4096;

    pub(crate) fn new(manifest: Hash) -> Self {
        Self { calve_snapshot: VERSION, manifest }
    }

    pub(crate) fn parse(json: &[u8]) -> Result<Self> {
        parse(json)
    }

    /// Whether what does not parse may be a damaged name, or one that a later release wrote.
    pub(crate) fn resembles(json: &[u8]) -> bool {
        json.trim_ascii_start().starts_with(b"{")
            && String::from_utf8_lossy(json).contains("\"calve_snapshot\"")
    }
}

impl Manifest {
    pub(crate) fn new(files: Vec<Listing>, working_set: Vec<u64>) -> Self {
        Self { calve_snapshot: VERSION, chunk_bytes: CHUNK_BYTES, files, working_set }
    }

    pub(crate) fn parse(json: &[u8]) -> Result<Self> {
        let manifest: Self = parse(json)?;
        match manifest.problem() {
            Some(problem) => {
                Err(Error::invalid_data(format!("its manifest is malformed: {problem}")))
            }
            None => Ok(manifest),
        }
    }

    /// What would be wrong with it if it listed this many more chunks.
    pub(crate) fn problem_with_more_chunks(&self, chunks: usize) -> Option<&'static str> {
        let len = to_json(self).len() + chunks * (NUMBER_LEN + HASH_LEN);
        self.problem().or((len > MAX_LEN).then_some("it has more than about 400 GiB of data"))
    }

    fn problem(&self) -> Option<&'static str> {
        let names: BTreeSet<_> = self.files.iter().map(|file| &*file.name).collect();
        let is_in_order = |file: &Listing| {
            let numbers = file.chunks.iter().map(|&(number, _)| number);
            numbers.chain([file.bytes.div_ceil(self.chunk_bytes)]).is_sorted_by(|a, b| a < b)
        };
        let is_paged = |file: &Listing| file.bytes.is_multiple_of(PAGE_SIZE as u64);
        let problem = if !(16..=22).any(|bits| self.chunk_bytes == 1 << bits) {
            "its chunk size is not a power of two from 64 KiB to 4 MiB"
        } else if self.files.len() > MAX_FILES {
            "it has more than 128 files"
        } else if names.len() < self.files.len() || !names.iter().all(|name| is_stored(name)) {
            "it lists a file twice, or one that is not part of a snapshot"
        } else if !names.contains(directory::STATE) || !names.contains(directory::MEMORY) {
            "it lacks the state file or the memory file"
        } else if self.files.iter().any(|file| file.bytes > MAX_FILE_BYTES) {
            "a file has more than 32 TiB"
        } else if !is_paged(&self.files[self.memory()]) {
            "its RAM is not a whole number of pages"
        } else if !self.files.iter().all(is_in_order) {
            "a file's chunks are out of order, or past its end"
        } else if !self.working_set.is_sorted_by(|a, b| a < b) {
            "its working set is out of order"
        } else {
            return None;
        };
        Some(problem)
    }

    /// The index of the memory file among the files.
    pub(crate) fn memory(&self) -> usize {
        self.files.iter().position(|file| file.name == directory::MEMORY).expect("it was checked")
    }

    /// All that is not zeros, by file and then by offset.
    pub(crate) fn pieces(&self) -> impl Iterator<Item = Piece> {
        self.files.iter().enumerate().flat_map(move |(file, listing)| {
            listing.chunks.iter().map(move |(number, hash)| {
                let offset = number * self.chunk_bytes;
                let len = (listing.bytes - offset).min(self.chunk_bytes) as usize;
                Piece { file, offset, len, hash: hash.clone() }
            })
        })
    }

    /// The most disk space that its files take.
    pub(crate) fn bytes(&self) -> u64 {
        self.pieces().map(|piece| piece.len as u64).sum()
    }
}

/// Whether a store keeps a snapshot's file of this name. It has no diffs, and its own checksums.
pub(crate) fn is_stored(name: &str) -> bool {
    directory::is_part_of_snapshot(name)
        && ![directory::MEMORY_DIFF, directory::DIFF, directory::CHECKSUMS].contains(&name)
        && name.len() <= 255
        && !name.contains(|character: char| character == '/' || character.is_control())
}

/// Whether a stored file is a disk's base or layer.
pub(crate) fn is_disk(name: &str) -> bool {
    name.ends_with(".qcow2")
}

pub(crate) fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("plain data always encodes")
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        calve_snapshot: u32,
    }
    // Serde's own message could quote any amount of the input.
    let refuse = |error: serde_json::Error| {
        let (line, column) = (error.line(), error.column());
        Error::invalid_data(format!(
            "it is not a calve snapshot, or is damaged at line {line}, column {column}"
        ))
    };
    match serde_json::from_slice::<Versioned>(json).map_err(refuse)?.calve_snapshot {
        VERSION => serde_json::from_slice(json).map_err(refuse),
        version => Err(Error::invalid_data(format!(
            "it is stored in version {version}, and this calve reads {VERSION}; upgrade calve"
        ))),
    }
}

fn files<'de, D: Deserializer<'de>>(json: D) -> std::result::Result<Vec<Listing>, D::Error> {
    json.deserialize_seq(UntilInvalid(|files| files.len() > MAX_FILES))
}

fn working_set<'de, D: Deserializer<'de>>(json: D) -> std::result::Result<Vec<u64>, D::Error> {
    json.deserialize_seq(UntilInvalid(|numbers| matches!(numbers, [.., a, b] if a >= b)))
}

/// Stops storing a list's items once it is invalid, since they can take more memory than their
/// text.
struct UntilInvalid<T>(fn(&[T]) -> bool);

impl<'de, T: Deserialize<'de>> Visitor<'de> for UntilInvalid<T> {
    type Value = Vec<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> std::result::Result<Vec<T>, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = list.next_element()? {
            items.push(item);
            if self.0(&items) {
                return IgnoredAny.visit_seq(list).map(|_| items);
            }
        }
        Ok(items)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn version_1() -> Value {
        let hash = "ab".repeat(32);
        json!({"calve_snapshot": 1, "chunk_bytes": 65536, "working_set": [0, 2], "files": [
            {"name": "memory", "bytes": 135168, "chunks": [[0, hash], [2, hash]]},
            {"name": "state", "bytes": 7, "chunks": [[0, hash]]},
            {"name": "disk-root.qcow2", "bytes": 0, "chunks": []},
        ]})
    }

    #[test]
    fn version_1_is_read() {
        let manifest = Manifest::parse(&to_json(&version_1())).unwrap();
        let places: Vec<_> = manifest.pieces().map(|it| (it.file, it.offset, it.len)).collect();
        assert_eq!(places, [(0, 0, 65536), (0, 131072, 4096), (1, 0, 7)]);
    }

    #[test]
    fn its_length_is_predicted() {
        let mut manifest = Manifest::parse(&to_json(&version_1())).unwrap();
        let chunks_in = |gib: u64| ((gib << 30) / CHUNK_BYTES) as usize;
        assert_eq!(manifest.problem_with_more_chunks(chunks_in(400)), None);
        assert!(manifest.problem_with_more_chunks(chunks_in(420)).unwrap().contains("400 GiB"));

        let before = to_json(&manifest).len();
        manifest.files[0].chunks.push((MAX_FILE_BYTES / CHUNK_BYTES, Hash::of(b"")));
        assert_eq!(to_json(&manifest).len() - before, NUMBER_LEN + HASH_LEN);
    }

    #[test]
    fn an_invalid_list_is_not_kept_whole() {
        let mut manifest = version_1();
        manifest["files"] = json!(vec![json!({"name": "", "bytes": 0, "chunks": []}); 1000]);
        manifest["working_set"] = json!(vec![0; 1000]);
        let kept: Manifest = parse(&to_json(&manifest)).unwrap();
        assert_eq!((kept.files.len(), kept.working_set.len()), (129, 2));
        assert_eq!(kept.problem(), Some("it has more than 128 files"));
    }

    #[test]
    fn each_problem_is_refused_by_name() {
        for (field, value, expected) in [
            ("/calve_snapshot", json!(2), "upgrade calve"),
            ("/chunk_bytes", json!(0), "power of two"),
            ("/chunk_bytes", json!(1_u64 << 40), "power of two"),
            ("/files/2/name", json!("disk-/../../x.qcow2"), "not part of"),
            ("/files/2/name", json!("diff"), "not part of"),
            ("/files/2/name", json!("state"), "twice"),
            ("/files/0/name", json!("sandbox.json"), "lacks"),
            ("/files/2/bytes", json!(u64::MAX), "32 TiB"),
            ("/files/0/bytes", json!(135169), "pages"),
            ("/files/0/chunks/1/0", json!(0), "out of order"),
            ("/files/0/chunks/1/0", json!(u64::MAX), "past its end"),
            ("/files/0/chunks/1/1", json!("../".repeat(21) + "x"), "damaged"),
            ("/working_set/1", json!(0), "working set"),
        ] {
            let mut manifest = version_1();
            *manifest.pointer_mut(field).unwrap() = value;
            let error = Manifest::parse(&to_json(&manifest)).unwrap_err();
            assert!(error.message.contains(expected), "{field}: {error}");
        }
    }
}
