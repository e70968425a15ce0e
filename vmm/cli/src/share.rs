//! The value of `--share`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, ensure};
use calve_sandbox::Builder;

use crate::placeholder::numbered;

/// Shares what `text` names, with the number of `clone` in place of each `{i}`.
pub(crate) fn apply(builder: Builder, text: &OsStr, clone: Option<u32>) -> Result<Builder> {
    let read_only = text.as_bytes().strip_suffix(b":ro");
    let paths = read_only.or(text.as_bytes().strip_suffix(b":rw")).unwrap_or(text.as_bytes());
    // GUEST is absolute, so HOST may have colons of its own.
    let colon = paths.windows(2).rposition(|pair| pair == b":/").with_context(|| {
        format!("--share takes HOST:GUEST[:ro], where GUEST is an absolute path, not {text:?}")
    })?;
    let [pattern, guest] = [&paths[..colon], &paths[colon + 1..]].map(OsStr::from_bytes);
    // A misspelt `:ro` must not give a writable directory with an odd name.
    ensure!(
        !guest.as_bytes().contains(&b':'),
        "--share has only :ro and :rw as options, and {text:?} has another"
    );
    let [host, guest] = [pattern, guest].map(|path| numbered(path, clone));
    if read_only.is_some() {
        return Ok(builder.share_read_only(host, guest));
    }
    // A directory for each clone is made. Any other that is missing is more likely a mistake.
    let is_own = clone.is_some() && numbered(pattern, Some(0)) != numbered(pattern, Some(1));
    if is_own && std::fs::symlink_metadata(&host).is_err() {
        std::fs::create_dir_all(&host).with_context(|| format!("cannot create {host:?}"))?;
    }
    Ok(builder.share(host, guest))
}
