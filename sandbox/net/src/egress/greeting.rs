//! Works out what a connection carries from the first bytes that the guest sends.

use calve_protocol::network::policy::HostName;
use rustls::server::Acceptor;

/// A ClientHello has at most 64 KiB, and each of its records adds a header.
const MAX_HELLO_LEN: usize = 96 << 10;
const MAX_LINE_LEN: usize = 16 << 10;
const TLS_HANDSHAKE: u8 = 22;

#[derive(Debug, PartialEq)]
pub(super) enum Greeting {
    /// A whole ClientHello, and the server's name if it has one.
    Tls(Option<HostName>),
    /// The first line of an HTTP/1 request.
    Http,
    Other,
    /// It begins as TLS or HTTP, and does not go on as that. A server might still find a name in it.
    Malformed,
}

/// Keeps all that it is given, so that the server can be sent the same.
#[derive(Default)]
pub(super) struct GreetingParser {
    bytes: Vec<u8>,
    hello: Option<Box<Acceptor>>,
    line: Line,
}

/// How far what could be an HTTP request's first line has come.
#[derive(Clone, Copy, Default)]
enum Line {
    /// Servers skip empty lines.
    #[default]
    Before,
    Method {
        start: usize,
    },
    Rest {
        start: usize,
    },
}

impl GreetingParser {
    /// Takes the next bytes, and returns `None` if it needs more.
    pub(super) fn feed(&mut self, bytes: &[u8]) -> Option<Greeting> {
        let start = self.bytes.len();
        self.bytes.extend(bytes);
        let (greeting, max_len) = match self.bytes[..] {
            [] | [TLS_HANDSHAKE] => return None,
            [TLS_HANDSHAKE, 3, ..] => {
                (self.read_hello(if self.hello.is_some() { start } else { 0 }), MAX_HELLO_LEN)
            }
            [TLS_HANDSHAKE, ..] => return Some(Greeting::Other),
            _ => (self.read_line(start), MAX_LINE_LEN),
        };
        greeting.or((self.bytes.len() > max_len).then_some(Greeting::Malformed))
    }

    /// Whether what has come so far could be a ClientHello.
    pub(super) fn may_be_tls(&self) -> bool {
        self.bytes.first().is_none_or(|&first| first == TLS_HANDSHAKE)
    }

    pub(super) fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }

    fn read_hello(&mut self, start: usize) -> Option<Greeting> {
        let (acceptor, mut rest) = (self.hello.get_or_insert_default(), &self.bytes[start..]);
        while !rest.is_empty() {
            if !matches!(acceptor.read_tls(&mut rest), Ok(1..)) {
                return Some(Greeting::Malformed);
            }
            let Some(accepted) = acceptor.accept().transpose() else { continue };
            let name = accepted.map(|it| it.client_hello().server_name().map(HostName::new));
            return Some(match name {
                Ok(Some(None)) | Err(_) => Greeting::Malformed,
                Ok(name) => Greeting::Tls(name.flatten()),
            });
        }
        None
    }

    fn read_line(&mut self, from: usize) -> Option<Greeting> {
        for (index, &byte) in self.bytes.iter().enumerate().skip(from) {
            self.line = match (self.line, byte) {
                (Line::Before, b'\r' | b'\n' | b' ' | b'\t') => Line::Before,
                (Line::Before, b'A'..=b'Z') => Line::Method { start: index },
                (line @ Line::Method { .. }, b'A'..=b'Z' | b'-' | b'_') => line,
                (Line::Method { start }, b' ' | b'\t') => Line::Rest { start },
                (Line::Rest { start }, b'\n') => {
                    let line = self.bytes[start..index].to_ascii_uppercase();
                    let is_http = line.windows(7).any(|window| window == b"HTTP/1.");
                    return Some(if is_http { Greeting::Http } else { Greeting::Other });
                }
                (line @ Line::Rest { .. }, _) => line,
                _ => return Some(Greeting::Other),
            };
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_len(len_len: usize, bytes: &[u8]) -> Vec<u8> {
        [&bytes.len().to_be_bytes()[size_of::<usize>() - len_len..], bytes].concat()
    }

    /// A ClientHello in records of `record_len` bytes, with an extension for each name after 2 KB
    /// of padding.
    fn hello(names: &[&str], record_len: usize) -> Vec<u8> {
        let mut extensions =
            [&[0, 13, 0, 4, 0, 2, 4, 3, 0, 21][..], &with_len(2, &[0; 2000])].concat();
        for name in names {
            let entry = [&[0][..], &with_len(2, name.as_bytes())].concat();
            extensions.extend([&[0, 0][..], &with_len(2, &with_len(2, &entry))].concat());
        }
        let body = [&[3, 3][..], &[7; 32], &[0, 0, 2, 0xc0, 0x2b, 1, 0], &with_len(2, &extensions)];
        let message = [&[1][..], &with_len(3, &body.concat())].concat();
        message
            .chunks(record_len)
            .flat_map(|it| [&[22, 3, 1][..], &with_len(2, it)].concat())
            .collect()
    }

    fn parse(bytes: &[u8], chunk_len: usize) -> Option<Greeting> {
        let mut parser = GreetingParser::default();
        bytes.chunks(chunk_len).find_map(|chunk| parser.feed(chunk))
    }

    #[test]
    fn a_greeting_means_the_same_however_it_is_split() {
        let named = || Some(Greeting::Tls(HostName::new("a.test")));
        for (bytes, expected) in [
            (hello(&["A.test"], 16384), named()),
            (hello(&["a.test"], 5), named()),
            (hello(&[], 16384), Some(Greeting::Tls(None))),
            (hello(&["a.test", "b.test"], 16384), Some(Greeting::Malformed)),
            (hello(&["a.test\0.b.test"], 16384), Some(Greeting::Malformed)),
            (hello(&["a.test"], 16384)[..2040].into(), None),
            (b"\r\nGET /a HTTP/1.1\r\n".into(), Some(Greeting::Http)),
            (b"GET /a HT".into(), None),
            ([&b"GET /"[..], &[b'a'; MAX_LINE_LEN]].concat(), Some(Greeting::Malformed)),
            (b"SSH-2.0-x".into(), Some(Greeting::Other)),
            (b"EHLO a.test\r\n".into(), Some(Greeting::Other)),
            (b"\0\0\0\x08".into(), Some(Greeting::Other)),
            (b"\x16\0\0\0".into(), Some(Greeting::Other)),
        ] {
            for chunk_len in [1, 7, 4096] {
                assert_eq!(parse(&bytes, chunk_len), expected, "{}", bytes.escape_ascii());
            }
        }
    }

    #[test]
    fn fuzz_greeting() {
        let samples =
            [hello(&["a.test"], 16384), hello(&["a.test"], 900), b"\nGET / HTTP/1.1\n".into()];
        calve_fuzz::check(&samples, 3000, |input| {
            if let [Some(Greeting::Tls(whole)), Some(Greeting::Tls(split))] =
                [4096, 61].map(|chunk_len| parse(input, chunk_len))
            {
                assert_eq!(whole, split);
            }
        });
    }
}
