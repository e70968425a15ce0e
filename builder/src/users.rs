//! Looks up owners in an image's `/etc/passwd` and `/etc/group`.

use std::io::Read;

use calve_wire::layer::Kind;

use crate::error::{During, Result, invalid, quoted};
use crate::source::Source;

const PASSWD: &str = "/etc/passwd";
const GROUP: &str = "/etc/group";
const MAX_TABLE_LEN: u64 = 16 << 20;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Owner {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
}

impl Owner {
    /// From the `USER[:GROUP]` of `--chown`. Without a group, the gid has the number of the uid.
    pub(crate) fn of_chown(image: &dyn Source, text: &str) -> Result<Self> {
        let (user, group) = text.split_once(':').unwrap_or((text, ""));
        let uid = id(image, PASSWD, user)?;
        Ok(Self { uid, gid: if group.is_empty() { uid } else { id(image, GROUP, group)? } })
    }

    /// From a USER, whose group is otherwise its primary one.
    pub(crate) fn of_user(image: &dyn Source, text: &str) -> Result<Self> {
        let owner = Self::of_chown(image, text)?;
        let primary = if text.contains(':') { None } else { field(image, PASSWD, text, 3)? };
        Ok(Self { gid: primary.unwrap_or(owner.gid), ..owner })
    }
}

fn id(image: &dyn Source, table: &str, name: &str) -> Result<u32> {
    if let Ok(id) = name.parse() {
        return Ok(id);
    }
    match field(image, table, name, 2)? {
        Some(id) => Ok(id),
        None if matches!(name, "" | "root") => Ok(0),
        None => invalid(format!(
            "the image has no {} in {table}; add it, or use a number",
            quoted(name)
        )),
    }
}

/// A number in the line for `name`.
fn field(image: &dyn Source, table: &str, name: &str, index: usize) -> Result<Option<u32>> {
    let mut bytes = Vec::new();
    let mut read = || match image.follow(table.as_bytes())? {
        Some((path, found)) if matches!(found.header.kind, Kind::File(_)) => {
            image.read(&path, &found, &mut |it| {
                it.take(MAX_TABLE_LEN).read_to_end(&mut bytes).map(drop)
            })
        }
        _ => Ok(()),
    };
    read().during(|| format!("read the image's {table}"))?;
    let text = String::from_utf8_lossy(&bytes);
    let line = text.lines().find(|line| line.split(':').next() == Some(name));
    Ok(line.and_then(|line| line.split(':').nth(index)?.parse().ok()))
}
