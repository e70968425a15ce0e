//! Reads a Dockerfile or an ignore file, however an editor has saved it.

use std::io::Read;

use crate::error::{During, Result, invalid};

const MAX_LEN: u64 = 1 << 20;

/// The lines of a file.
pub(crate) struct Text {
    content: String,
    /// Then U+FFFD stands for the bytes that could not be decoded, which only a comment may have.
    is_lossy: bool,
}

impl Text {
    pub(crate) fn read(source: impl Read, name: &str) -> Result<Self> {
        let mut bytes = Vec::new();
        source.take(MAX_LEN + 1).read_to_end(&mut bytes).during(|| format!("read {name}"))?;
        if bytes.len() as u64 > MAX_LEN {
            return invalid(format!("{name} is longer than {} MiB", MAX_LEN >> 20));
        }
        Ok(Self::decode(&bytes))
    }

    pub(crate) fn decode(bytes: &[u8]) -> Self {
        // A byte order mark chooses UTF-16.
        let (content, _, is_lossy) = encoding_rs::UTF_8.decode(bytes);
        let content =
            if content.contains('\n') { content.into() } else { content.replace('\r', "\n") };
        Self { content, is_lossy }
    }

    /// Each line with its number, and without its ending.
    pub(crate) fn lines(&self) -> impl Iterator<Item = (usize, &str)> + Clone {
        (1..).zip(self.content.lines().map(|line| line.trim_end_matches('\r')))
    }

    /// Refuses a line that did not come through decoding whole.
    pub(crate) fn check(&self, line: &str) -> Result<()> {
        if line.contains('\0') || self.is_lossy && line.contains(char::REPLACEMENT_CHARACTER) {
            return invalid("this is not UTF-8 text; save the file as UTF-8");
        }
        Ok(())
    }
}
