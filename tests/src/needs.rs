//! What a test needs from its host, and what happens if that is missing.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::{env, fs, thread};

use crate::{cgroup, linux};

/// Something that not every host has.
#[derive(Clone, Copy, Debug)]
pub enum Need {
    /// Any KVM.
    Kvm,
    /// A KVM that can run a stock Linux.
    StandardKvm,
    /// A KVM that stops a guest's kernel at breakpoints.
    Breakpoints,
    /// Debian's stock kernel.
    Kernel,
    /// The kernel that `tools/kernel/build` makes.
    SmallKernel,
    /// The small kernel, and the root file system with Python.
    Python,
    /// The small kernel, and the root file system with NumPy.
    NumPy,
    /// The root file system with Redis.
    Redis,
    /// The root file system with PostgreSQL, Chromium and other large programs.
    Services,
    /// The platform wheel that `tools/release` makes.
    Wheel,
    /// The S3 server that `tools/s3/server` builds.
    S3,
    /// The earlier releases, as `tools/releases/build` builds them.
    Releases,
    /// The right to make namespaces and to change users.
    Root,
    /// A cgroup whose children can have the pids controller.
    Cgroups,
    /// A host kernel that may be reconfigured.
    Lab,
}

/// Skips the test, with a message, unless the host has each [`Need`]. With `CI=true` the test
/// fails.
#[macro_export]
macro_rules! require {
    ($($need:ident),+) => {
        if !$crate::needs::are_met(&[$($crate::needs::Need::$need),+]) {
            return Ok(());
        }
    };
}

/// Checks the needs for [`require!`](crate::require).
pub fn are_met(needs: &[Need]) -> bool {
    let Some(reason) = needs.iter().find_map(|need| need.unmet_reason()) else { return true };
    assert!(env::var("CI").as_deref() != Ok("true"), "this test cannot run: {reason}");
    // Unlike `eprintln!`, this is shown for a test that passes.
    let line = format!("\nSKIPPED {}: {reason}\n", thread::current().name().unwrap_or("a test"));
    let _ = std::io::stderr().write_all(line.as_bytes());
    false
}

/// Whether KVM's backend is PVM.
pub fn is_pvm() -> bool {
    Path::new("/sys/module/kvm_pvm").exists()
}

/// Whether this is `tools/lab/kvm-lab`.
pub fn is_lab() -> bool {
    env::var_os("CALVE_LAB").is_some()
}

/// A release that `resources/releases.txt` lists.
#[derive(Debug)]
pub struct BuiltRelease {
    /// Such as `0.1.0`.
    pub version: &'static str,
    /// Holds its `calve`, and as `golden` the `resources/golden` of its commit.
    pub directory: PathBuf,
}

/// Each release, for a test that has required [`Need::Releases`].
pub fn releases() -> Vec<BuiltRelease> {
    let root = PathBuf::from(env::var_os("CALVE_TEST_RELEASES").unwrap_or_default());
    let mut releases = Vec::new();
    for line in include_str!("../../resources/releases.txt").lines() {
        if !line.starts_with('#') {
            let (version, commit) = line.split_once(' ').expect("a line is a version and a commit");
            releases.push(BuiltRelease { version, directory: root.join(commit) });
        }
    }
    assert!(!releases.is_empty());
    releases
}

/// Chooses how often to repeat something: a little, unless `CALVE_TEST_THOROUGH` is 1.
pub fn sized<T>(usual: T, thorough: T) -> T {
    if env::var("CALVE_TEST_THOROUGH").as_deref() == Ok("1") { thorough } else { usual }
}

fn names_a_file(variable: &str) -> bool {
    env::var_os(variable).is_some_and(|path| Path::new(&path).is_file())
}

impl Need {
    fn unmet_reason(self) -> Option<&'static str> {
        let (is_met, reason) = match self {
            Self::Kvm => (
                fs::File::options().read(true).write(true).open("/dev/kvm").is_ok(),
                "/dev/kvm cannot be opened",
            ),
            Self::StandardKvm => (
                Self::Kvm.unmet_reason().is_none() && !is_pvm(),
                "it needs a standard KVM, such as that of tools/lab/kvm-lab",
            ),
            Self::Breakpoints => (
                Self::Kvm.unmet_reason().is_none() && !is_lab(),
                "it needs a KVM with breakpoints, which the lab lacks",
            ),
            Self::Kernel => (
                linux::kernel().is_ok(),
                "CALVE_TEST_KERNEL must be the path that tools/kernel/debian prints",
            ),
            Self::SmallKernel => (
                linux::small_kernel().is_ok(),
                "CALVE_TEST_SMALL_KERNEL must be the path that tools/kernel/build prints",
            ),
            Self::Python => (
                ["CALVE_TEST_SMALL_KERNEL", "CALVE_TEST_ROOTFS"].into_iter().all(names_a_file),
                "CALVE_TEST_SMALL_KERNEL and CALVE_TEST_ROOTFS must be the paths that \
                 tools/kernel/build and tools/rootfs/python print",
            ),
            Self::NumPy => (
                ["CALVE_TEST_SMALL_KERNEL", "CALVE_TEST_NUMPY_ROOTFS"]
                    .into_iter()
                    .all(names_a_file),
                "CALVE_TEST_SMALL_KERNEL and CALVE_TEST_NUMPY_ROOTFS must be the paths that \
                 tools/kernel/build and tools/rootfs/numpy print",
            ),
            Self::Redis => (
                names_a_file("CALVE_TEST_REDIS_ROOTFS"),
                "CALVE_TEST_REDIS_ROOTFS must be the path that tools/rootfs/redis prints",
            ),
            Self::Services => (
                names_a_file("CALVE_TEST_SERVICES_ROOTFS"),
                "CALVE_TEST_SERVICES_ROOTFS must be the path that tools/rootfs/services prints",
            ),
            Self::Wheel => (
                names_a_file("CALVE_TEST_WHEEL"),
                "CALVE_TEST_WHEEL must be the wheel that tools/release makes",
            ),
            Self::S3 => (
                names_a_file("CALVE_TEST_S3"),
                "CALVE_TEST_S3 must be the path that tools/s3/server prints",
            ),
            Self::Releases => (
                releases().iter().all(|release| release.directory.join("calve").is_file()),
                "CALVE_TEST_RELEASES must be the path that tools/releases/build prints",
            ),
            Self::Root => (rustix::process::geteuid().is_root(), "it needs root"),
            Self::Cgroups => (
                cgroup::can_have_children(),
                "it needs cgroup v1, or to run in the root of v2, as in tools/lab/kvm-lab",
            ),
            Self::Lab => {
                (is_lab(), "it changes the host's kernel, so it runs only in tools/lab/kvm-lab")
            }
        };
        (!is_met).then_some(reason)
    }
}
