//! Landlock rules, which back up the jail's root on kernels that have Landlock.

use std::os::fd::BorrowedFd;

use landlock::{
    ABI, Access, AccessFs, AccessNet, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr, Scope,
    make_bitflags,
};
use rustix::fs::{Mode, OFlags};

use crate::error::{During, Result};

/// The newest version whose rights these rules account for. An older kernel enforces what it knows.
const NEWEST: ABI = ABI::V6;

/// Forbids running programs, making devices, directories or links, listening on TCP, and signals or
/// abstract sockets that reach outside. Files stay usable only beneath the root, and only if
/// `may_use_root`.
pub(crate) fn restrict(may_use_root: bool, may_connect: bool) -> Result<()> {
    let tcp = if may_connect { AccessNet::BindTcp.into() } else { AccessNet::from_all(NEWEST) };
    let mut ruleset = Ruleset::default()
        .handle_access(AccessFs::from_all(NEWEST))?
        .handle_access(tcp)?
        .scope(Scope::from_all(NEWEST))?
        .create()?;
    if may_use_root {
        let root = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
            .during(|| "open the jail's root for Landlock")?;
        let allowed = make_bitflags!(AccessFs::{
            ReadFile | WriteFile | Truncate | ReadDir | MakeReg | MakeSock | RemoveFile
        });
        ruleset = ruleset.add_rule(PathBeneath::new(root, allowed))?;
    }
    ruleset.restrict_self()?;
    Ok(())
}

/// Restricts the calling thread, and no other, to the files beneath `directory`.
pub fn restrict_to_directory(directory: BorrowedFd<'_>, is_read_only: bool) -> Result<()> {
    // Landlock's version 1 would forbid every move from one directory to another.
    if !is_read_only && landlock_version() == Some(1) {
        return Ok(());
    }
    let all = AccessFs::from_all(NEWEST);
    let allowed = if is_read_only {
        make_bitflags!(AccessFs::{ReadFile | ReadDir})
    } else {
        all & !make_bitflags!(AccessFs::{Execute | MakeChar | MakeBlock | IoctlDev})
    };
    let ruleset = Ruleset::default().handle_access(all)?.create()?;
    ruleset.add_rule(PathBeneath::new(directory, allowed))?.restrict_self()?;
    Ok(())
}

/// The version of Landlock that this kernel enforces, if any.
#[allow(unsafe_code)]
pub fn landlock_version() -> Option<u32> {
    const CREATE_RULESET_VERSION: u32 = 1;
    // SAFETY: With this flag the call reads no memory.
    let version = unsafe {
        libc::syscall(libc::SYS_landlock_create_ruleset, 0_usize, 0_usize, CREATE_RULESET_VERSION)
    };
    version.try_into().ok()
}
