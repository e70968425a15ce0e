//! `calve doctor`

use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;
use calve_jailer::cgroup::{Parents, Shortfall, parent_from_env};
use calve_sandbox::Home;
use calve_vm::Host;

use super::try_jail::JailKind;
use crate::process::OWN_PROGRAM;
use crate::status;

enum Finding {
    Good(String),
    /// calve runs, with this limit and this remedy.
    Limited(String, String),
    /// calve cannot run. The text includes the remedy.
    Fatal(String),
}

use Finding::{Fatal, Good, Limited};

const APPARMOR_PROFILE: &str = include_str!("../../apparmor/calve");
const APPARMOR_PROGRAMS: &str = "/usr/{,local/}bin/calve";

/// Check whether this host can run calve, and say how to fix what is missing
#[derive(clap::Args)]
pub(super) struct Args {
    /// Print the AppArmor profile that lets this copy of calve build jails on Ubuntu
    #[arg(long)]
    apparmor_profile: bool,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    if args.apparmor_profile {
        write!(io::stdout(), "{}", apparmor_profile(&std::env::current_exe()?))?;
        return Ok(status::SUCCESS);
    }
    let linux = Linux { root: Path::new("/") };
    let mut findings = match Host::open() {
        Ok(_) => vec![("KVM", Good("/dev/kvm is usable".into())), ("backend", backend())],
        Err(error) => vec![("KVM", Fatal(error.to_string()))],
    };
    findings.extend([
        ("kernel", guest_kernel()),
        ("namespaces", namespaces(linux)),
        ("cgroups", cgroups()),
        ("Landlock", landlock()),
    ]);
    findings.extend(linux.slowdowns().map(|finding| ("speed", finding)));
    let has_failed = findings.iter().any(|(_, finding)| matches!(finding, Fatal(_)));
    for (topic, finding) in findings {
        match finding {
            Good(fact) => writeln!(io::stdout(), "ok       {topic:11}{fact}"),
            Limited(fact, remedy) => {
                writeln!(io::stdout(), "limited  {topic:11}{fact}\n{:20}{remedy}", "")
            }
            Fatal(fact) => writeln!(io::stdout(), "FAILED   {topic:11}{fact}"),
        }?;
    }
    Ok(if has_failed { status::FAILURE } else { status::SUCCESS })
}

/// AppArmor takes a pattern, in which a byte can be written in octal.
fn apparmor_profile(program: &Path) -> String {
    let escape = |&byte: &u8| match byte {
        b'/' | b'.' | b'-' | b'_' => char::from(byte).to_string(),
        _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    let pattern: String = program.as_os_str().as_encoded_bytes().iter().map(escape).collect();
    APPARMOR_PROFILE.replace(APPARMOR_PROGRAMS, &pattern)
}

fn backend() -> Finding {
    if calve_arch::is_pvm() {
        return Limited(
            "PVM, which is software: `calve demo` runs, but a stock Linux kernel does not".into(),
            "For Linux, use a host with VT-x or AMD-V, or tools/lab/kvm-lab in calve's source."
                .into(),
        );
    }
    Good(calve_arch::hardware_backend().unwrap_or("hardware").into())
}

fn guest_kernel() -> Finding {
    match Home::from_env().and_then(|home| home.program(OWN_PROGRAM).default_kernel()) {
        Ok(path) => Good(format!("guests boot {path:?}")),
        Err(error) => Fatal(error.to_string()),
    }
}

fn namespaces(linux: Linux) -> Finding {
    match JailKind::best() {
        Ok(JailKind::OwnUid) => Good("each jail can have its own uid, root and network".into()),
        Ok(JailKind::UserNamespace) => Limited(
            "jails work through user namespaces, but have your uid on the host unless you have subordinate ids".into(),
            "Run as root for a uid each, and for calve-jailer.".into(),
        ),
        Err(error) => Fatal(format!("no jail can be built: {error}\n{:20}{}", "", linux.jail_remedy())),
    }
}

fn cgroups() -> Finding {
    let parents = Parents::find(parent_from_env().as_deref());
    match parents.shortfall() {
        Some(it) => Limited(it.problem(), format!("To fix that, {}.", Shortfall::REMEDY)),
        None => Good(format!("version {}, with cpu, memory, pids", parents.version() as u8)),
    }
}

fn landlock() -> Finding {
    match calve_jailer::landlock_version() {
        Some(version) => Good(format!("version {version}")),
        None => Limited(
            "not in this kernel, so jails rely on namespaces and seccomp".into(),
            "Use Linux 5.13 or later, with landlock in the `lsm=` boot argument.".into(),
        ),
    }
}

/// The host's kernel, as `/proc` and `/sys` below `root` describe it.
#[derive(Clone, Copy)]
struct Linux<'a> {
    root: &'a Path,
}

