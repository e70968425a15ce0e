//! Limits under a real systemd, which runs as the init of namespaces of its own.

use std::process::Stdio;

use calve_tests::cgroup::Cgroup;
use calve_tests::command::Running;
use calve_tests::mounts::with_own_mounts;
use calve_tests::prelude::*;
use calve_tests::workspace::{NOBODY, Workspace};

/// Boots systemd with no units but its bus and a manager for the user.
const BOOT: &str = r#"
mount -t tmpfs tmpfs /run
umount /sys/fs/cgroup; mount -t cgroup2 cgroup /sys/fs/cgroup
mkdir -p /run/units/service.d /run/user/65534; chown 65534 /run/user/65534; cd /run/units
printf '[Unit]\nDefaultDependencies=no\n' >service.d/alone.conf
printf '[Unit]\nWants=dbus.service\n' >test.target
printf '[Unit]\nDefaultDependencies=no\n[Socket]\nListenStream=/run/dbus/system_bus_socket' >dbus.socket
printf '[Unit]\nRequires=dbus.socket\n[Service]
ExecStart=/usr/bin/dbus-daemon --system --address=systemd: --nofork --nopidfile' >dbus.service
printf '[Service]\nUser=%%i\nType=notify\nDelegate=yes\nTimeoutSec=0
Environment=XDG_RUNTIME_DIR=/run/user/%%i SYSTEMD_GENERATOR_PATH= SYSTEMD_ENVIRONMENT_GENERATOR_PATH=
ExecStart=/lib/systemd/systemd --user --unit=basic.target' >user@.service
export container=test SYSTEMD_UNIT_PATH=/run/units:/run/systemd/transient
export SYSTEMD_GENERATOR_PATH= SYSTEMD_ENVIRONMENT_GENERATOR_PATH=
exec /lib/systemd/systemd --system --unit=test.target --log-target=null --show-status=no
"#;

/// Prints a clone's cgroup and its limits.
const SHOW_LIMITS: &str = r#"
export CALVE_HOME=$PWD/home-$UID
name=$(calve clone snap -d)
pid=$(calve ps --json | grep -o '"pid":[0-9]*' | cut -d: -f2)
cgroup=$(cut -d: -f3 /proc/$pid/cgroup)
echo ${cgroup%/calve-$name-*} $(cd /sys/fs/cgroup$cgroup; cat memory.max memory.swap.max cpu.max pids.max)
calve rm $name --wait
test ! -e /sys/fs/cgroup$cgroup
"#;

#[test]
fn limits_hold_and_only_delegated_cgroups_are_written_to() -> Result<()> {
    require!(Lab);
    let (workspace, cgroup) = (Workspace::with_snapshot()?.for_nobody()?, Cgroup::new()?);
    workspace.scratch.file("boot", BOOT)?;
    workspace.scratch.file("show", SHOW_LIMITS)?;
    let root = Workspace::new()?;
    with_own_mounts(|mounts| {
        mounts.set_kvm_mode(&root.scratch, 0o666)?;
        let (directory, scratch_path) = (cgroup.directory.display(), workspace.scratch.path(""));
        root.sh(&format!(
            "echo +cpu +memory +pids >{directory}/../cgroup.subtree_control; chmod -R a+rX {scratch_path:?}"
        ))?;
        let mut boot = workspace.command("unshare");
        boot.args(["--pid", "--mount-proc", "--kill-child", "sh", "-ec"]);
        boot.arg(format!("echo 0 >{directory}/cgroup.procs; exec unshare --cgroup sh -e boot"));
        let unshare = Running::start(boot.stdout(Stdio::null()).stderr(Stdio::null()))?;
        let inside = |script: &str| {
            root.sh(&format!(
                "nsenter --all --target $(cat /proc/{0}/task/{0}/children) bash -ec \"$(cat <<'END'\n\
                cd {scratch_path:?}; PATH=$PWD/bin:$PATH\n{script}\nEND\n)\"",
                unshare.pid()
            ))
        };
        eventually("systemd is up", || {
            Ok(inside("busctl status org.freedesktop.systemd1").is_ok())
        })?;

        let run = "systemd-run --quiet --pipe --wait --same-dir --setenv PATH";
        let as_user = format!("{run} --uid {NOBODY}");
        let in_manager =
            format!("{as_user} --setenv XDG_RUNTIME_DIR=/run/user/{NOBODY} {run} --user");
        let manager = format!("/system.slice/system-user.slice/user@{NOBODY}.service");
        inside(&format!(
            "systemctl start user@{NOBODY}
            for unit in 'roots' 'nobodys --uid {NOBODY}'; do
                systemd-run --quiet --service-type exec -p Delegate=yes --unit $unit sleep infinity
            done"
        ))?;
        let chosen = |unit| format!("--setenv CALVE_CGROUP=/system.slice/{unit}.service");
        for (start, parent) in [
            (run.into(), "/system.slice/calve-sandboxes.service".into()),
            (format!("{run} -p Delegate=yes --unit a"), "/system.slice/a.service".into()),
            (format!("{as_user} -p Delegate=yes --unit b"), "/system.slice/b.service".into()),
            (format!("{run} {}", chosen("roots")), "/system.slice/roots.service".into()),
            (format!("{as_user} {}", chosen("nobodys")), "/system.slice/nobodys.service".into()),
            (in_manager.clone(), format!("{manager}/app.slice/calve-sandboxes.service")),
            (
                format!("{in_manager} systemd-run --quiet --user --scope -p Delegate=yes --unit c"),
                format!("{manager}/app.slice/c.scope"),
            ),
        ] {
            let shown = inside(&format!("{start} bash -e show"))?;
            assert_eq!(shown, format!("{parent} {} 0 200000 100000 33", 162 << 20), "{start}");
        }
        Ok(())
    })
}
