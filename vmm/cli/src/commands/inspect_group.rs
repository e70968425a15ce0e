//! `calve inspect` for a group's snapshot.

use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;
use calve_protocol::group::{GroupManifest, Member};
use serde_json::json;

/// `describe` gives what `calve inspect` says of one member's snapshot, and `print` prints that.
pub(super) fn run<D: serde::Serialize>(
    path: &Path,
    is_json: bool,
    describe: fn(&Path) -> Result<D>,
    print: fn(&D, &mut io::Stdout) -> io::Result<()>,
) -> Result<()> {
    let mut members = Vec::new();
    for saved in GroupManifest::open(path)?.members {
        let description = describe(saved.open(path)?.directory().path())?;
        members.push((saved.member, description));
    }
    let mut out = io::stdout();
    if is_json {
        let to_json = |(Member { name, address }, snapshot): &(Member, D)| json!({"hostname": name, "address": address, "snapshot": snapshot});
        let members = Vec::from_iter(members.iter().map(to_json));
        return Ok(writeln!(out, "{}", json!({"members": members}))?);
    }
    for (index, (Member { name, address }, description)) in members.iter().enumerate() {
        let gap = if index == 0 { "" } else { "\n" };
        writeln!(out, "{gap}Member       {name} at {address}")?;
        print(description, &mut out)?;
    }
    Ok(())
}
