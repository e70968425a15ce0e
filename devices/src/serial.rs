//! A 16550A serial port.

use std::convert::Infallible;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Mutex;

use calve_snapshot::{Section, StateWriter};
use event_manager::{EventOps, EventSet, Events};
use serde::{Deserialize, Serialize};
use vm_superio::serial::{NoEvents, SerialState};

use crate::console::{Input, Output, OutputRules, Traffic};
use crate::event_fd::EventFd;
use crate::{Device, Error, Interrupt, StateError, StopRequest, lock};

const FIFO_SIZE: usize = 64;
const DATA: u8 = 0;
const INTERRUPT_ENABLE: u8 = 1;
const LINE_CONTROL: u8 = 3;
const MODEM_CONTROL: u8 = 4;
const LINE_STATUS: u8 = 5;
const RECEIVE_INTERRUPT: u8 = 1;
const DATA_READY: u8 = 1;
const DIVISOR_ACCESS: u8 = 1 << 7;
const LOOPBACK: u8 = 1 << 4;
/// A driver that reads the line status this often, and nothing else, is waiting for input.
const POLLS_OF_A_WAITING_DRIVER: u8 = 8;

/// The port's part of a snapshot.
#[derive(Debug, Serialize, Deserialize)]
pub struct SavedSerial {
    divisor: [u8; 2],
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    unread: Vec<u8>,
    unsent: Vec<u8>,
    has_used_interrupts: bool,
    polls: u8,
}

impl Section for SavedSerial {
    const KIND: &'static str = "serial";
    const VERSION: u32 = 1;
}

struct Line(Interrupt);

impl vm_superio::Trigger for Line {
    type E = Infallible;

    fn trigger(&self) -> Result<(), Infallible> {
        self.0();
        Ok(())
    }
}

struct Uart {
    registers: vm_superio::Serial<Line, NoEvents, Vec<u8>>,
    has_used_interrupts: bool,
    /// Reads of the line status since any other access.
    polls: u8,
    /// The event loop has stopped reading input, and needs a signal when there is space again.
    is_full: bool,
}

impl Uart {
    fn has_bit(&mut self, register: u8, bit: u8) -> bool {
        self.registers.read(register) & bit != 0
    }

    /// Linux throws input away while it sets the port up, with the receive interrupt off. Hiding
    /// the input until then lets a script be piped to a guest that is still booting.
    fn hides_input(&mut self) -> bool {
        self.has_used_interrupts
            && self.polls < POLLS_OF_A_WAITING_DRIVER
            && !self.has_bit(LINE_CONTROL, DIVISOR_ACCESS)
            && !self.has_bit(MODEM_CONTROL, LOOPBACK)
            && !self.has_bit(INTERRUPT_ENABLE, RECEIVE_INTERRUPT)
    }

    fn read(&mut self, register: u8) -> u8 {
        let value = match register {
            DATA if self.hides_input() => 0,
            LINE_STATUS => {
                self.polls = self.polls.saturating_add(1);
                let hidden = if self.hides_input() { DATA_READY } else { 0 };
                return self.registers.read(register) & !hidden;
            }
            _ => self.registers.read(register),
        };
        self.polls = 0;
        value
    }

    fn write(&mut self, register: u8, value: u8) {
        // Neither the interrupt nor the output buffer can fail.
        let _ = self.registers.write(register, value);
        self.polls = 0;
        if register == INTERRUPT_ENABLE && !self.has_bit(LINE_CONTROL, DIVISOR_ACCESS) {
            self.has_used_interrupts |= value != 0;
        }
    }

    /// In loopback mode the port is cut off from the line.
    fn fifo_space(&mut self) -> usize {
        if self.has_bit(MODEM_CONTROL, LOOPBACK) { 0 } else { self.registers.fifo_capacity() }
    }
}

/// A serial port whose line is a pair of host fds.
pub struct Serial {
    uart: Mutex<Uart>,
    input: Mutex<Input>,
    output: Output,
    /// Wakes the event loop, for space in the FIFO or a backlog of output.
    has_work: EventFd,
}

impl Serial {
    /// The number of its registers.
    pub const LEN: u64 = 8;

