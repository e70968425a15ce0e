//! The RPCs on a guest's paths.

use std::path::Path;

use calve_protocol::lock;
use calve_sandbox::{FileKind, Metadata};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::connect::Call;
use crate::fault::{Fault, Kind, Result, invalid};

const MAX_LISTED: usize = 100_000;
/// Protobuf's times are within the years 1 to 9999.
const FIRST_SECOND: i64 = -62_135_596_800;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Target {
    path: String,
    depth: u32,
}

#[derive(Deserialize)]
pub(super) struct Move {
    source: String,
    destination: String,
}

/// A symlink has the kind and the mode of what it leads to.
pub(super) fn describe(found: &Metadata) -> Value {
    let kind = match found.resolved_kind.unwrap_or(found.kind) {
        FileKind::File => "FILE_TYPE_FILE",
        FileKind::Directory => "FILE_TYPE_DIRECTORY",
        FileKind::Symlink => "FILE_TYPE_SYMLINK",
        _ => "FILE_TYPE_UNSPECIFIED",
    };
    let mut permissions = String::from(match found.kind {
        FileKind::Directory => 'd',
        FileKind::Symlink => 'L',
        _ => '-',
    });
    for (index, letter) in "rwxrwxrwx".char_indices() {
        permissions.push(if found.mode & (0o400 >> index) != 0 { letter } else { '-' });
    }
    let modified =
        Timestamp::try_from(found.modified).ok().filter(|it| it.as_second() >= FIRST_SECOND);
    let mut entry = json!({
        "name": found.path.file_name().unwrap_or("/".as_ref()).to_string_lossy(),
        "path": found.path.to_string_lossy(),
        "type": kind,
        "size": found.size.to_string(),
        "mode": found.resolved_mode.unwrap_or(found.mode) & 0o777,
        "permissions": permissions,
        "owner": found.user.clone().unwrap_or(found.uid.to_string()),
        "group": found.group.clone().unwrap_or(found.gid.to_string()),
        "modifiedTime": modified.unwrap_or_default(),
    });
    if let Some(target) = found.resolved_path.as_ref().or(found.link_target.as_ref()) {
        entry["symlinkTarget"] = target.to_string_lossy().into();
        entry["isSymlink"] = true.into();
    }
    entry
}

pub(super) fn stat(call: &Call, target: Target) -> Result<Value> {
    let account = call.account()?;
    let found = account.files(&call.entry.sandbox).stat(account.resolve(&target.path)?);
    // A path through a file does not exist either.
    let found = found.map_err(|it| Fault::from(it).recast(Kind::Invalid, Kind::NotFound))?;
    Ok(json!({"entry": describe(&found)}))
}

pub(super) fn make_directory(call: &Call, target: Target) -> Result<Value> {
    let account = call.account()?;
    let (files, path) = (account.files(&call.entry.sandbox), account.resolve(&target.path)?);
    if let Ok(found) = files.stat(&path) {
        return match found.resolved_kind.unwrap_or(found.kind) {
            FileKind::Directory => Err(Kind::Conflict.because(format!("{path:?} exists already"))),
            _ => invalid(format!("{path:?} exists, and is not a directory")),
        };
    }
    files.create_dir_all(&path).map_err(in_the_way)?;
    Ok(json!({"entry": describe(&files.stat(&path)?)}))
}

/// A client takes a conflict to mean that the directory is there.
fn in_the_way(error: calve_sandbox::Error) -> Fault {
    Fault::from(error).recast(Kind::Conflict, Kind::Invalid)
}

pub(super) fn rename(call: &Call, request: Move) -> Result<Value> {
    let account = call.account()?;
    let (from, to) = (account.resolve(&request.source)?, account.resolve(&request.destination)?);
    let files = account.files(&call.entry.sandbox);
    files.stat(&from)?;
    files.create_dir_all(to.parent().unwrap_or(Path::new("/"))).map_err(in_the_way)?;
    files.rename(from, &to)?;
    Ok(json!({"entry": describe(&files.stat(&to)?)}))
}

pub(super) fn remove(call: &Call, target: Target) -> Result<Value> {
    if target.path.is_empty() {
        return invalid("the path to remove is empty");
    }
    let account = call.account()?;
    let removed = account.files(&call.entry.sandbox).remove_all(account.resolve(&target.path)?);
    match removed.map_err(Fault::from) {
        Err(fault) if fault.kind != Kind::NotFound => Err(fault),
        _ => Ok(json!({})),
    }
}

/// It returns text, which for a long listing takes far less memory than a tree of values.
pub(super) fn list(call: &Call, target: Target) -> Result<String> {
    let account = call.account()?;
    let (files, path) = (account.files(&call.entry.sandbox), account.resolve(&target.path)?);
    let _only_one = lock(&call.entry.listing);
    let entries = files.list_up_to(path, target.depth.max(1), MAX_LISTED)?;
    let entries = Vec::from_iter(entries.into_iter().map(|found| describe(&found).to_string()));
    Ok(format!(r#"{{"entries":[{}]}}"#, entries.join(",")))
}
