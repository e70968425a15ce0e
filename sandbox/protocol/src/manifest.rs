//! `sandbox.json`: what a snapshot says about its sandbox, beside the VM's own state.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use calve_vm::{MAX_MEMORY_MIB, MAX_VCPUS};
use serde::{Deserialize, Serialize};

use crate::error::{During, Error, Result};
use crate::network::policy::Policy;
use crate::secrets::GuestSecrets;
use crate::text::Text;

const VERSION: u32 = 1;
/// Only for a manifest that has rules. A release that would ignore them refuses it instead.
const VERSION_WITH_POLICY: u32 = 2;
const MAX_LEN: usize = 1 << 20;

/// The id of the root drive.
pub const ROOT_DRIVE: &str = "root";
/// The id of the network interface.
pub const INTERFACE: &str = "eth0";
/// Where the host's programs and their libraries are, which a guest with no root disk gets to
/// see. Homes and the rest of `/etc` stay out of sight.
pub const HOST_TOOLS: [&str; 6] = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives"];

/// A sandbox's size, devices and defaults.
///
/// Every later release reads these versions. A field that an older one may ignore is added with a
/// default; any other change takes a new version.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    version: u32,
    /// The number of vCPUs.
    pub vcpus: u8,
    /// The size of RAM.
    pub memory_mib: u64,
    /// Whether it has a root disk.
    pub has_disk: bool,
    /// Whether it has a network interface, which may be unplugged.
    pub has_interface: bool,
    /// What that interface is connected to.
    pub network: NetworkKind,
    /// What its commands get unless they say otherwise.
    pub defaults: Defaults,
    /// Its shared directories, in the order of their devices.
    #[serde(default)]
    pub shares: Vec<Share>,
    /// How many more shares its guest has empty device slots for.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub spare_shares: u8,
    /// What its guest has for secrets, if it has ever been given any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secrets: Option<GuestSecrets>,
    /// The rules that it passes on to clones. A sandbox's own are in its settings.
    #[serde(default, skip_serializing_if = "Policy::is_default")]
    policy: Policy,
}

fn is_zero(count: &u8) -> bool {
    *count == 0
}

/// A directory or a file of the host's that is mounted in the guest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Share {
    /// Its path on the host. A snapshot could name any directory here, so a clone ignores it.
    pub host: Text,
    /// Its path in the guest.
    pub guest: Text,
    /// Whether the guest is refused changes.
    pub is_read_only: bool,
    /// Whether it is virtio-fs and not 9P. Only a boot asks: a clone has its snapshot's devices.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_virtio_fs: bool,
    /// Whether it is one regular file, and not a directory.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_file: bool,
}

impl Share {
    /// A share whose protocol is yet to be chosen.
    pub fn new(host: impl AsRef<Path>, guest: impl AsRef<Path>, is_read_only: bool) -> Self {
        let (host, guest) = (Text::new(host.as_ref()), Text::new(guest.as_ref()));
        Self { host, guest, is_read_only, is_virtio_fs: false, is_file: false }
    }

    /// Its path in the guest.
    pub fn guest_path(&self) -> PathBuf {
        self.guest.to_path_buf()
    }

    /// Whether it is the read-only view of one of [`HOST_TOOLS`], which any snapshot may ask for.
    pub fn is_host_tools(&self) -> bool {
        let is_listed = HOST_TOOLS.into_iter().any(|path| self.host.to_os_string() == path);
        is_listed && self.host == self.guest && self.is_read_only
    }

    /// The name of the device for the share at this index.
    pub fn mount_tag(index: usize) -> String {
        format!("share{index}")
    }
}

/// What a sandbox's network interface is connected to.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NetworkKind {
    /// Nothing.
    None,
    /// A tap in the worker's network namespace.
    Tap,
    /// The sandbox's network process.
    User,
}

/// What a command gets unless it says otherwise.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Defaults {
    /// Variables, each a name and a value.
    pub env: Vec<(Text, Text)>,
    /// The directory that it starts in.
    pub workdir: Option<Text>,
    /// A name or a number, and perhaps `:group`.
    pub user: Option<String>,
}

impl Defaults {
    /// These, with whatever `newer` sets in their place.
    pub fn with(&self, newer: &Self) -> Self {
        let env: BTreeMap<_, _> = self.env.iter().chain(&newer.env).cloned().collect();
        Self {
            env: env.into_iter().collect(),
            workdir: newer.workdir.clone().or_else(|| self.workdir.clone()),
            user: newer.user.clone().or_else(|| self.user.clone()),
        }
    }
}

impl Manifest {
    /// The manifest of a sandbox that has no shares and no defaults yet.
    pub fn new(vcpus: u8, memory_mib: u64, has_disk: bool, network: NetworkKind) -> Self {
        Self {
            version: VERSION,
            vcpus,
            memory_mib,
            has_disk,
            has_interface: network != NetworkKind::None,
            network,
            defaults: Defaults::default(),
            shares: Vec::new(),
            spare_shares: 0,
            secrets: None,
            policy: Policy::default(),
        }
    }

