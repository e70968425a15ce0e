//! Enough of the agent protocol that the host can treat this guest as it does Linux.

use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::Relaxed;

use crate::commands::{self, MAX_LINE};
use crate::state::{Identity, State};
use crate::text::Text;
use crate::virtio::Ports;
use crate::wire::{self, Fields, Truncated, kind};
use crate::{Result, capture, console};

const EINVAL: u32 = 22;
const ENOSYS: u32 = 38;
/// The wait status of `exit(1)`.
const FAILURE: u32 = 1 << 8;

enum Request {
    Identify(Identity),
    Exec(Text<MAX_LINE>),
    NothingToDo,
    Unsupported,
}

/// Listens if the command line asks for it.
pub fn start(state: &mut State) -> Result<()> {
    let command_line = state.boot.command_line().unwrap_or_default();
    if command_line.split(|&byte| byte == b' ').any(|word| word == b"calve.agent") {
        state.drivers.set_up_vsock_for_agent(state.boot)?;
        state.agent.is_listening = true;
    }
    Ok(())
}

/// Answers every request that has arrived.
#[inline(never)]
pub fn serve(state: &mut State) -> Result<()> {
    while let Some((ports, request)) = state.drivers.vsock(state.boot)?.next_request() {
        match parse(request) {
            Ok(Request::Identify(identity)) => {
                state.agent.identity = Some(identity);
                reply(state, ports, |reply| reply.number(kind::DONE, wire::VERSION))
            }
            Ok(Request::Exec(line)) => exec(state, ports, line.get()),
            Ok(Request::NothingToDo) => {
                reply(state, ports, |reply| reply.number(kind::DONE, wire::VERSION))
            }
            Ok(Request::Unsupported) => reply(state, ports, |reply| {
                reply.failure(ENOSYS, "the probe guest does not support this operation");
            }),
            Err(Truncated) => reply(state, ports, |reply| {
                reply.failure(EINVAL, "the request is malformed, or too long for the probe guest");
            }),
        }?;
    }
    Ok(())
}

/// Replies to the exec, if any, whose command ended in an exception.
pub fn report_exception(state: &mut State) -> Result<()> {
    let Some(ports) = state.agent.running.take() else { return Ok(()) };
    reply(state, ports, |reply| {
        reply.number(kind::STARTED, 0);
        reply.output(kind::STDERR, capture::stop().unwrap_or_default());
        reply.number(kind::EXIT, FAILURE);
    })
}

fn parse(request: &[u8]) -> core::result::Result<Request, Truncated> {
    let mut fields = Fields(request);
    let ([operation, ..], _version) = (fields.array::<{ wire::HEADER_BYTES }>()?, fields.u32()?);
    Ok(match operation {
        kind::IDENTIFY | kind::RESUME => {
            let (_seconds, _nanos) = (fields.u64()?, fields.u32()?);
            let (entropy, _machine_id) = (fields.array()?, fields.array::<16>()?);
            let mut hostname = Text::new();
            hostname.push(fields.bytes()?);
            Request::Identify(Identity { hostname, entropy })
        }
        kind::EXEC | kind::START => {
            if operation == kind::START {
                let _tag = fields.bytes()?;
            }
            let mut line = Text::new();
            for index in 0..fields.u32()? {
                line.push(if index == 0 { b"" } else { b" " });
                line.push(fields.bytes()?);
            }
            Request::Exec(line)
        }
        kind::FREEZE | kind::THAW | kind::ATTACH | kind::MOUNT => Request::NothingToDo,
        // This is how the host asks for the version.
        kind::SIGNAL if fields.u32()? == 0 => Request::NothingToDo,
        _ => Request::Unsupported,
    })
}

/// The whole reply goes in one packet, which costs one exit.
fn exec(state: &mut State, ports: Ports, line: Option<&[u8]>) -> Result<()> {
    state.served += 1;
    state.agent.running = Some(ports);
    capture::start();
    let result =
        line.ok_or("the line is too long").and_then(|line| commands::run_line(state, line));
    if let Ok(value) = result {
        console::print(b"= ");
        console::print_number(value, 16);
        console::print(b"\n");
    }
    let printed = capture::stop();
    state.agent.running = None;
    reply(state, ports, |reply| {
        reply.number(kind::STARTED, 0);
        reply.output(kind::STDOUT, printed.unwrap_or_default());
        match result.and(printed.ok_or("the command printed too much")) {
            Ok(_) => reply.number(kind::EXIT, 0),
            Err(message) => {
                reply.frame(kind::STDERR, &[message.as_bytes(), b"\n"]);
                reply.number(kind::EXIT, FAILURE);
            }
        }
    })
}

fn reply(state: &mut State, ports: Ports, write: impl FnOnce(&mut Reply)) -> Result<()> {
    state.drivers.vsock(state.boot)?.reply(ports, |buffer| {
        let mut reply = Reply { buffer, length: 0 };
        write(&mut reply);
        reply.length
    })
}

struct Reply<'a> {
    buffer: &'a mut [u8],
    length: usize,
}

impl Reply<'_> {
    fn push(&mut self, bytes: &[u8]) {
        self.buffer[self.length..][..bytes.len()].copy_from_slice(bytes);
        self.length += bytes.len();
    }

    fn frame(&mut self, kind: u8, parts: &[&[u8]]) {
        self.push(&wire::header(kind, parts.iter().map(|part| part.len()).sum()));
        parts.iter().for_each(|part| self.push(part));
    }

    fn number(&mut self, kind: u8, value: u32) {
        self.frame(kind, &[&value.to_le_bytes()]);
    }

    fn failure(&mut self, errno: u32, message: &str) {
        let length = (message.len() as u32).to_le_bytes();
        self.frame(kind::FAILED, &[&errno.to_le_bytes(), &length, message.as_bytes()]);
    }

    fn output(&mut self, kind: u8, text: &[AtomicU8]) {
        for chunk in text.chunks(wire::MAX_PAYLOAD_BYTES) {
            self.push(&wire::header(kind, chunk.len()));
            chunk.iter().for_each(|byte| self.push(&[byte.load(Relaxed)]));
        }
    }
}
