//! The `calve` program: the subcommands, and a VMM that takes Firecracker's flags.
//!
//! It only translates its command line into calls on the crates below. The subcommands run in the
//! user's own process, outside any jail, and drive sandboxes through the public API of
//! `calve-sandbox`. They trust the command line and the environment, and nothing that a guest
//! prints or that a snapshot or a store holds. The same executable is also started as a sandbox's
//! supervisor and as a store's page server, and `main` hands those over to their own crates.

// Rust's start-up code reads /proc/self/maps and sets up a signal stack. Skipping it saves about
// 40 µs each time calve is executed, or 1% of a restore: an empty static program takes 427 µs with
// it and 388 µs without, measured as in build.rs. Two copies of one program differed by 5 µs.
#![cfg_attr(not(test), no_main)]

mod commands;
mod debug_flags;
mod describe;
mod docker;
mod environment;
mod flags;
mod foreground;
mod help;
mod job;
mod limit_flags;
mod output;
mod placeholder;
mod process;
mod progress;
mod pull_flag;
mod rule_flags;
mod seccomp;
mod secret_flags;
mod semaphore;
mod share;
mod signals;
mod startup;
mod status;
mod stores;
mod tail;
mod terminal;
mod tty;
mod version;
mod vmm;

use calve_jailer::handover;
use calve_protocol::launch::SUPERVISE_FLAG;

/// Lets `calve-jailer` run this program.
#[allow(unsafe_code)]
#[used]
// SAFETY: The section is a note, which only tools read.
#[unsafe(link_section = ".note.calve")]
static JAILS_ITSELF: handover::Note = handover::NOTE;

#[allow(unsafe_code)]
// SAFETY: Under `no_main`, nothing else defines this symbol.
#[cfg_attr(not(test), unsafe(no_mangle))]
extern "C" fn main() -> libc::c_int {
    startup::prepare();
    let args: Vec<_> = std::env::args_os().skip(1).collect();
    // The VMM has a parser of its own: building the subcommands' would slow every restore.
    let status = match args.first().and_then(|first| first.to_str()) {
        Some(SUPERVISE_FLAG) => calve_supervisor::main(),
        Some(handover::FLAG) => vmm::run_jailed(&args[1..]),
        Some(flag) if flag.starts_with("--") && flag != "--help" => vmm::run(&args),
        None if version::is_called("firecracker") => vmm::run(&args),
        _ => commands::run(),
    };
    tty::restore();
    status.into()
}
