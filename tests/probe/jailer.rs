//! `calve-jailer`: its layout, flags and refusals.

use std::os::unix::fs::{MetadataExt, chown, symlink};
use std::os::unix::process::CommandExt;
use std::process::Command;

use calve_tests::command::{Running, after_shell, as_nobody, wrapped};
use calve_tests::jail::Jail;
use calve_tests::mounts::with_own_mounts;
use calve_tests::prelude::*;
use calve_tests::scratch::{names_in, set_mode};
use rustix::mount::MountFlags;
use rustix::process::Signal;

const NOBODY: Option<u32> = Some(65534);

fn refusal(jail: &Jail) -> Result<String> {
    Ok(jail.command().exits_with(1)?.stderr)
}

#[test]
fn a_jailed_vmm_boots_and_snapshots_by_paths_in_its_root() -> Result<()> {
    require!(Kvm, Root);
    let scratch = Scratch::new()?;
    let jail = scratch.jail();
    let mut vm = jail.start()?;
    assert_eq!(jail.reported_pid()?, vm.pid());
    assert_eq!(vm.get("/")?["id"], *jail.id);
    vm.boot(jail.link(&scratch.probe_kernel()?)?, 1, 32)?;
    for directory in ["/", "."] {
        vm.ask("ping")?;
        vm.snapshot(&Snapshot::in_directory(directory))?;
    }
    let snapshot = Snapshot::in_directory(jail.root());
    assert_eq!(snapshot.memory.metadata()?.uid(), jail.uid);
    assert_eq!(scratch.jail().restore(&snapshot)?.ask("ping")?, 3);
    Ok(())
}

/// Kata asks for uid 0, and gives the jail files and a tap that only root may use.
#[test]
fn a_jail_for_root_has_roots_files_and_taps_and_neither_its_uid_nor_its_capabilities() -> Result<()>
{
    require!(Kvm, Root);
    let (scratch, namespace) = (Scratch::new()?, calve_harness::Namespace::new()?);
    for (name, owner) in [("own", 0), ("other", 54321)] {
        let line = format!("tuntap add {name} mode tap user {owner} group {owner}");
        namespace.enter(|| Command::new("ip").args(line.split(' ')).exits_with(0))?;
    }
    let mut jail = scratch.jail().with(["--daemonize", "--netns"]).with([namespace.path()]);
    (jail.uid, jail.gid) = (0, 0);
    let config = json!({
        "boot-source": {"kernel_image_path": jail.link(&scratch.probe_kernel()?)?},
        "machine-config": {"vcpu_count": 1, "mem_size_mib": 32},
        "drives": [{"drive_id": "pool", "path_on_host": "/pool", "is_root_device": false}],
        "network-interfaces": [{"iface_id": "eth0", "host_dev_name": "own"}],
        "vsock": {"guest_cid": 3, "uds_path": "/kata.hvsock"},
    });
    for (name, content) in
        [("config", config.to_string()), ("pool", "".into()), ("disk", "".into())]
    {
        fs::write(jail.root().join(name), content)?;
        set_mode(jail.root().join(name), 0o600)?;
    }
    let mut vm = Vm::spawn(jail.command().args(["--config-file", "/config"]), jail.socket())?;
    let vmm = jail.adopt(&mut vm)?;
    vm.patch("/drives/pool", json!({"drive_id": "pool", "path_on_host": "/disk"}))?;
    assert_eq!(vm.get("/")?["state"], "Running");
    for thread in vmm.threads()? {
        for field in ["Uid", "Gid"] {
            let ids = thread.status(field)?;
            assert_eq!(
                Vec::from_iter(ids.split_whitespace()),
                [&["1879048192"; 3][..], &["0"]].concat()
            );
        }
        for field in ["CapEff", "CapPrm", "CapBnd"] {
            assert_eq!(thread.status(field)?, "0".repeat(16));
        }
    }
    let taps = namespace.enter(|| Command::new("ip").args(["-details", "link"]).exits_with(0))?;
    assert_mentions(&taps.stdout, &["user 54321 group 54321", "user 1879048192 group 1879048192"]);
    Ok(())
}

