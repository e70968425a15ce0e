//! The records of detached sandboxes whose time to live has passed. Nothing else is left of those,
//! and their names are free, but a user can still find out what became of them.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use calve_protocol::random_u32;
use calve_protocol::record::Record;
use calve_protocol::stop::StopReason;

const KEPT_FOR: Duration = Duration::from_secs(24 * 3600);
/// Were every write to look at all the records, many sandboxes would take quadratic time to expire.
const WRITES_PER_SWEEP: u32 = 256;

/// A directory with the latest such record for each name.
#[derive(Debug)]
pub struct Expired(PathBuf);

impl Expired {
    pub(crate) fn in_home(home: &Path) -> Self {
        Self(home.join("expired"))
    }

    /// Keeps the record of a sandbox that has just expired. A failure loses only this note.
    pub fn add(&self, mut record: Record) {
        record.set_stopped(StopReason::Expired);
        // Its variables may be secret.
        record.defaults = Default::default();
        let _ = DirBuilder::new().mode(0o700).create(&self.0);
        if let Ok(json) = serde_json::to_vec(&record) {
            let _ = fs::write(self.0.join(&record.info.name), json);
        }
        if random_u32().is_ok_and(|random| random % WRITES_PER_SWEEP == 0) {
            self.list();
        }
    }

    /// The record of the last sandbox of this name that has expired within a day.
    pub fn find(&self, name: &str) -> Option<Record> {
        let path = self.0.join(name);
        let age = path.metadata().ok()?.modified().ok()?.elapsed().unwrap_or_default();
        let record: Record = serde_json::from_slice(&fs::read(&path).ok()?).ok()?;
        if age > KEPT_FOR {
            let _ = fs::remove_file(path);
            return None;
        }
        Some(record)
    }

    /// Every record. Those that are too old are deleted.
    pub fn list(&self) -> Vec<Record> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        entries.filter_map(|entry| self.find(entry.file_name().to_str()?)).collect()
    }
}