    /// A port that is fresh from reset, or as it was saved. It may raise `interrupt` at once.
    pub fn new(
        interrupt: Interrupt,
        input: Option<OwnedFd>,
        output: Option<OwnedFd>,
        rules: OutputRules,
        saved: Option<&SavedSerial>,
    ) -> Result<Self, Error> {
        const NAME: &str = "the serial port";
        let state = saved.map_or_else(SerialState::default, |saved| SerialState {
            baud_divisor_low: saved.divisor[0],
            baud_divisor_high: saved.divisor[1],
            interrupt_enable: saved.interrupt_enable,
            interrupt_identification: saved.interrupt_identification,
            line_control: saved.line_control,
            line_status: saved.line_status,
            modem_control: saved.modem_control,
            modem_status: saved.modem_status,
            scratch: saved.scratch,
            in_buffer: saved.unread.clone(),
        });
        let registers =
            vm_superio::Serial::from_state(&state, Line(interrupt), NoEvents, Vec::new())
                .map_err(|_| Error::restoring(NAME, StateError::FifoOverflow))?;
        Ok(Self {
            uart: Mutex::new(Uart {
                registers,
                has_used_interrupts: saved.is_some_and(|saved| saved.has_used_interrupts),
                polls: saved.map_or(0, |saved| saved.polls),
                is_full: false,
            }),
            input: Mutex::new(Input::new(input)),
            output: Output::new(
                output,
                rules,
                saved.map(|saved| saved.unsent.clone()).unwrap_or_default(),
            ),
            has_work: EventFd::new().map_err(|cause| Error::creating(NAME, cause))?,
        })
    }

    /// The bytes that have passed over its line.
    pub fn traffic(&self) -> Traffic {
        *lock(&self.output.traffic)
    }

    /// Puts bytes on the line, whatever the state of the registers.
    pub(crate) fn send(&self, bytes: &[u8]) {
        if self.output.send(bytes) {
            self.has_work.set();
        }
    }

    fn receive(&self, ops: &mut EventOps<'_>) {
        let mut uart = lock(&self.uart);
        let mut buffer = [0; FIFO_SIZE];
        let space = uart.fifo_space();
        let count = lock(&self.input).receive(&mut buffer[..space], ops);
        // There is space for all of it.
        let _ = uart.registers.enqueue_raw_bytes(&buffer[..count]);
        uart.is_full = count == space;
        lock(&self.output.traffic).read += count as u64;
    }

    fn signal_space(&self, uart: &mut Uart) {
        if uart.is_full && uart.fifo_space() == FIFO_SIZE {
            uart.is_full = false;
            self.has_work.set();
        }
    }
}

/// Registers are a byte wide, so several bytes are a string instruction's repeated accesses.
impl Device for Serial {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let mut uart = lock(&self.uart);
        data.fill_with(|| uart.read(offset as u8));
        self.signal_space(&mut uart);
    }

    fn write(&self, offset: u64, data: &[u8]) -> Option<StopRequest> {
        let mut uart = lock(&self.uart);
        data.iter().for_each(|&value| uart.write(offset as u8, value));
        self.signal_space(&mut uart);
        let sent = std::mem::take(uart.registers.writer_mut());
        // The output may block, and the event loop must not wait for that.
        drop(uart);
        if !sent.is_empty() {
            self.send(&sent);
        }
        None
    }

    fn save(&self, state: &mut StateWriter) {
        let uart = lock(&self.uart);
        let registers = uart.registers.state();
        state.add(&SavedSerial {
            divisor: [registers.baud_divisor_low, registers.baud_divisor_high],
            interrupt_enable: registers.interrupt_enable,
            interrupt_identification: registers.interrupt_identification,
            line_control: registers.line_control,
            line_status: registers.line_status,
            modem_control: registers.modem_control,
            modem_status: registers.modem_status,
            scratch: registers.scratch,
            unread: registers.in_buffer,
            unsent: self.output.unsent(),
            has_used_interrupts: uart.has_used_interrupts,
            polls: uart.polls,
        });
    }

    fn finish_writes(&self) {
        self.send(&[]);
    }

    fn watch(&self, ops: &mut EventOps<'_>) {
        if let Err(error) = ops.add(Events::new(&self.has_work.as_fd(), EventSet::IN)) {
            log::error!("the console's input will stall: {error}");
        }
        self.receive(ops);
        self.output.flush(ops);
    }

    fn serve(&self, events: Events, ops: &mut EventOps<'_>) {
        if events.fd() == self.has_work.as_fd().as_raw_fd() {
            self.has_work.take();
        }
        self.receive(ops);
        self.output.flush(ops);
    }
}
