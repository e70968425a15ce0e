//! The supervisor: the process that looks after one sandbox from outside its jail.
//!
//! The owner starts it as `calve --supervise`. It creates the sandbox's directory, cgroups and
//! sockets, forks the worker and the file servers, keeps the logs, publishes snapshots and cleans
//! up. It ends the sandbox when its owner's socket closes, so that nothing is left even if the
//! owner is killed. It has the user's rights over files, so it trusts only the owner and the
//! clients of its control socket. It parses nothing that the guest sends, and checks what the
//! worker does.

mod console_jail;
mod file_servers;
mod full_disk;
mod gdb_socket;
mod learning;
mod lease;
mod limits;
mod lineage;
mod logs;
mod network;
mod pooled;
mod ports;
mod predecessor;
mod process;
mod requests;
mod rewinding;
mod running;
mod saved_states;
mod saving;
mod setup;
mod socket_name;
mod successor;
mod suspending;
mod update;
mod usage;
mod users;
mod watch;
mod worker;

pub use console_jail::ConsoleJail;
pub use gdb_socket::GdbSocket;
pub use limits::Limits;
pub use process::main;
