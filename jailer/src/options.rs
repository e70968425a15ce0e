//! The command line of `calve-jailer`, which is that of Firecracker's jailer.

use std::ffi::{OsStr, OsString};
use std::path::{Component, Path, PathBuf};

use lexopt::prelude::Long;
use rustix::process::Resource;

use crate::cgroup::{CgroupVersion, Setting};
use crate::error::{Result, UsageError};

/// The help text.
pub const USAGE: &str = "\
Runs calve in a jail. Needs root.

Usage: calve-jailer --id ID --exec-file CALVE --uid UID --gid GID [OPTIONS] [-- CALVE'S FLAGS]

The jail's root is BASE/<name of CALVE>/ID/root. Paths given to calve are relative to it.

Options:
      --chroot-base-dir BASE   Where jails are kept [default: /srv/jailer]
      --netns PATH             Join this network namespace
      --new-pid-ns             Run in a new PID namespace; the jailer returns once it is confined
      --daemonize              Leave the session and the standard streams; the jailer returns too
      --cgroup FILE=VALUE      Set a limit in the jail's own cgroup, such as pids.max=64
      --cgroup-version 1|2     [default: whichever has the controller]
      --parent-cgroup PATH     Where that cgroup goes; with no --cgroup, a cgroup to join
      --resource-limit NAME=N  fsize (bytes) or no-file [default: no-file=2048]
      --help, --version
";

const DEFAULT_OPEN_FILES: u64 = 2048;
/// To the kernel the largest id means "leave it as it is".
const NO_ID: u32 = u32::MAX;

type Parsed<T> = std::result::Result<T, UsageError>;

/// A checked command line.
#[derive(Debug)]
pub struct Options {
    /// The name of this jail, which is also the VMM's id.
    pub id: String,
    /// The flags after `--`.
    pub vmm_args: Vec<OsString>,
    pub(crate) exec_file: PathBuf,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) base: PathBuf,
    pub(crate) netns: Option<PathBuf>,
    pub(crate) new_pid_ns: bool,
    pub(crate) daemonize: bool,
    pub(crate) cgroup_settings: Vec<Setting>,
    pub(crate) cgroup_version: Option<CgroupVersion>,
    pub(crate) parent_cgroup: Option<PathBuf>,
    pub(crate) limits: Vec<(Resource, u64)>,
}

impl Options {
    /// Parses the arguments that follow the program's name.
    pub fn parse(args: &[OsString]) -> Result<Self> {
        Ok(Self::parse_flags(args)?.complete()?)
    }

    fn parse_flags(args: &[OsString]) -> Parsed<Self> {
        let mut parts = args.splitn(2, |arg| arg == "--");
        let mut parser = lexopt::Parser::from_args(parts.next().unwrap_or_default());
        let mut options = Self {
            id: String::new(),
            vmm_args: parts.next().unwrap_or_default().into(),
            exec_file: PathBuf::new(),
            uid: NO_ID,
            gid: NO_ID,
            base: "/srv/jailer".into(),
            netns: None,
            new_pid_ns: false,
            daemonize: false,
            cgroup_settings: Vec::new(),
            cgroup_version: None,
            parent_cgroup: None,
            limits: Vec::new(),
        };
        while let Some(arg) = parser.next()? {
            match arg {
                Long("id") => options.id = parse_id(parser.value()?)?,
                Long("exec-file") => options.exec_file = parser.value()?.into(),
                Long("uid") => options.uid = parse_uid_or_gid("--uid", parser.value()?)?,
                Long("gid") => options.gid = parse_uid_or_gid("--gid", parser.value()?)?,
                Long("chroot-base-dir") => options.base = parser.value()?.into(),
                Long("netns") => options.netns = Some(parser.value()?.into()),
                Long("new-pid-ns") => options.new_pid_ns = true,
                Long("daemonize") => options.daemonize = true,
                Long("cgroup") => options.cgroup_settings.push(parse_setting(parser.value()?)?),
                Long("cgroup-version") => {
                    options.cgroup_version = Some(parse_cgroup_version(parser.value()?)?);
                }
                Long("parent-cgroup") => {
                    options.parent_cgroup = Some(parse_parent_cgroup(parser.value()?)?);
                }
                Long("resource-limit") => options.limits.push(parse_limit(parser.value()?)?),
                other => return Err(other.unexpected().into()),
            }
        }
        Ok(options)
    }

