//! Prints the descriptions of files.

use std::os::unix::ffi::OsStrExt;
use std::time::UNIX_EPOCH;

use anyhow::Result;
use calve_sandbox::{FileKind, Metadata};
use serde_json::{Value, json};

use crate::commands::print_result;
use crate::output::{add_text, escaped, table};
use crate::status;

pub(super) fn print_one(entry: &Metadata, is_json: bool) -> Result<()> {
    if is_json {
        return print_result(&to_json(entry).to_string(), None);
    }
    print_all(std::slice::from_ref(entry), false)
}

pub(super) fn print_all(entries: &[Metadata], is_json: bool) -> Result<()> {
    if is_json {
        let objects: Vec<_> = entries.iter().map(|entry| to_json(entry).to_string()).collect();
        return print_result(&format!("[{}]", objects.join(",")), None);
    }
    let printed = table::print(&entries.iter().map(to_row).collect::<Vec<_>>());
    printed.map_err(|cause| status::write_error("write to standard output", cause))
}

fn kind_name(kind: FileKind) -> &'static str {
    match kind {
        FileKind::File => "file",
        FileKind::Directory => "directory",
        FileKind::Symlink => "symlink",
        _ => "special",
    }
}

pub(in crate::commands) fn to_json(entry: &Metadata) -> Value {
    let modified = match entry.modified.duration_since(UNIX_EPOCH) {
        Ok(after) => after.as_secs_f64(),
        Err(before) => -before.duration().as_secs_f64(),
    };
    let mut object = json!({
        "type": kind_name(entry.kind),
        "size": entry.size,
        "mode": entry.mode,
        "uid": entry.uid,
        "gid": entry.gid,
        "user": entry.user,
        "group": entry.group,
        "modified": modified,
        "link_target": null,
        "resolved_type": entry.resolved_kind.map(kind_name),
    });
    add_text(&mut object, "path", entry.path.as_os_str().as_bytes());
    if let Some(target) = &entry.link_target {
        add_text(&mut object, "link_target", target.as_os_str().as_bytes());
    }
    object
}

fn to_row(entry: &Metadata) -> [String; 5] {
    let name = |name: &Option<String>, id: u32| name.as_ref().map_or(id.to_string(), escaped);
    let mut path = escaped(&entry.path);
    if let Some(target) = &entry.link_target {
        path = format!("{path} -> {}", escaped(target));
    }
    [
        kind_name(entry.kind).into(),
        format!("{:04o}", entry.mode),
        format!("{}:{}", name(&entry.user, entry.uid), name(&entry.group, entry.gid)),
        entry.size.to_string(),
        path,
    ]
}
