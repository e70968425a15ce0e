//! What a restored clone in a jail can still do.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;

use calve_tests::command::{after_shell, wrapped};
use calve_tests::inject;
use calve_tests::prelude::*;
use calve_tests::scratch::names_in;
use calve_tests::workspace::Workspace;
use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};

const NO_FD: u64 = u64::MAX;

fn snapshot(scratch: &Scratch) -> Result<Snapshot> {
    scratch.save(&mut scratch.boot_probe(2, 32)?)
}

#[test]
fn every_thread_of_a_clone_is_confined() -> Result<()> {
    require!(Kvm, Root);
    let scratch = Scratch::new()?;
    let jail = scratch.jail();
    let inside = jail.link_snapshot(&snapshot(&scratch)?)?;
    // The launcher has groups and capabilities that an exec would pass on.
    let launcher = ["setpriv", "--groups=4,5", "--inh-caps=+chown", "--ambient-caps=+chown"];
    let mut vm = jail.start_from(wrapped(&launcher, &jail.command()))?;
    vm.load(&inside)?;
    vm.ask("ping")?;

    let (vmm, test) = (Process::of(vm.pid()), Process::of(std::process::id()));
    for name in ["vcpu0", "vcpu1", "events"] {
        vmm.thread(name)?;
    }
    let filters = |process: &Process| anyhow::Ok(process.status("Seccomp_filters")?.parse::<u8>()?);
    for thread in vmm.threads()? {
        let name = thread.status("Name")?;
        assert_eq!(thread.status("Uid")?, format!("{0} {0} {0} {0}", jail.uid), "{name}");
        assert_eq!(thread.status("Gid")?, format!("{0} {0} {0} {0}", jail.gid), "{name}");
        assert_eq!(thread.status("Groups")?, "", "{name}");
        for set in ["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"] {
            assert_eq!(thread.status(set)?, "0000000000000000", "{set} of {name}");
        }
        assert_eq!(thread.status("NoNewPrivs")?, "1", "{name}");
        assert!(filters(&thread)? > filters(&test)?, "{name} has no filter of its own");
        assert_ne!(thread.namespace("mnt")?, test.namespace("mnt")?, "{name}");
        for directory in ["root", "cwd"] {
            assert_eq!(thread.path(directory).metadata()?.ino(), jail.root().metadata()?.ino());
        }
        assert_eq!(thread.read("mountinfo")?.lines().count(), 1, "{name} sees other mounts");
    }
    assert_eq!(names_in(vmm.path("root"))?, ["calve.pid", "memory", "run", "state"]);
    Ok(())
}

#[test]
fn a_clone_inherits_no_fd_or_environment() -> Result<()> {
    require!(Kvm, Root);
    let scratch = Scratch::new()?;
    let (jail, secret) = (scratch.jail(), scratch.file("secret", "")?);
    let inside = jail.link_snapshot(&snapshot(&scratch)?)?;
    let leaks = format!("export SECRET=1 && exec 3<{secret:?} 9<{secret:?}");
    let mut vm = jail.start_from(after_shell(&leaks, &jail.command()))?;
    vm.load(&inside)?;

    let vmm = Process::of(vm.pid());
    assert_eq!(vmm.read("environ")?, "");
    for closed in [secret, "/dev/kvm".into(), "/dev/net/tun".into()] {
        assert!(!vmm.fds()?.contains(&closed), "{closed:?}");
    }
    for number in names_in(vmm.path("fd"))? {
        let is_directory = vmm.path("fd").join(&number).is_dir();
        assert!(!is_directory, "fd {number} is a directory, and so a way out");
    }
    Ok(())
}

#[test]
fn the_api_reaches_no_file_outside_the_jail() -> Result<()> {
    require!(Kvm, Root);
    let scratch = Scratch::new()?;
    let (jail, kernel) = (scratch.jail(), scratch.file("kernel", calve_probe::ELF)?);
    let mut vm = jail.start()?;
    std::os::unix::fs::symlink(&kernel, jail.root().join("link"))?;
    for path in [json!(kernel), json!("../../../../kernel"), json!("link")] {
        let fault = vm.refusal("PUT", "/boot-source", json!({"kernel_image_path": path}))?;
        assert_mentions(&fault, &["No such file"]);
    }
    Ok(())
}