    /// Checks that the required flags were given, and adds the default limit on open files.
    fn complete(mut self) -> Parsed<Self> {
        let required = [
            ("--id", self.id.is_empty()),
            ("--exec-file", self.exec_file.file_name().is_none()),
            ("--uid", self.uid == NO_ID),
            ("--gid", self.gid == NO_ID),
        ];
        for (flag, is_missing) in required {
            if is_missing {
                return Err(UsageError::Missing { flag });
            }
        }
        if !self.limits.iter().any(|(resource, _)| *resource == Resource::Nofile) {
            let ceiling = rustix::process::getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
            self.limits.push((Resource::Nofile, DEFAULT_OPEN_FILES.min(ceiling)));
        }
        Ok(self)
    }

    /// The file name in `--exec-file`. A link is not resolved, because the caller derives the
    /// jail's path from the name that it gave.
    pub(crate) fn exec_name(&self) -> &OsStr {
        self.exec_file.file_name().unwrap_or_default()
    }
}

/// Checks a VMM's id, which becomes part of paths.
pub fn check_id(id: String) -> Result<String> {
    Ok(parse_id(id.into())?)
}

fn parse_id(value: OsString) -> Parsed<String> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
    match value.to_str() {
        Some(id) if (1..=64).contains(&id.len()) && id.bytes().all(is_allowed) => Ok(id.into()),
        _ => invalid("--id", "1 to 64 letters, digits and hyphens", value),
    }
}

fn parse_uid_or_gid(flag: &'static str, value: OsString) -> Parsed<u32> {
    match value.to_str().and_then(|text| text.parse().ok()) {
        Some(id) if id != NO_ID => Ok(id),
        _ => invalid(flag, "0 to 4294967294", value),
    }
}

fn parse_setting(value: OsString) -> Parsed<Setting> {
    match value.to_str().and_then(Setting::parse) {
        Some(setting) => Ok(setting),
        None => invalid("--cgroup", "controller.file=value", value),
    }
}

fn parse_cgroup_version(value: OsString) -> Parsed<CgroupVersion> {
    match value.to_str() {
        Some("1") => Ok(CgroupVersion::V1),
        Some("2") => Ok(CgroupVersion::V2),
        _ => invalid("--cgroup-version", "1 or 2", value),
    }
}

fn parse_parent_cgroup(value: OsString) -> Parsed<PathBuf> {
    if Path::new(&value).components().all(|component| matches!(component, Component::Normal(_))) {
        return Ok(value.into());
    }
    invalid("--parent-cgroup", "a relative path without `..`", value)
}

fn parse_limit(value: OsString) -> Parsed<(Resource, u64)> {
    let (name, number) = value.to_str().and_then(|text| text.split_once('=')).unwrap_or_default();
    match (name, number.parse()) {
        ("fsize", Ok(bytes)) => Ok((Resource::Fsize, bytes)),
        ("no-file", Ok(count)) => Ok((Resource::Nofile, count)),
        _ => invalid("--resource-limit", "fsize=N or no-file=N", value),
    }
}

