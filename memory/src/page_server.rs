//! The protocol of the page server, which downloads a snapshot into the cache of stores.
//!
//! Each message is a line of JSON.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The name of the server's socket in the directory that it fills.
pub const SOCKET: &str = "pages";
/// A busy server reports progress several times a second.
const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_LEN: u64 = 1 << 20;
/// The most parts in one [`Request::Disks`].
pub const MAX_DISK_PARTS: usize = 32;

/// What a client waits for.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// What a clone needs before it starts: the small files, and the header of each disk's file.
    Start,
    /// That and all of RAM, for a clone that cannot wait for a page.
    StartAndRam,
    /// These pages of RAM.
    Pages(Vec<u64>),
    /// These parts of the disks' files.
    Disks(Vec<DiskPart>),
    /// Some of whatever is still missing.
    More,
    /// The whole snapshot.
    All,
}

/// Some bytes of a disk's base or layer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DiskPart {
    /// The file's inode. Unlike a name, it cannot stand for another file than the client has open.
    pub inode: u64,
    /// The bytes.
    pub range: Range<u64>,
}

/// What has arrived, and is durable, once a request is done.
#[derive(Debug, Serialize, Deserialize)]
pub struct Arrived {
    /// After [`Request::Disks`], each of its parts, widened over its neighbours that have arrived.
    /// After any other, the pages of RAM that are new to this client.
    pub ranges: Vec<Range<u64>>,
    /// Whether nothing is left to fetch.
    pub is_all: bool,
}

/// What the server answers.
#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// Another reply will follow.
    Waiting {
        /// The bytes that have arrived.
        done: u64,
        /// The bytes of the whole snapshot.
        total: u64,
    },
    /// The request is done.
    Ready(Arrived),
    /// Why it could not be fetched.
    Failed(String),
}

/// The path of the server's socket. It fits a socket address, however long the directory's is.
pub fn socket_in(directory: &File) -> PathBuf {
    format!("/proc/self/fd/{}/{SOCKET}", directory.as_raw_fd()).into()
}

/// Why a VMM's connection to the server has failed.
pub(crate) fn connection_error(error: io::Error) -> io::Error {
    io::Error::other(match error.kind() {
        ErrorKind::WouldBlock => "the page server does not answer",
        _ => "the page server was killed",
    })
}

/// Either end of a connection.
#[derive(Debug)]
pub struct Connection(BufReader<UnixStream>);

impl From<UnixStream> for Connection {
    fn from(socket: UnixStream) -> Self {
        Self(BufReader::new(socket))
    }
}

impl Connection {
    /// Connects to the server of a directory.
    pub fn open(directory: &File) -> io::Result<Self> {
        let socket = UnixStream::connect(socket_in(directory))?;
        socket.set_read_timeout(Some(TIMEOUT)).map(|()| socket.into())
    }

    /// Makes a request and waits. The outer error is the connection's, and the inner one is why
    /// the server could not fetch from the store.
    pub fn request(
        &mut self,
        request: &Request,
        progress: impl Fn(u64, u64),
    ) -> io::Result<Result<Arrived, String>> {
        self.send(request)?;
        loop {
            match self.receive()? {
                Reply::Waiting { done, total } => progress(done, total),
                Reply::Ready(arrived) => return Ok(Ok(arrived)),
                Reply::Failed(reason) => return Ok(Err(reason)),
            }
        }
    }

    /// Sends one message.
    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        self.0.get_mut().write_all(&line)
    }

    /// Waits for one message.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = Vec::new();
        match self.0.by_ref().take(MAX_LEN).read_until(b'\n', &mut line)? {
            0 => Err(ErrorKind::UnexpectedEof.into()),
            _ => Ok(serde_json::from_slice(&line)?),
        }
    }
}