impl Linux<'_> {
    fn read(self, path: &str) -> String {
        std::fs::read_to_string(self.root.join(path)).unwrap_or_default().trim().into()
    }

    fn jail_remedy(self) -> &'static str {
        if self.read("proc/sys/kernel/apparmor_restrict_unprivileged_userns") == "1" {
            "AppArmor restricts user namespaces. Run `calve doctor --apparmor-profile | sudo tee \
             /etc/apparmor.d/calve`, and then `sudo apparmor_parser -r /etc/apparmor.d/calve`."
        } else {
            "Run as root, with CAP_SYS_ADMIN in a container; or allow user namespaces, with the \
             sysctl user.max_user_namespaces > 0."
        }
    }

    fn slowdowns(self) -> impl Iterator<Item = Finding> {
        let release = self.read("proc/sys/kernel/osrelease");
        let numbers = release.split(|it: char| !it.is_ascii_digit()).take(3);
        let version: Vec<u32> = numbers.map_while(|number| number.parse().ok()).collect();
        let is_in = |from: &[u32], before: &[u32]| from <= &version[..] && &version[..] < before;

        // In these versions KVM moves a thread of each VM into a cgroup, which waits for RCU.
        let moves_thread = is_in(&[6], &[6, 12, 5])
            && self.read("sys/module/kvm/parameters/nx_huge_pages") != "never";
        let waits = moves_thread && !self.read("proc/self/mounts").contains("favordynmods");
        let cgroup_lock = waits.then(|| {
            Limited(
                "a cgroup lock of this Linux can add tens of milliseconds to each start".into(),
                "Run `sudo mount -o remount,favordynmods /sys/fs/cgroup`, or use Linux 6.12.5 or later."
                    .into(),
            )
        });
        let prefetch = is_in(&[1], &[5, 14]).then(|| {
            Limited(
                "this Linux cannot map a clone's working set ahead of its use".into(),
                "Use Linux 5.14 or later.".into(),
            )
        });
        [cgroup_lock, prefetch].into_iter().flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_files<T>(files: &[(&str, &str)], ask: impl Fn(Linux) -> T) -> T {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, format!("{text}\n")).unwrap();
        }
        ask(Linux { root: root.path() })
    }

    fn remedies(release: &str, other: (&str, &str)) -> String {
        with_files(&[("proc/sys/kernel/osrelease", release), other], |linux| {
            let remedy = |it| if let Limited(_, remedy) = it { remedy } else { String::new() };
            linux.slowdowns().map(remedy).collect()
        })
    }

    #[test]
    fn a_slow_kernel_gets_its_remedy_until_that_is_applied() {
        let mounts = |options| ("proc/self/mounts", options);
        assert!(remedies("6.1.0-31-amd64", mounts("rw")).contains("remount,favordynmods"));
        assert!(remedies("5.10.230", mounts("rw")).contains("5.14"));
        assert_eq!(remedies("6.1.0", mounts("rw,favordynmods")), "");
        assert_eq!(remedies("6.8.0", ("sys/module/kvm/parameters/nx_huge_pages", "never")), "");
        for release in ["5.15.0-130-generic", "6.12.5", "6.14.0-rc1", ""] {
            assert_eq!(remedies(release, mounts("rw")), "", "{release}");
        }
    }

    #[test]
    fn apparmors_restriction_gets_the_profile() {
        let sysctl = "proc/sys/kernel/apparmor_restrict_unprivileged_userns";
        let remedy = |value| with_files(&[(sysctl, value)], |linux| linux.jail_remedy());
        assert!(remedy("1").contains("apparmor_parser") && !remedy("0").contains("AppArmor"));
        let profile = apparmor_profile("/my env/*/calve".as_ref());
        assert!(profile.contains(r"profile calve /my\040env/\052/calve flags="), "{profile}");
    }
}
