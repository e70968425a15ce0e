//! The confinement and the end of a sandbox's network process. No test here sends a packet.

use calve_tests::inject;
use calve_tests::prelude::*;
use calve_tests::scratch::names_in;
use calve_tests::workspace::Workspace;

fn start(workspace: &Workspace, name: &str) -> Result<Process> {
    workspace.sh(&format!("calve run -d --name {name} --kernel probe --mem 32M --net user"))?;
    let process = Process::of(workspace.pid(name, "supervisor_pid")?).child("calve-net")?;
    eventually("it has its filter", || Ok(process.status("Seccomp")? == "2"))?;
    process.await_idle().map(|()| process)
}

#[test]
fn it_has_no_files_or_rights_and_shares_the_sandboxs_limits() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_probe()?;
    let network = start(&workspace, &workspace.tag)?;
    let vmm = Process::of(workspace.pid(&workspace.tag, "pid")?);
    assert_eq!(network.read("cgroup")?, vmm.read("cgroup")?);
    assert_ne!(network.namespace("mnt")?, vmm.namespace("mnt")?);
    assert!(!network.status("Uid")?.split(' ').any(|uid| uid == "0"));
    for set in ["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"] {
        assert_eq!(network.status(set)?, "0000000000000000", "{set}");
    }
    assert_eq!(names_in(network.path("root"))?, [""; 0]);
    for target in network.fds()?.iter().filter(|target| target.is_absolute()) {
        let is_expected = ["/dev/null", "/etc", "/run"].iter().any(|it| target.starts_with(it));
        assert!(is_expected && !target.is_dir(), "it holds {target:?}");
    }
    workspace.sh("calve rm $TAG")?;
    workspace.await_no_trace()
}

#[test]
fn a_forbidden_call_ends_it_and_the_sandbox_says_so_and_runs_on() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_probe()?;
    let socket = |family, kind| (libc::SYS_socket, [family as u64, kind as u64, 0, 0]);
    for (call, arguments) in [
        (libc::SYS_execve, [0; 4]),
        (libc::SYS_listen, [u64::MAX, 0, 0, 0]),
        (libc::SYS_clone, [0; 4]),
        socket(libc::AF_UNIX, libc::SOCK_STREAM),
        socket(libc::AF_INET, libc::SOCK_RAW),
    ] {
        inject::system_call(&start(&workspace, "a")?, call, arguments)?;
        let log = || workspace.sh("calve logs --console a");
        eventually("it is reported", || Ok(log()?.contains("network process has ended")))?;
        assert_mentions(&log()?, &[&format!("system call {call}")]);
        assert_eq!(workspace.sh("calve exec a -- ping; calve rm a")?, "= 1");
    }
    Ok(())
}
