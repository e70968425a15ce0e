//! One secret, and the checks on its name, host and value.

use std::ffi::OsStr;
use std::net::Ipv4Addr;

use calve_protocol::secrets::{Binding, HTTPS_PORT, MAX_NAME_LEN, Value, is_name};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// A value that calve adds to a guest's HTTPS requests to one host. Its `Debug` form hides the value.
#[derive(Clone, Debug)]
pub struct Secret {
    pub(crate) binding: Binding,
    pub(crate) value: Value,
}

/// A secret as it is sealed. The public type has no `Serialize`, which would expose the value.
#[derive(Serialize, Deserialize)]
pub(super) struct Stored(pub(super) Binding, pub(super) Value);

impl Secret {
    /// The most bytes that a value may have.
    pub const MAX_VALUE_LEN: usize = 16 << 10;

    /// `name` is the guest's variable. `host` is a DNS name, with `:PORT` unless that is 443. The
    /// value loses any byte order mark, and any spaces and line ends around it.
    pub fn new(name: &str, host: &str, value: impl AsRef<OsStr>) -> Result<Self> {
        let binding = parse_binding(name, host)?;
        let value = clean(value.as_ref()).map_err(|problem| {
            Error::Config(format!("the value of the secret {name} {problem}"))
        })?;
        Ok(Self { binding, value: Value::new(value.into()) })
    }

    /// As [`Self::new`], with the value of this process's variable `name`.
    pub fn from_env(name: &str, host: &str) -> Result<Self> {
        parse_binding(name, host)?;
        let value = std::env::var_os(name).ok_or_else(|| {
            Error::Config(format!("the secret {name} is not set in calve's environment; export it"))
        })?;
        Self::new(name, host, value)
    }

    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        self.binding == other.binding && self.value.expose() == other.value.expose()
    }
}

/// Its errors quote neither argument, in case a value was put there by mistake.
fn parse_binding(name: &str, destination: &str) -> Result<Binding> {
    if !is_name(name) {
        return Err(Error::Config(format!(
            "a secret's name is that of a variable: up to {MAX_NAME_LEN} letters, digits and `_`, \
             with no digit first"
        )));
    }
    let (host, port) = match destination.split_once(':') {
        Some((host, port)) => (host, port.parse().ok().filter(|&port| port != 0)),
        None => (destination, Some(HTTPS_PORT)),
    };
    let host = host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase();
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let is_host = host.len() <= 253 && host.split('.').all(is_label);
    match port {
        Some(port) if is_host && host.parse::<Ipv4Addr>().is_err() => {
            Ok(Binding { name: name.into(), host, port })
        }
        _ => Err(Error::Config(format!(
            "the host of the secret {name} must be one DNS name, such as api.example.com or \
             api.example.com:8443, and not a URL, an address or a wildcard"
        ))),
    }
}

fn clean(value: &OsStr) -> std::result::Result<&str, String> {
    let text = value.to_str().ok_or("is not UTF-8")?;
    let text = text.strip_prefix('\u{feff}').unwrap_or(text).trim_ascii();
    if text.is_empty() {
        return Err("is empty".into());
    }
    if text.len() > Secret::MAX_VALUE_LEN {
        return Err(format!("has more than {} KiB", Secret::MAX_VALUE_LEN >> 10));
    }
    if text.contains(char::is_control) {
        return Err(
            "has a line break or another control character, which no header can hold".into()
        );
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    #[test]
    fn a_value_from_a_file_is_cleaned_and_never_shown() {
        for value in ["sk-1 é", "sk-1 é\r", "\u{feff}sk-1 é\r\n", " sk-1 é\t"] {
            let secret = Secret::new("KEY", "API.example.com.:443", value).unwrap();
            assert_eq!(secret.value.expose(), "sk-1 é".as_bytes());
            assert_eq!(secret.binding.to_string(), "KEY@api.example.com");
            assert!(!format!("{secret:?}").contains("sk-1"));
        }
    }

    #[test]
    fn what_cannot_be_used_is_refused_and_not_quoted() {
        let long = "sk-1".repeat(Secret::MAX_VALUE_LEN);
        let values = [&b"\r\n"[..], b"sk-1\r\nHost: b", b"sk-1\0", b"sk-1\xff", long.as_bytes()];
        let hosts = ["", "https://a", "a/b", "*.a", "1.2.3.4", "[::1]", "a:0", "a..b", "a=sk-1"];
        let cases = (values.map(|value| ("KEY", "a", value)).into_iter())
            .chain(hosts.map(|host| ("KEY", host, &b"sk-1"[..])))
            .chain(["", "1A", "KEY=sk-1"].map(|name| (name, "a", &b"sk-1"[..])));
        for (name, host, value) in cases {
            let error = Secret::new(name, host, OsStr::from_bytes(value)).unwrap_err();
            assert!(matches!(&error, Error::Config(text) if !text.contains("sk-1")), "{error}");
        }
    }
}
