//! Which directories a new sandbox gets, and their mounts in the guest.

use std::fs::File;
use std::path::{Component, PathBuf};
use std::time::Instant;

use calve_agent::Agent;
use calve_protocol::manifest::{HOST_TOOLS, Manifest, Share};

use crate::error::During;
use crate::{Error, Result};

/// With the host's tools and the other devices, these fit in the VM's device slots.
const MAX_SHARES: usize = 8;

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
pub(crate) fn for_clone(manifest: &mut Manifest, given: &[Share], is_trusted: bool) -> Result<()> {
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
    given.first().map_or(Ok(()), |extra| {
        Err(Error::Config(format!(
            "a clone can share directories only where its parent did, and that had none at {:?}",
            extra.guest_path()
        )))
    })
}

pub(crate) fn mount_all(
    agent: &Agent,
    shares: &[Share],
    deadline: Option<Instant>,
) -> calve_agent::Result<()> {
    for (index, share) in shares.iter().enumerate() {
        let (tag, target) = (Share::mount_tag(index), share.guest_path());
        let Share { is_read_only, is_virtio_fs, is_file, .. } = *share;
        match (is_file, is_virtio_fs) {
            (true, _) => agent.mount_file(&tag, &target, is_read_only, is_virtio_fs, deadline),
            (false, true) => agent.mount_virtio_fs(&tag, &target, is_read_only, deadline),
            (false, false) => agent.mount(&tag, &target, is_read_only, deadline),
        }?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// No `sandbox.json` gets a clone a directory that its caller did not give.
    #[test]
    fn fuzz_sandbox_json() {
        let directory = tempfile::tempdir().unwrap();
        let given = [Share::new(directory.path().canonicalize().unwrap(), "/out", false)];
        let sample = json!({
            "version": 1, "vcpus": 2, "memory_mib": 512, "has_disk": false, "has_interface": true,
            "network": "user",
            "defaults": {"env": [["A", "b"], ["C", [255]]], "workdir": "/srv", "user": null},
            "shares": [
                {"host": "/usr", "guest": "/usr", "is_read_only": true},
                {"host": "/home", "guest": "/out", "is_read_only": true},
            ],
        });
        calve_fuzz::check(&[sample.to_string().into_bytes()], 1500, |json| {
            let adopted = Manifest::read(json).map_err(crate::error::from_protocol).and_then(
                |mut manifest| for_clone(&mut manifest, &given, false).map(|()| manifest),
            );
            match adopted {
                Ok(manifest) => {
                    let is_allowed = |it: &Share| it.host == given[0].host || it.is_host_tools();
                    assert!(manifest.shares.iter().all(is_allowed), "{manifest:?}");
                    let saved = manifest.to_json().unwrap();
                    assert_eq!(Manifest::read(&saved[..]).unwrap().to_json().unwrap(), saved);
                }
                Err(error) => assert!(!error.to_string().contains(char::is_control), "{error:?}"),
            }
        });
    }
}