#[test]
fn a_forbidden_system_call_on_any_thread_kills_the_clone() -> Result<()> {
    require!(Kvm, Root);
    let scratch = Scratch::new()?;
    let snapshot = snapshot(&scratch)?;
    let (executable, urgent) = ((libc::PROT_READ | libc::PROT_EXEC) as u64, libc::MSG_OOB as u64);
    let [unix, inet, stream, datagram] =
        [libc::AF_UNIX, libc::AF_INET, libc::SOCK_STREAM, libc::SOCK_DGRAM]
            .map(|constant| constant as u64);
    // Each would be harmless if the filter let it through.
    let forbidden = [
        (libc::SYS_socket, [inet, stream, 0, 0]),
        (libc::SYS_socket, [unix, datagram, 0, 0]),
        (libc::SYS_sendto, [NO_FD, 0, 0, urgent]),
        (libc::SYS_sendmsg, [NO_FD, 0, urgent, 0]),
        (libc::SYS_execve, [0; 4]),
        (libc::SYS_ioctl, [0, libc::FIONREAD, 0, 0]),
        (libc::SYS_fcntl, [NO_FD, libc::F_SETOWN as u64, 0, 0]),
        (libc::SYS_mmap, [0, 0, executable, 0]),
        (libc::SYS_mprotect, [0, 0, executable, 0]),
        (libc::SYS_clone, [libc::CLONE_SIGHAND as u64, 0, 0, 0]),
        (libc::SYS_tgkill, [0; 4]),
        (libc::SYS_rt_sigaction, [libc::SIGSYS as u64, 0, 0, 0]),
    ];
    let names = [None, Some("vcpu0"), Some("events")];
    for (name, forbidden) in names.into_iter().zip(forbidden.chunks(4)) {
        let inject = |call, arguments| {
            let mut vm = scratch.jail().restore(&snapshot)?;
            vm.ask("ping")?;
            let vmm = Process::of(vm.pid());
            let thread = name.map(|name| vmm.thread(name)).transpose()?;
            inject::system_call(&thread.unwrap_or(vmm), call, arguments)?;
            anyhow::Ok((vm.wait(TIMEOUT)?.code(), vm.stderr()?))
        };
        // An allowed call shows that it is the filter that kills, and not the injection.
        assert_eq!(inject(libc::SYS_exit_group, [42, 0, 0, 0])?.0, Some(42));
        for &(call, arguments) in forbidden {
            let (status, message) = inject(call, arguments)?;
            assert_eq!(status, Some(148), "call {call} on {name:?}");
            assert_mentions(&message, &[&format!("system call {call}")]);
        }
    }
    Ok(())
}

#[test]
fn a_vmm_outside_a_jail_has_the_filter_too() -> Result<()> {
    require!(Kvm);
    let scratch = Scratch::new()?;
    let mut vm = scratch.boot_probe(1, 32)?;
    inject::system_call(&Process::of(vm.pid()), libc::SYS_execve, [0; 4])?;
    assert_eq!(vm.wait(TIMEOUT)?.code(), Some(148));
    Ok(())
}

#[test]
fn a_sandboxs_vmm_can_name_no_file_or_socket_even_without_a_jail() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_snapshot()?;
    for (call, arguments) in [
        (libc::SYS_openat, [0; 4]),
        (libc::SYS_socket, [libc::AF_UNIX as u64, libc::SOCK_STREAM as u64, 0, 0]),
        (libc::SYS_ioctl, [NO_FD, libc::TUNSETIFF, 0, 0]),
    ] {
        let name = workspace.sh("calve clone snap -d --no-jail")?;
        let vmm = Process::of(workspace.pid(&name, "pid")?);
        assert!(!vmm.fds()?.contains(&"/dev/kvm".into()));
        inject::system_call(&vmm, call, arguments)?;
        let reason = json!(format!("seccomp forbids system call {call}"));
        eventually("it has stopped", || {
            Ok(workspace.ps()?.iter().any(|info| info["reason"] == reason))
        })?;
    }
    Ok(())
}