#[test]
fn the_layout_follows_the_name_of_the_exec_file() -> Result<()> {
    require!(Kvm, Root);
    let scratch = Scratch::new()?;
    let mut jail = scratch.jail();
    jail.exec_file = scratch.path("firecracker");
    symlink(binary("calve"), &jail.exec_file)?;
    let vm = jail.start()?;
    let pid_file = jail.base.join("firecracker").join(&jail.id).join("root/firecracker.pid");
    assert_eq!(fs::read_to_string(pid_file)?, vm.pid().to_string());
    Ok(())
}

#[test]
fn a_nodev_noexec_file_system_and_umask_077_do_no_harm() -> Result<()> {
    require!(Kvm, Root);
    let scratch = Scratch::new()?;
    with_own_mounts(|mounts| {
        let flags = MountFlags::NODEV | MountFlags::NOEXEC | MountFlags::NOSUID;
        mounts.tmpfs(&scratch.directory("jails")?, 16, flags)?;
        let jail = scratch.jail();
        let mut vm = jail.start_from(after_shell("umask 077", &jail.command()))?;
        vm.boot(jail.link(&scratch.file("jails/kernel", calve_probe::ELF)?)?, 1, 32)?;
        vm.snapshot(&Snapshot::in_directory("/"))?;
        assert_eq!(scratch.jail().restore(&Snapshot::in_directory(jail.root()))?.ask("ping")?, 1);
        Ok(())
    })
}

#[test]
fn the_reported_pid_is_the_vmms_even_if_the_launcher_leads_its_group() -> Result<()> {
    require!(Kvm, Root);
    let (scratch, test) = (Scratch::new()?, Process::of(std::process::id()));
    for flags in [&["--daemonize"][..], &["--new-pid-ns"], &["--daemonize", "--new-pid-ns"]] {
        let jail = scratch.jail().with(flags);
        let mut vm = Vm::spawn(jail.command().process_group(0), jail.socket())?;
        let vmm = jail.adopt(&mut vm)?;
        assert_eq!(vm.get("/")?["id"], *jail.id);
        let peer = rustix::net::sockopt::socket_peercred(vm.connection()?.stream())?;
        assert_eq!(peer.pid.as_raw_pid() as u32, vmm.pid(), "{flags:?}");
        vm.put("/boot-source", json!({"kernel_image_path": jail.link(&scratch.probe_kernel()?)?}))?;
        vm.start().and_then(|()| vm.pause())?;

        let has_own_pids = vmm.namespace("pid")? != test.namespace("pid")?;
        assert_eq!(has_own_pids, flags.contains(&"--new-pid-ns"));
        let has_own_session = vmm.status("NSsid")? == vmm.status("NSpid")?;
        let has_no_output = fs::read_link(vmm.path("fd/1"))?.ends_with("dev/null");
        assert_eq!([has_own_session, has_no_output], [flags.contains(&"--daemonize"); 2]);

        vmm.signal(Signal::TERM)?;
        vmm.await_end()?;
        assert!(vm.get("/").is_err(), "something still serves the API after {flags:?}");
    }
    Ok(())
}

#[test]
fn the_pid_file_is_written_before_the_api_answers_even_by_a_slow_jailer() -> Result<()> {
    require!(Kvm, Root);
    let scratch = Scratch::new()?;
    let jail = scratch.jail().with(["--new-pid-ns"]);
    let slowly = ["strace", "-o", "/dev/null", "-e", "inject=write:delay_enter=300ms"];
    let mut vm = jail.start_from(wrapped(&slowly, &jail.command()))?;
    let reported = jail.reported_pid();
    let peer = rustix::net::sockopt::socket_peercred(vm.connection()?.stream())?;
    let vmm = Process::adopt(peer.pid.as_raw_pid() as u32)?;
    assert_eq!(reported?, vmm.pid());
    Ok(())
}

