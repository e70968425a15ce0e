//! All that the suite knows about each kind of device.

use std::error::Error;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::PathBuf;
use std::time::Duration;

use calve_disk::Disk;
use tempfile::TempDir;
use virtio_bindings::virtio_blk::VIRTIO_BLK_T_OUT;

use super::requests::{Piece, SPARE_PAGE};
use super::requests::{block, share, vsock};
use super::state;
use crate::config::*;
use crate::virtio::{AnyBackend, FrameSocket, Link, SavedBackend, Tap, VsockHost};

pub(super) const DISK_LEN: u64 = 1 << 20;
/// An interface with this id is linked to a stream of frames, and not to a tap.
pub(super) const ON_SOCKET: &str = "socket";
pub(super) const PMEM_ADDRESSES: std::ops::Range<u64> = 5 << 30..11 << 30;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Block,
    Net,
    Vsock,
    Entropy,
    Balloon,
    Pmem,
    NineP,
    VirtioFs,
}

impl Kind {
    pub(super) const ALL: [Self; 8] = [
        Self::Block,
        Self::Net,
        Self::Vsock,
        Self::Entropy,
        Self::Balloon,
        Self::Pmem,
        Self::NineP,
        Self::VirtioFs,
    ];

    /// Its ID in the specification.
    pub(super) fn id(self) -> u32 {
        match self {
            Self::Net => 1,
            Self::Block => 2,
            Self::Entropy => 4,
            Self::Balloon => 5,
            Self::NineP => 9,
            Self::Vsock => 19,
            Self::VirtioFs => 26,
            Self::Pmem => 27,
        }
    }

    /// With everything turned on that adds state, but with limits that are never reached.
    pub(super) fn config(self) -> DeviceConfig {
        let bucket = Some(TokenBucket::new(1 << 50, Duration::from_secs(1)));
        let rate_limit = RateLimit { bytes: bucket, operations: bucket };
        match self {
            Self::Block => DeviceConfig::Drive(DriveConfig { rate_limit, ..DriveConfig::new("d") }),
            Self::Net => DeviceConfig::Net(NetConfig {
                mac: Some([6, 0, 0, 0, 0, 2]),
                mtu: Some(9000),
                receive_limit: rate_limit,
                transmit_limit: rate_limit,
                ..NetConfig::new("n")
            }),
            Self::NineP => DeviceConfig::Share("s".into(), ShareProtocol::NineP),
            Self::VirtioFs => DeviceConfig::Share("s".into(), ShareProtocol::VirtioFs),
            Self::Vsock => DeviceConfig::Vsock(VsockConfig::default()),
            Self::Entropy => DeviceConfig::Entropy(EntropyConfig { rate_limit }),
            Self::Balloon => DeviceConfig::Balloon(BalloonConfig {
                target_mib: 1,
                deflate_on_oom: true,
                statistics_interval: Duration::from_secs(3600),
                free_page_reporting: true,
                free_page_hinting: true,
            }),
            Self::Pmem => DeviceConfig::Pmem(PmemConfig { rate_limit, ..PmemConfig::new("p") }),
        }
    }

    /// A queue on which the device finishes requests with no help from the host.
    pub(super) fn queue(self) -> usize {
        matches!(self, Self::Net | Self::Vsock | Self::VirtioFs).into()
    }

    /// A valid request for that queue.
    pub(super) fn request(self) -> Vec<Piece> {
        match self {
            Self::Block => block::request(VIRTIO_BLK_T_OUT, 1, Piece::Readable(vec![7; 4096])),
            Self::Net => vec![Piece::Readable(vec![0; 12]), Piece::Readable(vec![7; 60])],
            Self::Vsock => vec![Piece::Readable(vsock::packet(1, vsock::REQUEST, 0, &[]))],
            Self::NineP | Self::VirtioFs => share::request(0),
            Self::Entropy => vec![Piece::Writable(16), Piece::Writable(16)],
            Self::Balloon => {
                vec![Piece::Readable(((SPARE_PAGE / 4096) as u32).to_le_bytes().into())]
            }
            Self::Pmem => vec![Piece::Readable(vec![0; 4]), Piece::Writable(4)],
        }
    }
}

/// The host's files and sockets for a device, which its clones take over.
pub(super) struct Host {
    directory: TempDir,
    pub(super) disk: File,
    /// The other end of the newest interface's link.
    pub(super) wire: Option<UnixDatagram>,
}

impl Host {
    pub(super) fn new() -> Self {
        let disk = state::file_in_ram();
        disk.set_len(DISK_LEN).unwrap();
        Self { directory: TempDir::new().unwrap(), disk, wire: None }
    }

    pub(super) fn socket(&self) -> PathBuf {
        self.directory.path().join("vsock")
    }

    /// Listens for the guest's connections to a port, and never blocks.
    pub(super) fn listen(&self, port: u32) -> UnixListener {
        let listener = UnixListener::bind(format!("{}_{port}", self.socket().display())).unwrap();
        listener.set_nonblocking(true).unwrap();
        listener
    }

    /// A client of the vsock device that has sent these bytes, and never blocks.
    pub(super) fn connect(&self, bytes: &[u8]) -> io::Result<UnixStream> {
        let mut client = UnixStream::connect(self.socket())?;
        client.set_nonblocking(true)?;
        client.write_all(bytes).map(|()| client)
    }

    pub(super) fn backend(
        &mut self,
        config: DeviceConfig,
        saved: Option<&SavedBackend>,
    ) -> Result<AnyBackend, Box<dyn Error>> {
        Ok(match config {
            DeviceConfig::Drive(drive) => {
                // Always writable, like the overlay of a read-only drive.
                let disk = Disk::raw(self.disk.try_clone()?, false).unwrap();
                AnyBackend::block(drive, disk, false, saved)?
            }
            DeviceConfig::Net(net) if net.id == ON_SOCKET => {
                let (socket, wire) = UnixDatagram::pair()?;
                wire.set_nonblocking(true)?;
                self.wire = Some(wire);
                AnyBackend::net(net, Link::Socket(FrameSocket::new(socket.into())?), None, saved)
            }
            DeviceConfig::Net(net) => {
                let (tap, wire) = UnixDatagram::pair()?;
                tap.set_nonblocking(true)?;
                wire.set_nonblocking(true)?;
                self.wire = Some(wire);
                AnyBackend::net(net, Link::Tap(Tap::fake(tap)), None, saved)
            }
            DeviceConfig::Vsock(vsock) => {
                let _ = std::fs::remove_file(self.socket());
                let host = VsockHost::new(UnixListener::bind(self.socket())?, Some(self.socket()))?;
                AnyBackend::vsock(vsock, host, saved)
            }
            DeviceConfig::Entropy(entropy) => AnyBackend::entropy(entropy, saved),
            DeviceConfig::Balloon(balloon) => AnyBackend::balloon(balloon, saved),
            DeviceConfig::Pmem(pmem) => {
                AnyBackend::pmem(pmem, self.disk.try_clone()?, PMEM_ADDRESSES, saved)
            }
            DeviceConfig::Share(tag, protocol) => {
                AnyBackend::share(tag, protocol, share::echo_server()?, saved)?
            }
        })
    }
}
