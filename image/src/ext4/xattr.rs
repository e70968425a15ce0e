//! A file's extended attributes, which share one block.

use std::io;

use super::{BLOCK, Fields};
use crate::error::{invalid, quoted, too_large};

const HEADER: usize = 32;
const ENTRY: usize = 16;
const END_MARK: usize = 4;
/// The tags of those entries of an ACL that have an id.
const NAMED_USER: u8 = 2;
const NAMED_GROUP: u8 = 8;

/// The prefixes that ext4 stores as a number. Linux offers no way to read other names.
const NAMESPACES: [(&[u8], u8); 5] = [
    (b"user.", 1),
    (b"system.posix_acl_access", 2),
    (b"system.posix_acl_default", 3),
    (b"trusted.", 4),
    (b"security.", 6),
];

#[derive(Default)]
pub(crate) struct Xattrs(Vec<Xattr>);

struct Xattr {
    namespace: u8,
    name: Vec<u8>,
    value: Vec<u8>,
}

impl Xattrs {
    /// Takes a name and a value as `setxattr` does, and ignores those of other systems.
    pub(crate) fn set(&mut self, full_name: &[u8], value: &[u8]) -> io::Result<()> {
        let known = NAMESPACES.iter().find(|(prefix, _)| full_name.starts_with(prefix));
        let Some(&(prefix, namespace)) = known else { return Ok(()) };
        let name = full_name[prefix.len()..].to_vec();
        let malformed = || invalid(format!("its attribute {} is malformed", quoted(full_name)));
        let is_acl = !prefix.ends_with(b".");
        if is_acl != name.is_empty() || full_name.len() > 255 || name.contains(&0) {
            return Err(malformed());
        }
        let value = if is_acl { compact_acl(value).ok_or_else(malformed)? } else { value.into() };

        self.0.retain(|old| (old.namespace, &old.name) != (namespace, &name));
        self.0.push(Xattr { namespace, name, value });
        // Linux stops searching a block at the first entry that sorts after the name it wants.
        self.0.sort_by(|a, b| a.order().cmp(&b.order()));
        if HEADER + self.size() + END_MARK > BLOCK as usize {
            return Err(too_large("its extended attributes take more than 4 KiB"));
        }
        Ok(())
    }

    /// The names and values, as `getxattr` gives them.
    pub(crate) fn to_list(&self) -> Vec<(Vec<u8>, Vec<u8>)> {
        let full = |Xattr { namespace, name, value }: &Xattr| {
            let (prefix, _) = NAMESPACES.iter().find(|(_, number)| number == namespace)?;
            let value = if name.is_empty() { expand_acl(value) } else { value.clone() };
            Some(([prefix, &name[..]].concat(), value))
        };
        self.0.iter().filter_map(full).collect()
    }

    /// The space that the entries and values take.
    pub(crate) fn size(&self) -> usize {
        self.0.iter().map(|xattr| ENTRY + padded(&xattr.name) + padded(&xattr.value)).sum()
    }

    pub(super) fn block(&self) -> Option<Vec<u8>> {
        if self.0.is_empty() {
            return None;
        }
        let mut block = vec![0; BLOCK as usize];
        block.put_u32(0, 0xea02_0000); // h_magic
        block.put_u32(4, 1); // h_refcount
        block.put_u32(8, 1); // h_blocks
        let (mut entry, mut values) = (HEADER, block.len());
        for Xattr { namespace, name, value } in &self.0 {
            values -= padded(value);
            block.put(values, value);
            let hash = name.iter().fold(0_u32, |hash, &byte| hash.rotate_left(5) ^ u32::from(byte));
            let words = block[values..][..padded(value)].as_chunks().0.iter();
            let hash =
                words.fold(hash, |hash, &word| hash.rotate_left(16) ^ u32::from_le_bytes(word));

            block.put(entry, &[name.len() as u8, *namespace]);
            block.put_u16(entry + 2, if value.is_empty() { 0 } else { values as u16 });
            block.put_u32(entry + 8, value.len() as u32);
            block.put_u32(entry + 12, hash);
            block.put(entry + ENTRY, name);
            entry += ENTRY + padded(name);
        }
        Some(block)
    }
}

impl Xattr {
    fn order(&self) -> (u8, usize, &[u8]) {
        (self.namespace, self.name.len(), &self.name)
    }
}

fn padded(bytes: &[u8]) -> usize {
    bytes.len().next_multiple_of(4)
}

/// On disk an ACL has version 1, not 2, and only entries for a named user or group have an id.
fn compact_acl(acl: &[u8]) -> Option<Vec<u8>> {
    let (entries, []) = acl.strip_prefix(&2_u32.to_le_bytes())?.as_chunks::<8>() else {
        return None;
    };
    let mut compact = 1_u32.to_le_bytes().to_vec();
    for entry in entries {
        let has_id = matches!(entry[0], NAMED_USER | NAMED_GROUP);
        compact.extend(if has_id { entry } else { &entry[..4] });
    }
    Some(compact)
}

/// The reverse of [`compact_acl`].
fn expand_acl(compact: &[u8]) -> Vec<u8> {
    let mut acl = 2_u32.to_le_bytes().to_vec();
    let mut words = compact.as_chunks::<4>().0.iter().skip(1);
    while let Some(entry) = words.next() {
        let id = if matches!(entry[0], NAMED_USER | NAMED_GROUP) { words.next() } else { None };
        acl.extend(entry.iter().chain(id.unwrap_or(&[0xff; 4])));
    }
    acl
}
