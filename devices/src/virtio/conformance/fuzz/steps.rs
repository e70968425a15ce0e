//! What a script for `fuzz_virtio` is made of: a choice of device, and then steps.

use crate::config::{DeviceConfig, DriveConfig, NetConfig, VsockConfig};
use crate::virtio::conformance::kinds::ON_SOCKET;
use crate::virtio::conformance::{Kind, metadata};

// What the driver does.
pub(super) const OFFER: u8 = 0;
pub(super) const OFFER_INDIRECT: u8 = 1;
pub(super) const SET_DESCRIPTOR: u8 = 2;
pub(super) const OFFER_HEAD: u8 = 3;
pub(super) const SCRIBBLE: u8 = 4;
pub(super) const STOP_QUEUE: u8 = 5;
pub(super) const SET_UP: u8 = 6;
// What the VMM does.
pub(super) const TURN: u8 = 7;
pub(super) const RUN: u8 = 8;
pub(super) const PAUSE: u8 = 9;
pub(super) const CLONE: u8 = 10;
pub(super) const FORGE: u8 = 11;
pub(super) const UPDATE: u8 = 12;
pub(super) const HINT: u8 = 13;
// What the peers on the host do.
pub(super) const CONNECT: u8 = 14;
pub(super) const ACCEPT: u8 = 15;
pub(super) const SEND: u8 = 16;
pub(super) const RECEIVE: u8 = 17;
pub(super) const HANG_UP: u8 = 18;
/// Takes the next step many times.
pub(super) const REPEAT: u8 = 19;

/// Each kind of device, and then those with something different about them.
pub(super) fn devices() -> Vec<(Kind, DeviceConfig)> {
    let net = |id, metadata| DeviceConfig::Net(NetConfig { metadata, ..NetConfig::new(id) });
    let drive = DriveConfig { read_only: true, flush: false, ..DriveConfig::new("d") };
    let vsock = VsockConfig { is_over_console: true, ..VsockConfig::default() };
    let others = [
        (Kind::Block, DeviceConfig::Drive(drive)),
        (Kind::Net, net("n", Some(metadata::service()))),
        (Kind::Net, net(ON_SOCKET, None)),
        (Kind::Vsock, DeviceConfig::Vsock(vsock)),
    ];
    Kind::ALL.map(|kind| (kind, kind.config())).into_iter().chain(others).collect()
}