    /// The manifest for a snapshot or a fork that is to pass `policy` on.
    pub fn with_policy(&self, policy: Policy) -> Self {
        let version = if policy.is_default() { self.version } else { VERSION_WITH_POLICY };
        Self { version, policy, ..self.clone() }
    }

    /// The reverse of [`Self::with_policy`].
    pub fn take_policy(&mut self) -> Policy {
        self.version = VERSION;
        std::mem::take(&mut self.policy)
    }

    /// The content of `sandbox.json`. It fails if that would be too long to be read back.
    pub fn to_json(&self) -> Result<Vec<u8>> {
        let json = serde_json::to_vec_pretty(self).during(|| "encode sandbox.json")?;
        if json.len() > MAX_LEN {
            let limit = MAX_LEN >> 20;
            return Err(Error::Config(format!("the variables take more than {limit} MiB as JSON")));
        }
        Ok(json)
    }

    /// Reads and checks a snapshot's `sandbox.json`, which may be hostile.
    pub fn read(file: impl Read) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let mut json = Vec::new();
        file.take(MAX_LEN as u64 + 1).read_to_end(&mut json).during(|| "read sandbox.json")?;
        if json.len() > MAX_LEN {
            return Err(damaged(format_args!("it is longer than {} MiB", MAX_LEN >> 20)));
        }
        check_version(serde_json::from_slice::<Versioned>(&json).map_err(damaged)?.version)?;
        let manifest: Self = serde_json::from_slice(&json).map_err(damaged)?;
        manifest.check().map(|()| manifest)
    }

    /// Checks one that came from another process or a file. Its sizes become a cgroup's limits.
    pub fn check(&self) -> Result<()> {
        let Self { version, vcpus, memory_mib, .. } = self;
        check_version(*version)?;
        if self.secrets.as_ref().is_some_and(|secrets| !secrets.is_valid()) {
            return Err(damaged("its list of secrets is not valid"));
        }
        self.policy.check().map_err(damaged)?;
        if (1..=MAX_VCPUS).contains(vcpus) && (1..=MAX_MEMORY_MIB).contains(memory_mib) {
            return Ok(());
        }
        Err(damaged(format_args!("no machine has {vcpus} vCPUs and {memory_mib} MiB")))
    }
}

fn check_version(version: u32) -> Result<()> {
    match version {
        VERSION | VERSION_WITH_POLICY => Ok(()),
        _ => Err(Error::Config(format!(
            "the snapshot's sandbox.json is version {version}, and this calve reads up to {VERSION_WITH_POLICY}; upgrade calve"
        ))),
    }
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    let cause = cause.to_string();
    // It may quote the file.
    let start = cause.chars().take(200).flat_map(char::escape_debug);
    Error::Config(format!("the snapshot's sandbox.json is damaged: {}", String::from_iter(start)))
}

#[cfg(test)]
pub(crate) mod tests {
    use serde_json::{Value, json};

    use super::*;

    pub(crate) fn first_release() -> Value {
        json!({
            "version": 1, "vcpus": 2, "memory_mib": 512, "has_disk": false, "has_interface": true,
            "network": "user",
            "defaults": {"env": [["A", "b"], ["C", [255]]], "workdir": "/srv", "user": null},
            "shares": [
                {"host": "/usr", "guest": "/usr", "is_read_only": true},
                {"host": "/home", "guest": "/out", "is_read_only": true},
            ],
        })
    }

    fn read_with(field: &str, value: Value) -> Result<Manifest> {
        let mut json = first_release();
        json[field] = value;
        Manifest::read(json.to_string().as_bytes())
    }

    #[test]
    fn the_first_version_keeps_its_form_and_an_unknown_field_is_ignored() {
        assert_eq!(json!(read_with("later", json!({})).unwrap()), first_release());
    }

    #[test]
    fn what_no_release_has_written_is_refused_in_a_short_line() {
        for (field, value, cause) in [
            ("version", json!(3), "upgrade calve"),
            ("policy", json!({"deny": ["a b"]}), "not a network rule"),
            ("vcpus", json!(0), "0 vCPUs"),
            (
                "secrets",
                json!({"family": "0".repeat(32), "authority": "", "names": ["A@b"], "bundles": []}),
                "secrets",
            ),
            ("memory_mib", json!(u64::MAX), "no machine"),
            ("network", json!("\x1b[2J".repeat(9999)), "unknown variant"),
            ("later", json!(" ".repeat(MAX_LEN)), "longer than 1 MiB"),
        ] {
            let error = read_with(field, value).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
            assert!(error.len() < 2000 && !error.contains(char::is_control), "{error:?}");
        }
    }
}
