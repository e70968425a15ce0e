//! Paths within an image or a context. They are bytes, have no leading slash, and never lead out.

use std::io;

use calve_wire::layer::{Kind, join, split};

const MAX_SYMLINKS: u32 = 40;

pub(crate) fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

/// Takes out `.` and `..` without regard for symlinks, as Docker does.
pub(crate) fn clean(path: &[u8]) -> Vec<u8> {
    let mut names = Vec::new();
    for name in components(path) {
        if name == b".." {
            names.pop();
        } else {
            names.push(name);
        }
    }
    names.join(&b'/')
}

/// The clean absolute form of a path that may start from `directory`.
pub(crate) fn absolute(directory: &str, path: &str) -> String {
    let start = if path.starts_with('/') { "" } else { directory };
    format!("/{}", String::from_utf8_lossy(&clean(format!("{start}/{path}").as_bytes())))
}

/// Says what is at a path, of which all but the last name are known to be directories.
pub(crate) type Lookup<'a> = dyn Fn(&[u8]) -> io::Result<Option<Kind>> + 'a;

/// Follows every symlink in `path`. Returns where it leads, and what is there.
pub(crate) fn resolve(path: &[u8], lookup: &Lookup) -> io::Result<(Vec<u8>, Option<Kind>)> {
    let mut pending: Vec<_> = components(path).rev().map(<[u8]>::to_vec).collect();
    let (mut resolved, mut symlinks) = (Vec::new(), 0);
    // What is at each of the names in `resolved`.
    let mut kinds: Vec<Option<Kind>> = Vec::new();
    while let Some(name) = pending.pop() {
        if name == b".." {
            resolved.truncate(split(&resolved).0.len());
            kinds.pop();
            continue;
        }
        let next = join(&resolved, &name);
        let is_in_directory = kinds.last().is_none_or(|kind| *kind == Some(Kind::Directory));
        match if is_in_directory { lookup(&next)? } else { None } {
            Some(Kind::Symlink(_)) if symlinks == MAX_SYMLINKS => {
                return Err(rustix::io::Errno::LOOP.into());
            }
            Some(Kind::Symlink(target)) => {
                symlinks += 1;
                if target.starts_with(b"/") {
                    (resolved, kinds) = Default::default();
                }
                pending.extend(components(&target).rev().map(<[u8]>::to_vec));
            }
            kind => {
                resolved = next;
                kinds.push(kind);
            }
        }
    }
    Ok((resolved, kinds.pop().unwrap_or(Some(Kind::Directory))))
}
