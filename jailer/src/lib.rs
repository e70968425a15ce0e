//! Confines a VMM with namespaces, a new root, cgroups, resource limits, an unprivileged user,
//! Landlock and seccomp.
//!
//! This code runs in the process that it confines: `calve` under `calve-jailer`, or a sandbox's
//! supervisor, VMM or file server. The process confines itself while it has one thread, after it
//! has opened what it needs from the host, so no program is copied into the jail or run there. The
//! code often runs as root. It trusts its caller's arguments and the kernel, but no path that
//! another user could change and nothing that an earlier VMM left in a jail. It never reads guest
//! data.
//!
//! `docs/guides/jailer.md` has the whole sequence. This crate is internal to calve and has no
//! stable interface.

pub mod cgroup;
mod error;
pub mod handover;
mod jail;
mod landlock;
mod launch;
mod options;
mod process;
pub mod seccomp;
mod taps;
mod trust;

pub use cgroup::{Cgroup, CgroupVersion};
pub use error::{Error, Result, UsageError};
pub use jail::{Jail, Root, restrict_supervisor, unshare_network, unshare_user};
pub use launch::{Launched, PreparedJail, StartupReporter, launch};
pub use options::{Options, USAGE, check_id};
pub use process::{close_all_but, fork};

pub use self::landlock::{landlock_version, restrict_to_directory};
