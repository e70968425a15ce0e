//! What the host asks for, and its encoding.

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use calve_wire::request::{Ipv6Network, Network, Timeout};
use calve_wire::{Frame, MAX_MESSAGE_BYTES, kind};
use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::{Error, RandomState, Result};

const MAX_HOSTNAME_BYTES: usize = 64;

/// What sets a guest apart from its clones. The time, entropy and a machine id are added to it.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    /// From 1 to 64 printable ASCII characters, without spaces or `#`.
    pub hostname: String,
    /// With `None`, eth0 goes down and has no address.
    pub network: Option<Network>,
    /// Becomes `/run/calve/identity`, and is what readers of `/run/calve/ready` get in a clone.
    /// It may have up to 1 MiB.
    pub message: Vec<u8>,
    /// The domains for `/etc/resolv.conf`, with a space between them.
    pub search_list: String,
}

/// A program to run in the guest.
#[derive(Clone, Debug, Default)]
pub struct Exec {
    /// The program, which is looked for in `PATH` unless it has a slash, and its arguments.
    pub argv: Vec<OsString>,
    /// The last value of a name counts. `PATH`, `HOME`, `HOSTNAME` and `TERM` have defaults.
    pub env: Vec<(OsString, OsString)>,
    /// By default `/`.
    pub workdir: Option<PathBuf>,
    /// `USER` or `USER:GROUP`, each a name or a number. By default root.
    pub user: Option<String>,
    /// The rows and columns of a terminal to run on. All output is then stdout.
    pub terminal: Option<(u16, u16)>,
    /// The main process outlives its connection, and runs on in clones.
    pub is_main: bool,
    /// The connection ends after the start, so all of a main process's output waits for an attach.
    pub starts_detached: bool,
    /// When the agent ends it. One of version 1 does not; see [`Process::pid`](crate::Process::pid).
    pub timeout: Option<Timeout>,
    /// The signal that asks it to end, in place of a `SIGTERM` to all that it started.
    pub stop_signal: Option<u8>,
    /// Its input is closed from the start. An agent of version 1 leaves it open.
    pub has_no_input: bool,
}

/// Begins a connection's first frame.
pub(crate) fn request(kind: u8) -> Frame {
    Frame::new(kind).u32(calve_wire::VERSION)
}

impl Identity {
    /// `operation` is `IDENTIFY` or `RESUME`.
    pub(crate) fn encode(&self, operation: u8, random_state: RandomState) -> Result<Frame> {
        self.check().map_err(|problem| Error::invalid("give the guest its identity", problem))?;
        // The kernel fills a buffer this small in one go.
        let mut entropy_and_machine_id = [0; 32 + 16];
        retry_on_intr(|| getrandom(&mut entropy_and_machine_id, GetRandomFlags::empty()))
            .map_err(|errno| Error::host("get entropy for the guest", errno))?;
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let mut frame = request(operation)
            .u64(now.as_secs())
            .u32(now.subsec_nanos())
            .array(&entropy_and_machine_id)
            .bytes(self.hostname.as_bytes())
            .flag(self.network.is_some());
        if let Some(network) = &self.network {
            let nameservers: Vec<_> = network.nameservers.iter().map(Ipv4Addr::octets).collect();
            frame = frame
                .array(&network.mac)
                .array(&network.address.octets())
                .u8(network.prefix_len)
                .array(&network.gateway.octets())
                .bytes(nameservers.as_flattened());
        }
        frame = frame.bytes(&self.message).flag(random_state == RandomState::Kept);
        frame = match self.network.as_ref().map(|network| network.ipv6) {
            None => return Ok(frame),
            Some(None) => frame.flag(false),
            Some(Some(Ipv6Network { address, prefix_len, gateway })) => {
                frame.flag(true).array(&address.octets()).u8(prefix_len).array(&gateway.octets())
            }
        };
        Ok(frame.bytes(self.search_list.as_bytes()))
    }

    fn check(&self) -> std::result::Result<(), String> {
        let Self { hostname, network, message, .. } = self;
        if !(1..=MAX_HOSTNAME_BYTES).contains(&hostname.len())
            || !hostname.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'#')
        {
            Err(format!(
                "{hostname:?} cannot be a hostname, which has 1 to {MAX_HOSTNAME_BYTES} printable \
                 ASCII characters other than a space or #"
            ))
        } else if network.as_ref().is_some_and(|network| network.prefix_len > 32) {
            Err("the network's prefix is longer than 32 bits".into())
        } else if message.len() > MAX_MESSAGE_BYTES {
            Err(format!("its input and variables take more than {} MiB", MAX_MESSAGE_BYTES >> 20))
        } else {
            Ok(())
        }
    }
}

impl Exec {
    pub(crate) fn encode(&self) -> Result<Frame> {
        self.append_to(request(kind::EXEC))
    }

    pub(crate) fn append_to(&self, start: Frame) -> Result<Frame> {
        self.check().map_err(|problem| Error::invalid("run a command in the guest", problem))?;
        let mut frame = start.u32(self.argv.len() as u32);
        for argument in &self.argv {
            frame = frame.bytes(argument.as_bytes());
        }
        frame = frame.u32(self.env.len() as u32);
        for (name, value) in &self.env {
            frame = frame.bytes(&[name.as_bytes(), value.as_bytes()].join(&b'='));
        }
        let (rows, columns) = self.terminal.unwrap_or_default();
        frame = frame
            .bytes(self.workdir.as_ref().map_or(b"", |path| path.as_os_str().as_bytes()))
            .bytes(self.user.as_deref().unwrap_or_default().as_bytes())
            .flag(self.is_main)
            .flag(self.terminal.is_some())
            .u32(rows.into())
            .u32(columns.into())
            .flag(self.starts_detached);
        frame = Timeout::append(self.timeout, frame);
        Ok(frame.u8(self.stop_signal.unwrap_or(0)).flag(self.has_no_input))
    }

    fn check(&self) -> std::result::Result<(), String> {
        let mut names = self.env.iter().map(|(name, _)| name);
        let mut strings = self.argv.iter().chain(self.env.iter().flat_map(|it| [&it.0, &it.1]));
        if self.argv.is_empty() {
            Err("the command is empty".into())
        } else if let Some(name) = names.find(|it| it.is_empty() || it.as_bytes().contains(&b'=')) {
            Err(format!("{name:?} cannot be the name of a variable, since it is empty or has a ="))
        } else if strings.any(|string| string.as_bytes().contains(&0)) {
            Err("an argument or a variable holds a NUL byte".into())
        } else {
            Ok(())
        }
    }
}
