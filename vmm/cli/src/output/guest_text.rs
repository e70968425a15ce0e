//! Shows names and arguments that a guest has chosen, in a table or in JSON.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

/// One line that is harmless to a terminal.
pub(crate) fn escaped(text: impl AsRef<OsStr>) -> String {
    let mut escaped = String::new();
    for chunk in text.as_ref().as_bytes().utf8_chunks() {
        // A string escapes a combining mark only at its start, where it has nothing to join.
        for part in chunk.valid().split_inclusive(['"', '\'']) {
            let bare = part.strip_suffix(['"', '\'']).unwrap_or(part);
            escaped.extend(bare.escape_debug());
            escaped.push_str(&part[bare.len()..]);
        }
        escaped.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    escaped
}

/// Sets `key` to the text, and adds `KEY_base64` if it is not UTF-8.
pub(crate) fn add_text(object: &mut Value, key: &str, bytes: &[u8]) {
    object[key] = String::from_utf8_lossy(bytes).into();
    if str::from_utf8(bytes).is_err() {
        object[format!("{key}_base64")] = BASE64_STANDARD.encode(bytes).into();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_on_its_line_and_keeps_its_quotes_and_accents() {
        let name = OsStr::from_bytes(b"a 'e\xcc\x81'\n\x1b[2J\xff");
        assert_eq!(escaped(name), "a 'e\u{301}'\\n\\u{1b}[2J\\xff");
    }
}