/// A launcher that is told of success would wait for a socket that never comes.
#[test]
fn a_jailer_that_forks_reports_a_vmm_that_cannot_listen() -> Result<()> {
    require!(Kvm, Root);
    let scratch = Scratch::new()?;
    for flag in ["--daemonize", "--new-pid-ns"] {
        let mut command = scratch.jail().with([flag]).command();
        let outcome = command.args(["--api-sock", &"s".repeat(108)]).exits_with(1)?;
        assert_mentions(&outcome.stderr, &["107"]);
    }
    Ok(())
}

#[test]
fn a_jailer_that_forks_reports_a_bad_config_file_once() -> Result<()> {
    require!(Kvm, Root);
    let scratch = Scratch::new()?;
    let config = scratch.file("vm.json", r#"{"boot-source": {"kernel_image_path": "/absent"}}"#)?;
    for flag in ["--daemonize", "--new-pid-ns"] {
        let jail = scratch.jail().with([flag]);
        let outcome =
            jail.command().arg("--config-file").arg(jail.link(&config)?).exits_with(152)?;
        assert_eq!(outcome.stderr.matches("/absent").count(), 1, "{outcome:?}");
    }
    Ok(())
}

#[test]
fn a_daemon_boots_from_a_file_and_writes_its_log_and_metrics_in_the_jail() -> Result<()> {
    require!(Kvm, Root);
    let scratch = Scratch::new()?;
    let jail = scratch.jail().with(["--daemonize"]);
    let config = json!({
        "boot-source": {"kernel_image_path": jail.link(&scratch.probe_kernel()?)?},
        "metrics": {"metrics_path": "/metrics"},
    });
    let mut command = jail.command();
    command.args(["--log-path", "/log", "--config-file"]);
    command.arg(jail.link(&scratch.file("vm.json", config.to_string())?)?);
    let mut vm = Vm::spawn(&mut command, jail.socket())?;
    let _vmm = jail.adopt(&mut vm)?;
    let line = crate::metrics::flush(&mut vm, &jail.root().join("metrics"))?;
    assert!(line["api_server"]["process_startup_time_us"].as_u64() > Some(0));
    assert_mentions(&fs::read_to_string(jail.root().join("log"))?, &[&jail.id, "PUT /actions"]);
    Ok(())
}

#[test]
fn the_vmm_joins_the_network_namespace_that_it_is_given() -> Result<()> {
    require!(Kvm, Root);
    let (scratch, test) = (Scratch::new()?, Process::of(std::process::id()));
    let holder =
        Running::start(&mut wrapped(&["unshare", "--net"], Command::new("sleep").arg("600")))?;
    let network = Process::of(holder.pid());
    eventually("it has left ours", || Ok(network.namespace("net")? != test.namespace("net")?))?;
    let vm = scratch.jail().with(["--netns".into(), network.path("ns/net")]).start()?;
    assert_eq!(Process::of(vm.pid()).namespace("net")?, network.namespace("net")?);
    Ok(())
}

#[test]
fn resource_limits_hold_and_a_snapshot_that_meets_one_fails_cleanly() -> Result<()> {
    require!(Kvm, Root);
    let scratch = Scratch::new()?;
    let limits = ["--resource-limit", "no-file=100", "--resource-limit", "fsize=1000000"];
    let snapshot = scratch.save(&mut scratch.boot_probe(1, 32)?)?;
    let mut vm = scratch.jail().with(limits).restore(&snapshot)?;
    let vmm = Process::of(vm.pid());
    assert_eq!(vmm.row("limits", "Max open files")?, "100 100 files");
    assert_eq!(vmm.row("limits", "Max file size")?, "1000000 1000000 bytes");
    vm.pause()?;
    let fault = vm.refusal("PUT", "/snapshot/create", Snapshot::in_directory("/").create_body())?;
    assert_mentions(&fault, &["too large"]);
    vm.resume()?;
    assert_eq!(vm.ask("ping")?, 1);
    Ok(())
}

#[test]
fn bad_flags_are_refused_before_anything_is_made() -> Result<()> {
    let scratch = Scratch::new()?;
    for flags in [
        ["--uid", "4294967295"],
        ["--uid", "4294967296"],
        ["--gid", "-1"],
        ["--id", "../up"],
        ["--id", ""],
        ["--cgroup", "../pids.max=1"],
        ["--cgroup-version", "3"],
        ["--parent-cgroup", "../up"],
        ["--resource-limit", "stack=1"],
        ["--nonsense", "1"],
    ] {
        assert_mentions(&refusal(&scratch.jail().with(flags))?, &[flags[0]]);
    }
    assert_eq!(names_in(scratch.path(""))?, [""; 0]);
    Ok(())
}

#[test]
fn a_path_that_another_user_could_replace_is_refused() -> Result<()> {
    require!(Root);
    let scratch = Scratch::new()?;
    set_mode(scratch.directory("open")?, 0o777)?;
    chown(scratch.directory("theirs")?, NOBODY, None)?;
    chown(scratch.directory("group")?, None, NOBODY)?;
    set_mode(scratch.path("group"), 0o775)?;
    symlink("theirs", scratch.path("link"))?;
    for (base, culprit) in
        [("open", "open"), ("theirs/jails", "theirs"), ("group", "group"), ("link", "theirs")]
    {
        let mut jail = scratch.jail();
        jail.base = scratch.path(base);
        assert_mentions(&refusal(&jail)?, &["another user", &format!("{culprit}\"")]);
    }
    Ok(())
}

#[test]
fn links_that_an_earlier_vmm_left_are_not_followed() -> Result<()> {
    require!(Kvm, Root);
    let scratch = Scratch::new()?;
    let (jail, precious) = (scratch.jail(), scratch.file("precious", "kept")?);
    fs::create_dir_all(jail.root())?;
    symlink(&precious, jail.root().join("calve.pid"))?;
    let vm = jail.start()?;
    assert_eq!((jail.reported_pid()?, &*fs::read_to_string(precious)?), (vm.pid(), "kept"));

    let (jail, elsewhere) = (scratch.jail(), scratch.directory("elsewhere")?);
    fs::create_dir_all(jail.root().with_file_name(""))?;
    symlink(&elsewhere, jail.root())?;
    assert_mentions(&refusal(&jail)?, &["root"]);
    assert_eq!(elsewhere.metadata()?.uid(), 0);
    Ok(())
}

#[test]
fn only_a_calve_that_no_other_user_can_change_is_run() -> Result<()> {
    require!(Root);
    let scratch = Scratch::new()?;
    let mut jail = scratch.jail();
    jail.exec_file = "/bin/true".into();
    assert_mentions(&refusal(&jail)?, &["is not calve"]);
    jail.exec_file = scratch.install("calve")?;
    for (mode, owner) in [(0o757, Some(0)), (0o755, NOBODY)] {
        chown(&jail.exec_file, owner, None)?;
        set_mode(&jail.exec_file, mode)?;
        assert_mentions(&refusal(&jail)?, &["another user"]);
    }
    Ok(())
}

#[test]
fn an_ordinary_user_is_told_that_it_needs_root() -> Result<()> {
    require!(Root);
    let scratch = Scratch::new()?;
    let mut command = Command::new(scratch.install("calve-jailer")?);
    command.args(scratch.jail().command().get_args());
    assert_mentions(&as_nobody(&command).exits_with(1)?.stderr, &["root", "sudo"]);
    Ok(())
}

#[test]
fn the_jail_has_a_run_directory_that_is_the_vmms() -> Result<()> {
    require!(Kvm, Root);
    let scratch = Scratch::new()?;
    let jail = scratch.jail();
    let mut vm = jail.start()?;
    vm.put("/vsock", json!({"guest_cid": 3, "uds_path": "/run/vsock"}))?;
    assert!(jail.root().join("run/vsock").exists());
    Ok(())
}
