//! The archives that clients upload for COPY steps. The server never unpacks one.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::fault::{Result, invalid};
use crate::http::Body;
use crate::state::{self, State};

pub(crate) const MAX_UPLOAD_LEN: u64 = 4 << 30;
/// The disk's free space is looked at after each part.
const PART_LEN: u64 = 16 << 20;
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);

pub(crate) struct Uploads {
    pub(super) state: Arc<State>,
    /// It is also the context of every build.
    pub(super) directory: PathBuf,
}

/// The name of the archive with the hash that a client has computed.
pub(super) fn file_name(hash: &str) -> Result<String> {
    match (1..=128).contains(&hash.len()) && hash.chars().all(|it| it.is_ascii_alphanumeric()) {
        true => Ok(format!("{hash}.tar")),
        false => invalid("a hash of files has 1 to 128 letters and digits"),
    }
}

impl Uploads {
    /// Returns whether the archive is there, and if so keeps it for longer.
    pub(crate) fn renew(&self, hash: &str) -> Result<bool> {
        match File::open(self.directory.join(file_name(hash)?)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            file => {
                let file = file?;
                // A build that is reading it would take a new time for a change.
                if age(&file.metadata()?) > KEPT_FOR / 2 {
                    file.set_modified(SystemTime::now())?;
                }
                Ok(true)
            }
        }
    }

    pub(crate) fn store(&self, hash: &str, body: &mut Body) -> Result<()> {
        let path = self.directory.join(file_name(hash)?);
        let (mut file, mut len) = (state::temporary_beside(&path)?, 0);
        while len <= MAX_UPLOAD_LEN {
            self.state.check_space()?;
            match io::copy(&mut body.by_ref().take(PART_LEN), file.as_file_mut())? {
                0 => {
                    file.as_file().sync_all()?;
                    return Ok(file.persist(path).map(drop).map_err(io::Error::from)?);
                }
                copied => len += copied,
            }
        }
        Err(Body::too_large(MAX_UPLOAD_LEN))
    }

    pub(crate) fn prune(&self) {
        for entry in fs::read_dir(&self.directory).into_iter().flatten().flatten() {
            if entry.metadata().is_ok_and(|metadata| age(&metadata) > KEPT_FOR) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

fn age(metadata: &fs::Metadata) -> Duration {
    metadata.modified().ok().and_then(|time| time.elapsed().ok()).unwrap_or_default()
}
