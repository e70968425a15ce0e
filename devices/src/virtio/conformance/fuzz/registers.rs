//! Reads and writes of any width at any offset: of a transport, and of every device on the ports.

use std::error::Error;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use calve_fuzz::Input;
use event_manager::{EventManager, SubscriberOps};
use virtio_bindings::virtio_mmio::*;

use super::{forge, forgery, take_bytes};
use crate::virtio::Mmio;
use crate::virtio::conformance::rig::{Rig, Subscriber};
use crate::virtio::conformance::transport::{IS_PCI, WINDOW};
use crate::virtio::conformance::{Kind, logs, state};
use crate::x86::{
    AcpiPower, Cmos, DebugPort, FirmwareConfig, Keyboard, PciPorts, ResetPort, SavedFirmwareDevices,
};
use crate::{BootTimer, Bus, Device, OutputRules, Serial};

// A script's first byte.
const MMIO: u8 = 0;
const PCI: u8 = 1;
const PORTS: u8 = 2;

const READ: u8 = 0;
const WRITE: u8 = 1;
const TURN: u8 = 2;
const CLONE: u8 = 3;
/// On a transport, some more of a real set-up and then a request. On the ports, host input.
const GO_ON: u8 = 4;
/// Only on the ports: `fuzz_virtio` forges the transports' sections.
const FORGE: u8 = 5;

const MAX_CLONES: usize = 4;

/// Makes the access that a script describes, and returns its address if it stops the machine.
fn access(step: u8, input: &mut Input<'_>, bus: &Bus) -> Option<u64> {
    let (address, len) = (input.u16().into(), usize::from(input.u8() % 17));
    if step == READ {
        bus.read(address, &mut vec![0; len]);
        return None;
    }
    bus.write(address, input.bytes(len)).map(|_| address)
}

/// Its registers are at 0, the bus's ports at 0x2000, and the start of the bus's window at 0x4000.
fn bus_of(rig: &Rig) -> Bus {
    let mut bus = Bus::default();
    let len = if rig.instance.bus.is_some() { 0x2000 } else { Mmio::LEN };
    bus.insert(0, len, rig.instance.device.clone());
    if let Some(pci) = &rig.instance.bus {
        bus.insert(0x2000, PciPorts::LEN, pci.clone());
        bus.insert(0x4000, 0xc000, pci.bus().clone());
    }
    bus
}

fn play_on_transport(rig: &mut Rig, input: &mut Input<'_>) {
    let kind = Kind::ALL[usize::from(input.u8()) % Kind::ALL.len()];
    rig.replace(kind.config());
    let (offered, mut clones) = (rig.offered(), 0..MAX_CLONES);
    let mut set_up = rig.plan_set_up(offered).into_iter();
    while !input.is_empty() {
        match input.u8() % (GO_ON + 1) {
            TURN => _ = rig.turn(),
            CLONE => _ = clones.next().map(|_| rig.become_clone()),
            GO_ON if set_up.len() == 0 => _ = rig.offer(kind.queue(), &kind.request()),
            GO_ON => rig.set_all(&Vec::from_iter(set_up.by_ref().take(input.u8().into()))),
            step => assert_eq!(access(step, input, &bus_of(rig)), None),
        }
    }
    rig.take_turns();
    let doorbells = rig.instance.recorder.doorbells.lock().unwrap().clone();
    assert!(doorbells.len() <= 1 && doorbells.iter().all(|address| WINDOW.contains(address)));
    assert_eq!((rig.get(VIRTIO_MMIO_DEVICE_ID), rig.offered()), (kind.id(), offered));
    rig.assert_recovers(kind);
}

/// The devices on the ports, each at a multiple of 8.
struct Board {
    bus: Bus,
    serial: Arc<Serial>,
    keyboard: Arc<Keyboard>,
    events: EventManager<Subscriber>,
    /// The other end of the serial line.
    console: UnixStream,
}