#[test]
fn a_sandboxs_filter_allows_for_a_root_disk_and_a_tap() -> Result<()> {
    require!(Kvm, Root);
    // Only Linux is given a disk, so the probe claims a release and a configuration.
    let (workspace, mut image, release) = (Workspace::new()?, calve_probe::bzimage(), "6.12.0-pvm");
    image[0x20e..0x210].copy_from_slice(&0x100_u16.to_le_bytes());
    image[0x300..][..release.len()].copy_from_slice(release.as_bytes());
    workspace.scratch.file("linux", image)?;
    let options = include_str!("../../resources/kernel/x86_64.config");
    workspace.scratch.file(&format!("config-{release}"), options)?;
    // Linux finds its devices through ACPI, but the probe has to be told where they are.
    let answers = workspace.sh("mkdir root
        devices=$(echo virtio_mmio.device=4K@0xc000{1000:6,2000:7,3000:8})
        calve run -d --name $TAG --kernel linux --rootfs root --mem 32M --net tap \
            --append \"$devices\" >&2
        for command in 'block-write 0 1048576 65536 8 7' 'block-discard 0 65536' \
            'block-zero 65536 65536 0' block-flush 'net-send 3 100 1'; do
            calve exec $TAG -- $command
        done
        calve snapshot $TAG -o snap >&2
        calve clone snap -- block-verify 131072 524288 65536 8 7")?;
    assert_eq!(answers.lines().filter(|&line| line != "started").collect::<Vec<_>>(), ["= 0"; 6]);
    Ok(())
}

#[test]
fn the_filter_allows_for_glibcs_tunables_and_for_a_stop() -> Result<()> {
    require!(Kvm);
    let (scratch, mut command) = (Scratch::new()?, calve());
    let tunables = "glibc.mem.decorate_maps=1:glibc.malloc.hugetlb=1:glibc.pthread.stack_hugetlb=0";
    command.env("GLIBC_TUNABLES", tunables);
    let mut vm = scratch.vmm_from(command)?;
    vm.boot(scratch.probe_kernel()?, 2, 32)?;
    let vmm = Process::of(vm.pid());
    vmm.signal(Signal::STOP)?;
    eventually("it has stopped", || Ok(vmm.status("State")?.starts_with('T')))?;
    vmm.signal(Signal::CONT)?;
    assert_eq!(vm.ask("ping")?, 1);
    Ok(())
}

#[test]
fn running_out_of_memory_ends_a_vmm_with_that_cause_and_not_by_its_filter() -> Result<()> {
    require!(Kvm);
    let (scratch, mut command) = (Scratch::new()?, calve());
    command.env("RUST_BACKTRACE", "1").args(["--http-api-max-payload-size", "1000000000"]);
    let mut vm = scratch.vmm_from(command)?;
    vm.get("/")?;
    let size = Process::of(vm.pid()).kib("VmSize")? << 10;
    for (resource, limit) in [(Resource::Core, 0), (Resource::As, size + (1 << 20))] {
        let limit = Rlimit { current: Some(limit), maximum: Some(limit) };
        prlimit(Pid::from_raw(vm.pid() as i32), resource, limit)?;
    }
    assert!(vm.put("/mmds", json!("a".repeat(2 << 20))).is_err());
    assert_eq!(vm.wait(TIMEOUT)?.signal(), Some(libc::SIGABRT), "{}", vm.stderr()?);
    assert_mentions(&vm.stderr()?, &["memory allocation"]);
    Ok(())
}

#[test]
fn a_snapshot_removes_the_directory_that_a_killed_one_left_in_its_place() -> Result<()> {
    require!(Kvm);
    let scratch = Scratch::new()?;
    let mut vm = scratch.boot_probe(1, 32)?;
    // The tag is the CRC-32 of `state`.
    let (directory, leftover) = (scratch.directory("out")?, "out/.calve-partial-a393d2fb");
    scratch.directory(leftover)?;
    scratch.file(&format!("{leftover}/memory"), "half")?;
    vm.snapshot(&Snapshot::in_directory(&directory))?;
    assert_eq!(names_in(directory)?, ["memory", "state"]);
    Ok(())
}