fn invalid<T>(flag: &'static str, expected: &'static str, value: OsString) -> Parsed<T> {
    Err(UsageError::Invalid { flag, expected, value })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Error;

    const REQUIRED: &str = "--id vm-1 --exec-file /bin/calve --uid 10 --gid 20";

    fn parse(line: &str) -> Result<Options> {
        Options::parse(&line.split(' ').map(OsString::from).collect::<Vec<_>>())
    }

    #[track_caller]
    fn usage_error(line: &str) -> UsageError {
        match parse(line) {
            Err(Error::Usage(error)) => error,
            other => panic!("`{line}` gave {other:?}"),
        }
    }

    #[test]
    fn the_required_flags_are_enough() {
        let options = parse(REQUIRED).unwrap();
        assert_eq!((&*options.id, options.uid, options.gid), ("vm-1", 10, 20));
        assert_eq!(options.exec_name(), "calve");
        assert_eq!(options.base, Path::new("/srv/jailer"));
        assert!(!options.daemonize && !options.new_pid_ns && options.cgroup_settings.is_empty());
        assert!(matches!(options.limits[..], [(Resource::Nofile, 1..=DEFAULT_OPEN_FILES)]));
    }

    #[test]
    fn every_optional_flag_is_read() {
        let flags = "--chroot-base-dir /jails --netns=/net --new-pid-ns --daemonize \
            --cgroup pids.max=9 --cgroup=io.max=8:0=1 --cgroup-version 2 --parent-cgroup a/b \
            --resource-limit fsize=5 --resource-limit no-file=6";
        let options = parse(&format!("{REQUIRED} {flags}")).unwrap();
        assert_eq!(options.base, Path::new("/jails"));
        assert_eq!(options.netns, Some("/net".into()));
        assert!(options.daemonize && options.new_pid_ns);
        let settings = ["pids.max=9", "io.max=8:0=1"].map(|text| Setting::parse(text).unwrap());
        assert_eq!(options.cgroup_settings, settings);
        assert_eq!(options.cgroup_version, Some(CgroupVersion::V2));
        assert_eq!(options.parent_cgroup, Some("a/b".into()));
        assert_eq!(options.limits, [(Resource::Fsize, 5), (Resource::Nofile, 6)]);
    }

    #[test]
    fn all_after_the_first_separator_goes_to_the_vmm() {
        let options = parse(&format!("{REQUIRED} -- --uid 0 -- --daemonize")).unwrap();
        assert_eq!(options.vmm_args, ["--uid", "0", "--", "--daemonize"]);
        assert_eq!((options.uid, options.daemonize), (10, false));
    }

    #[test]
    fn a_missing_flag_is_named() {
        for flag_and_value in ["--id vm-1", "--exec-file /bin/calve", "--uid 10", "--gid 20"] {
            let error = usage_error(&REQUIRED.replace(flag_and_value, "--daemonize"));
            let (flag, _) = flag_and_value.split_once(' ').unwrap();
            assert_eq!(error.to_string(), format!("{flag} is required"));
        }
    }

    #[test]
    fn a_bad_value_is_refused_with_its_flag() {
        let long_id = "a".repeat(65);
        for (flag, values) in [
            ("--id", &["", "../up", "a_b", "é", &long_id][..]),
            ("--uid", &["-1", "4294967295", "4294967296", "nobody"]),
            ("--gid", &["", "4294967295"]),
            ("--cgroup", &["pids.max", "pids.max=", "max=1", ".max=1", "a./../b=1", "../a.b=1"]),
            ("--cgroup-version", &["0", "3", "v2"]),
            ("--parent-cgroup", &["/a", "../a", "a/../.."]),
            ("--resource-limit", &["stack=1", "fsize", "fsize=-1", "no-file=many"]),
        ] {
            for value in values {
                let message = usage_error(&format!("{REQUIRED} {flag}={value}")).to_string();
                assert!(message.starts_with(&format!("{flag} takes ")), "{message}");
                assert!(message.ends_with(&format!(", not {value:?}")), "{message}");
            }
        }
        assert!(check_id("a".repeat(64)).is_ok());
    }

    #[test]
    fn unknown_flags_stray_words_and_missing_values_are_refused() {
        for extra in ["--nonsense", "stray", "--netns", "--daemonize=yes"] {
            assert!(matches!(usage_error(&format!("{REQUIRED} {extra}")), UsageError::Syntax(_)));
        }
    }
}