const SERIAL: u8 = 0;
const KEYBOARD: u8 = 8;
const CMOS: u8 = 16;
const FIRMWARE_CONFIG: u8 = 24;
const POWER: u8 = 32;
const RESET: u8 = 40;
const DEBUG: u8 = 48;
const BOOT_TIMER: u8 = 56;

impl Board {
    fn new(state: Option<&[u8]>) -> Result<Self, Box<dyn Error>> {
        let (mut serial, mut keyboard) = (None, None);
        let mut platform = SavedFirmwareDevices::new(1, vec![("etc/e820", vec![7; 20])]);
        if let Some(state) = state {
            let mut state = state::read(state)?;
            (serial, keyboard) = (Some(state.take()?), state.take_all()?.pop());
            platform = SavedFirmwareDevices::read(&mut state)?.ok_or("there is no platform")?;
        }
        let (line, console) = UnixStream::pair()?;
        [&line, &console].into_iter().try_for_each(|end| end.set_nonblocking(true))?;
        let (input, output) = (Some(line.try_clone()?.into()), Some(line.into()));
        let rules = OutputRules { never_waits: true, ..OutputRules::default() };
        let serial = Arc::new(Serial::new(Box::new(|| {}), input, output, rules, serial.as_ref())?);
        let keyboard = Arc::new(Keyboard::new(Box::new(|| {}), keyboard.as_ref()));
        let devices: [(u8, u64, Arc<dyn Device>); 8] = [
            (SERIAL, Serial::LEN, serial.clone()),
            (KEYBOARD, Keyboard::LEN, keyboard.clone()),
            (CMOS, Cmos::LEN, Arc::new(Cmos::new(platform.cmos))),
            (FIRMWARE_CONFIG, FirmwareConfig::LEN, Arc::new(FirmwareConfig::new(platform.config))),
            (POWER, AcpiPower::LEN, Arc::new(AcpiPower)),
            (RESET, 1, Arc::new(ResetPort)),
            (DEBUG, 1, Arc::new(DebugPort(serial.clone()))),
            (BOOT_TIMER, 1, Arc::new(BootTimer::start())),
        ];
        let (mut bus, mut events) = (Bus::default(), EventManager::new()?);
        devices.into_iter().for_each(|(port, len, device)| bus.insert(port.into(), len, device));
        events.add_subscriber(Subscriber(serial.clone()));
        Ok(Self { bus, serial, keyboard, events, console })
    }

    fn save(&self) -> Vec<u8> {
        state::write(|state| self.bus.devices().for_each(|device| device.save(state)))
    }
}

fn play_on_ports(input: &mut Input<'_>) {
    let (mut board, mut clones, mut is_forged) = (Board::new(None).unwrap(), 0..MAX_CLONES, false);
    while !input.is_empty() {
        match input.u8() % (FORGE + 1) {
            TURN => _ = board.events.run_with_timeout(0).unwrap(),
            CLONE | FORGE if clones.next().is_none() => {}
            CLONE => {
                let state = board.save();
                board = Board::new(Some(&state)).unwrap();
                assert_eq!(board.save(), state, "the clone's state differs");
            }
            FORGE => {
                if let Ok(forged) = Board::new(Some(&forge(&board.save(), input))) {
                    (board, is_forged) = (forged, true);
                }
            }
            GO_ON => match take_bytes(input) {
                [] => _ = board.keyboard.press_ctrl_alt_del(),
                bytes => _ = board.console.write(bytes),
            },
            step => {
                let stops = [KEYBOARD + 4, POWER, POWER + 2, RESET].map(u64::from);
                assert!(access(step, input, &board.bus).is_none_or(|port| stops.contains(&port)));
            }
        }
    }
    if !is_forged {
        let (traffic, mut output) = (board.serial.traffic(), Vec::new());
        let _ = board.console.read_to_end(&mut output);
        assert_eq!(output.len() as u64 + traffic.lost, traffic.written);
        assert!(board.save().len() < 1024, "the state grows");
    }
}

