//! One snapshot in the cache, and the connection to the page server that fills it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use calve_memory::page_server::{self, Connection, Request};

use crate::directory;
use crate::error::{Error, Result, cannot};
use crate::location::Location;

/// A page server that is exiting takes no more connections but still has the lock, so retry.
const CONNECT_ATTEMPTS: u32 = 6000;
const CONNECT_PAUSE: Duration = Duration::from_millis(10);
const MAX_SERVERS_STARTED: u32 = 3;
const OLDER_SERVER: &str = "; the page server has an earlier command's credentials, so if those have \
    expired, remove the clones that are streaming this snapshot and try again";

/// A snapshot in the cache, complete or not. It is not evicted for as long as this lives.
#[derive(Debug)]
pub struct Entry {
    location: Location,
    directory: PathBuf,
    _in_use: File,
    server: Option<Connection>,
}

impl Entry {
    /// `in_use` is its memory file, with a shared lock.
    pub(crate) fn new(location: Location, directory: PathBuf, in_use: File) -> Self {
        Self { location, directory, _in_use: in_use, server: None }
    }

    /// Its directory.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Whether all of it has arrived.
    pub fn is_complete(&self) -> bool {
        directory::is_finished(&self.directory)
    }

    /// Whether [`Self::fetch`] has succeeded, and a page server is still running.
    pub fn is_streaming(&self) -> bool {
        self.server.is_some() && File::open(&self.directory).is_ok_and(|it| is_locked(&it))
    }

    /// Waits for the part of the snapshot that `request` names. If no page server is running, this
    /// starts the program `calve` as one. The server runs for at least as long as this entry lives.
    ///
    /// `progress` gets the bytes done and their total.
    pub fn fetch(
        &mut self,
        request: &Request,
        calve: &Path,
        progress: &dyn Fn(u64, u64),
    ) -> Result<()> {
        let (mut started, mut last_failure) = (0, ErrorKind::TimedOut.into());
        for _ in 0..CONNECT_ATTEMPTS {
            let directory = File::open(&self.directory).map_err(cannot("open", &self.directory))?;
            let connection = if directory.try_lock().is_err() {
                Connection::open(&directory)
            } else if started < MAX_SERVERS_STARTED {
                started += 1;
                let connection = self.start_server(calve, directory);
                Ok(connection.map_err(cannot("start the page server", calve))?)
            } else {
                break;
            };
            match connection.and_then(|mut server| Ok((server.request(request, progress)?, server)))
            {
                Ok((Ok(_), server)) => {
                    self.server = Some(server);
                    return Ok(());
                }
                Ok((Err(reason), _)) => {
                    let remedy = if started == 0 { OLDER_SERVER } else { "" };
                    return Err(Error::other(reason + remedy));
                }
                Err(failure) if failure.kind() == ErrorKind::WouldBlock => break,
                Err(failure) => last_failure = failure,
            }
            thread::sleep(CONNECT_PAUSE);
        }
        Err(cannot("reach the page server of", &self.directory)(last_failure))
    }

    /// Hands the server its socket, on which a connection is already waiting, and the locked
    /// directory.
    fn start_server(&self, calve: &Path, directory: File) -> io::Result<Connection> {
        let socket = page_server::socket_in(&directory);
        let _ = fs::remove_file(&socket);
        let (listener, connection) = (UnixListener::bind(socket)?, Connection::open(&directory)?);
        let mut server = Command::new(calve)
            .arg0("calve")
            .args(["serve-pages", &self.location.to_string()])
            .arg(&self.directory)
            .stdin(OwnedFd::from(listener))
            .stdout(directory)
            .stderr(Stdio::null())
            .spawn()?;
        // A long-running program must not be left with a zombie.
        let _ = thread::Builder::new().stack_size(64 << 10).spawn(move || server.wait());
        Ok(connection)
    }
}

pub(crate) fn is_locked(file: &File) -> bool {
    // Closing is not enough while a child that another thread forked has yet to exec.
    file.try_lock().map(|()| file.unlock()).is_err()
}
