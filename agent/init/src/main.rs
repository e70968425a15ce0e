//! The agent: process 1 of every sandbox. `docs/reference/agent-protocol.md` says what it does.
//!
//! It runs as root in the guest, where it sets up the root file system and then serves the host's
//! requests. It trusts the host. It does not trust the guest's other processes to cooperate, but
//! it is no security boundary: the guest's root user can replace it.
//!
//! One thread runs the event loop, and sleeps in `poll` while idle. Work that can block for long
//! (starting a program, copying, preparing for a snapshot) runs in a forked child. Linux never
//! kills process 1 when it runs out of memory.
//!
//! calve-agent's build script links it statically, so it needs nothing from the image.

// Rust's start-up code aborts if the kernel has no console, since there is no `/dev/null` yet to
// fill the standard streams with. It also ignores `SIGPIPE`, which commands would inherit.
#![cfg_attr(not(test), no_main)]

mod boot;
mod build_step;
mod cgroup;
mod child;
mod connection;
mod console;
mod copy;
mod exec;
mod failure;
mod fd;
mod file_requests;
mod files;
mod identity;
mod listener;
mod network;
mod oom;
mod poll;
mod procfs;
mod ready;
mod relay;
mod server;
mod share;
mod text;
mod tunnel;
mod unique;
mod usage;
mod user;
mod workload;

use std::convert::Infallible;
use std::ffi::{CStr, c_char, c_int};

use calve_wire::REPAIR_PROGRAM;
use calve_wire::layer::BUILD_STEP_FLAG;
use rustix::system::{RebootCommand, reboot};

use crate::failure::Result;
use crate::server::Server;

/// # Safety
///
/// `argv` must be the program's arguments, as the C library passes them.
#[allow(unsafe_code)]
#[cfg_attr(not(test), unsafe(no_mangle))]
unsafe extern "C" fn main(argc: c_int, argv: *const *const c_char) -> c_int {
    std::panic::set_hook(Box::new(|panic| die(&panic.to_string().replace('\n', " "))));
    if child::is_init() {
        let Err(failure) = run();
        die(&failure.to_string());
    }
    // SAFETY: `argv` holds `argc` strings.
    let argument = |index| unsafe { CStr::from_ptr(*argv.add(index)) }.to_bytes();
    let arguments: Vec<_> = (0..argc as usize).map(argument).collect();
    if arguments.get(1) == Some(&BUILD_STEP_FLAG.as_bytes()) {
        let outcome =
            build_step::run(&arguments[2..]).inspect_err(|failure| eprintln!("{failure}"));
        return outcome.is_err().into();
    }
    if arguments.first() != Some(&REPAIR_PROGRAM.as_bytes()) {
        die("this program runs only as process 1 of a calve sandbox");
    }
    // Its file takes up the guest's RAM.
    let _ = std::fs::remove_file(REPAIR_PROGRAM);
    match identity::make_files_writable() {
        Ok(()) => 0,
        Err(failure) => die(&failure.to_string()),
    }
}

fn run() -> Result<Infallible> {
    boot::set_up()?;
    Server::new()?.run()
}

/// Process 1 reboots, which stops the VM. If it exited, a kernel panic would bury the message.
fn die(message: &str) -> ! {
    console::log(message);
    if child::is_init() {
        let _ = reboot(RebootCommand::Restart);
    }
    child::exit(1)
}