fn write(address: u16, bytes: &[u8]) -> Vec<u8> {
    [&[WRITE][..], &address.to_le_bytes(), &[bytes.len() as u8], bytes].concat()
}

fn read(address: u16, len: u8) -> Vec<u8> {
    [&[READ][..], &address.to_le_bytes(), &[len]].concat()
}

fn samples() -> Vec<Vec<u8>> {
    let touch = |address: u16, bytes: &[u8]| {
        [write(address, bytes), read(address, bytes.len() as u8)].concat()
    };
    let header = |register, value: u32| {
        [write(0x2000, &[register, 8, 0, 0x80]), touch(0x2004, &value.to_le_bytes())].concat()
    };
    let port = |port: u8, bytes: &[u8]| touch(port.into(), bytes);
    let live = vec![GO_ON, 255, GO_ON, TURN, CLONE];
    let on_mmio = [
        vec![GO_ON, 8],
        touch(VIRTIO_MMIO_QUEUE_NUM as u16, &[0, 1, 0, 0]),
        live.clone(),
        read(VIRTIO_MMIO_INTERRUPT_STATUS as u16, 4),
        write(VIRTIO_MMIO_INTERRUPT_ACK as u16, &[1, 0, 0, 0]),
        touch(VIRTIO_MMIO_CONFIG as u16 + 4, &[1, 0, 0, 0]),
        touch(VIRTIO_MMIO_STATUS as u16, &[0; 4]),
    ];
    let on_pci = [
        vec![GO_ON, 8],
        touch(0x20, &0x4000_u64.to_le_bytes()),
        touch(0x101c, &[1, 0, 0, 0]),
        live,
        read(0x1800, 8),
        header(0x40, 0xc000_0000),
        header(0x10, WINDOW.start as u32 + 0x2000),
        touch(0x601a, &[0, 0]),
        [header(0xa8, 0x14), header(0xac, 1), header(0xb0, 0)].concat(),
    ];
    let on_ports = [
        [vec![PORTS, GO_ON, 2, b'h', b'i', TURN], port(SERIAL + 1, &[3]), port(SERIAL, b"ok")],
        [port(SERIAL + 4, &[0x10]), port(SERIAL, b"loop"), read(u16::from(SERIAL) + 5, 9)],
        [port(KEYBOARD + 4, &[0x60]), port(KEYBOARD, &[1]), vec![GO_ON, 0]],
        [port(KEYBOARD, &[0xf2]), port(KEYBOARD + 4, &[0xfe]), port(DEBUG, b"firmware")],
        [port(CMOS, &[9]), port(CMOS + 1, &[1]), port(BOOT_TIMER, &[123])],
        [port(FIRMWARE_CONFIG, &[0x19, 0]), port(FIRMWARE_CONFIG + 1, &[0; 9]), vec![CLONE]],
        [port(POWER, &[0x34]), port(POWER + 2, &[1]), port(RESET, &[4])],
    ]
    .concat()
    .concat();
    let mut samples = Vec::new();
    for kind in 0..Kind::ALL.len() as u8 {
        samples.push([vec![MMIO, kind], on_mmio.concat()].concat());
        samples.push([vec![PCI, kind], on_pci.concat()].concat());
    }
    for section in 0..4 {
        samples.push([&on_ports[..], &[FORGE], &forgery(section, 1, 1), &on_ports[1..]].concat());
    }
    samples.push(on_ports);
    samples
}

#[test]
fn fuzz_registers() {
    let mut rig = Rig::new(Kind::Entropy.config());
    calve_fuzz::check(&samples(), 1000, |script| {
        let input = &mut Input(script);
        let place = input.u8() % (PORTS + 1);
        IS_PCI.set(place == PCI);
        if place == PORTS {
            return play_on_ports(input);
        }
        let lines = logs::lines_of(|| play_on_transport(&mut rig, input));
        assert!(lines <= 10 * (1 + MAX_CLONES), "{lines} lines were logged");
    });
}
