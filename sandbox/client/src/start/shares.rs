//! Which directories a new sandbox gets, and their mounts in the guest.

use std::fs::File;
use std::path::{Component, PathBuf};
use std::time::Instant;

use calve_agent::{Agent, MountOptions};
use calve_protocol::manifest::{HOST_TOOLS, Manifest, Share};

use crate::error::During;
use crate::{Error, Result};

/// With the host's tools and the other devices, these fit in the VM's device slots.
const MAX_SHARES: usize = 8;
/// Each costs a boot the probing of an empty slot.
const MAX_SPARE: usize = 4;

/// How many shares the clones of a sandbox can add, if it is given `count` itself.
pub(super) fn spare_for(count: usize) -> u8 {
    MAX_SHARES.saturating_sub(count).min(MAX_SPARE) as u8
}

/// The caller's shares, checked and with plain absolute paths.
pub(crate) fn for_boot(given: &[Share]) -> Result<Vec<Share>> {
    if given.len() > MAX_SHARES {
        let count = given.len();
        return Err(Error::Config(format!(
            "{count} directories are shared, and the limit is {MAX_SHARES}"
        )));
    }
    let mut shares: Vec<Share> = Vec::new();
    for share in given {
        let guest: PathBuf = share.guest_path().components().collect();
        let has_dots = guest.components().any(|part| part == Component::ParentDir);
        if !guest.is_absolute() || guest.parent().is_none() || has_dots {
            return Err(Error::Config(format!(
                "a directory cannot be shared at {guest:?}; give an absolute path below /, without `..`"
            )));
        }
        if shares.iter().any(|earlier| earlier.guest_path() == guest) {
            return Err(Error::Config(format!("two directories are shared at {guest:?}")));
        }
        let host = PathBuf::from(share.host.to_os_string());
        let is_file = host.is_file();
        let opened = if is_file { File::open(&host).map(drop) } else { host.read_dir().map(drop) };
        // The supervisor has a different working directory.
        let path = opened.and_then(|()| host.canonicalize());
        let path = path.during(|| format!("share the {} {host:?}", kind_name(is_file)))?;
        shares.push(Share { is_file, ..Share::new(path, guest, share.is_read_only) });
    }
    Ok(shares)
}

fn kind_name(is_file: bool) -> &'static str {
    if is_file { "file" } else { "directory" }
}

/// Replaces the host directories of the parent's shares with the caller's. A hostile snapshot could
/// name any directory, so only a fork, which `is_trusted`, keeps those that the caller leaves out.
/// The caller's other shares are added, and it returns their number.
pub(crate) fn for_clone(manifest: &mut Manifest, given: &[Share], is_trusted: bool) -> Result<u8> {
    let (mut given, shares) = (for_boot(given)?, &mut manifest.shares);
    if shares.len() > MAX_SHARES + HOST_TOOLS.len() {
        return Err(Error::Config(format!(
            "the snapshot is damaged: it claims {} shared directories",
            shares.len()
        )));
    }
    // If two are mounted at one path, the guest sees the later one.
    for share in shares.iter_mut().rev() {
        let guest = share.guest_path();
        match given.iter().position(|new| new.guest_path() == guest) {
            Some(index) => {
                let new = given.remove(index);
                if new.is_file != share.is_file {
                    let kind = kind_name(share.is_file);
                    return Err(Error::Config(format!(
                        "the parent shared a {kind} at {guest:?}, so its clones need a {kind} too"
                    )));
                }
                share.host = new.host;
                share.is_read_only |= new.is_read_only;
            }
            None if is_trusted || !manifest.has_disk && share.is_host_tools() => {}
            None => {
                return Err(Error::Config(format!(
                    "the snapshot has a shared {} at {guest:?}; give its clones one too, with \
                     --share HOST:GUEST",
                    kind_name(share.is_file)
                )));
            }
        }
    }
    // So that a directory is mounted before those within it.
    given.sort_by_key(Share::guest_path);
    given.iter().try_for_each(|share| add_to_clone(manifest, share))?;
    Ok(given.len() as u8)
}

fn add_to_clone(manifest: &mut Manifest, share: &Share) -> Result<()> {
    let guest = share.guest_path();
    let mut inherited = manifest.shares.iter().map(Share::guest_path);
    if let Some(inner) = inherited.find(|inner| inner.starts_with(&guest)) {
        return Err(Error::Config(format!(
            "a share at {guest:?} would hide the parent's at {inner:?}; give it to the parent"
        )));
    }
    manifest.spare_shares = manifest.spare_shares.checked_sub(1).ok_or_else(|| {
        Error::Config(format!(
            "the parent had no share at {guest:?}, and its guest has no spare device for one; give \
             it to the parent. A Linux with virtio-fs and virtio-mmio boots with up to {MAX_SPARE}"
        ))
    })?;
    manifest.shares.push(Share { is_virtio_fs: true, ..share.clone() });
    Ok(())
}

/// Mounts the shares that a guest does not have yet: all at a boot, and a clone's `new` last ones.
pub(crate) fn mount_all(
    agent: &Agent,
    shares: &[Share],
    new: Option<usize>,
    deadline: Option<Instant>,
) -> calve_agent::Result<()> {
    for (index, share) in shares.iter().enumerate().skip(new.map_or(0, |new| shares.len() - new)) {
        let Share { is_read_only, is_virtio_fs, is_file, .. } = *share;
        let options = MountOptions { is_read_only, is_virtio_fs, is_file, is_new: new.is_some() };
        agent.mount(&Share::mount_tag(index), &share.guest_path(), options, deadline)?;
    }
    Ok(())
}
