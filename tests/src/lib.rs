//! What calve's integration tests share. `tools/check` builds the binaries and runs the tests.
//!
//! The `probe` tests run the probe guest on any KVM. The `linux` tests need a standard KVM, and
//! those under `lab_only` change the kernel that they run on. This code runs in the test's process,
//! usually as root, and trusts the binaries under test.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `CALVE_BIN_DIR` | The directory of the binaries under test; by default `target/<profile>` |
//! | `CALVE_TEST_KERNEL` | Debian's stock kernel, as `tools/kernel/debian` prints it |
//! | `CALVE_TEST_SMALL_KERNEL` | The small kernel, as `tools/kernel/build` prints it |
//! | `CALVE_TEST_ROOTFS` | The archive that `tools/rootfs/python` prints |
//! | `CALVE_TEST_NUMPY_ROOTFS` | The archive that `tools/rootfs/numpy` prints |
//! | `CALVE_TEST_REDIS_ROOTFS` | The archive that `tools/rootfs/redis` prints |
//! | `CALVE_TEST_RELEASES` | The earlier releases, as `tools/releases/build` prints them |
//! | `CALVE_TEST_SERVICES_ROOTFS` | A root with large programs, as `tools/rootfs/services` prints it |
//! | `CALVE_TEST_WHEEL` | The wheel that `tools/release` makes |
//! | `CALVE_TEST_S3` | The S3 server, as `tools/s3/server` prints it |
//! | `CALVE_TEST_CLONES` | How many clones of a Python worker to check; 2 or more, and by default 2 |
//! | `CALVE_TEST_STEPS` | How many suspends, checkpoints, rollbacks and forks a Linux guest goes through; by default 8 |
//! | `CALVE_TEST_SEED` | Chooses the moments at which commands are killed, and the steps that fail |
//! | `CALVE_TEST_THOROUGH` | If 1, the soak and the fault tests run at full length |
//! | `CALVE_LAB` | Set by `tools/lab/kvm-lab`, whose kernel is thrown away afterwards |
//! | `CI` | If `true`, a test that cannot run fails |

pub mod command;
pub mod disks;
pub mod expect;
pub mod faults;
pub mod fifo;
mod files;
pub mod gdb;
pub mod initramfs;
pub mod inject;
pub mod jail;
mod kernels;
pub mod linux;
pub mod manual;
pub mod mounts;
pub mod needs;
pub mod network;
pub mod process;
pub mod pty;
pub mod ring0;
pub mod root_disk;
pub mod scratch;
pub mod state_file;
pub mod workspace;

pub use calve_harness::cgroup;

// Never compiled from here: this is how `cargo fmt` finds it.
#[cfg(false)]
#[path = "../guest/workload.rs"]
mod workload;

/// What nearly every test uses.
pub mod prelude {
    pub use std::fs;

    pub use anyhow::{Context, Result};
    pub use calve_harness::{Snapshot, TIMEOUT, Vm};
    pub use serde_json::{Value, json};

    pub use crate::command::{Run, binary, calve};
    pub use crate::expect::{Refuses, assert_mentions, eventually};
    pub use crate::process::Process;
    pub use crate::require;
    pub use crate::scratch::Scratch;
}
