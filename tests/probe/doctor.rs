//! `calve doctor`, and what the other commands say on a host that it would fail.

use std::path::Path;
use std::process::Command;

use calve_tests::command::as_nobody;
use calve_tests::mounts::with_own_mounts;
use calve_tests::needs::is_pvm;
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;
use rustix::mount::MountFlags;

#[test]
fn it_covers_each_topic_and_knows_the_backend() -> Result<()> {
    require!(Kvm);
    let report =
        Workspace::new()?.sh("install -D /dev/null home/kernels/small/bzImage; calve doctor")?;
    assert_mentions(&report, &["KVM", "backend", "small/bzImage", "namespaces", "cgroups"]);
    assert_eq!(report.contains("PVM"), is_pvm(), "{report}");
    Ok(())
}

#[test]
fn a_host_without_a_guest_kernel_gets_the_remedy() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::new()?;
    with_own_mounts(|mounts| {
        for directory in ["/boot", "/lib/modules"].map(Path::new).iter().filter(|it| it.exists()) {
            mounts.tmpfs(directory, 1, MountFlags::empty())?;
        }
        let report = workspace.exits_with(1, "XDG_CACHE_HOME=$PWD calve doctor")?.stdout;
        assert_mentions(&report, &["FAILED   kernel", "calve kernel install"]);
        let refusal = workspace.refusal("XDG_CACHE_HOME=$PWD calve run --rootfs tmp -- true")?;
        assert_mentions(&refusal, &["calve kernel install"]);
        Ok(())
    })
}

#[test]
fn a_host_without_kvm_gets_the_remedy() -> Result<()> {
    require!(Root);
    with_own_mounts(|mounts| {
        mounts.tmpfs(Path::new("/dev"), 1, MountFlags::empty())?;
        fs::write("/dev/null", "")?;
        let remedy = ["/dev/kvm", "virtualization"];
        assert_mentions(&calve().arg("doctor").exits_with(1)?.stdout, &remedy);
        assert_mentions(&calve().arg("demo").exits_with(125)?.stderr, &remedy);
        Ok(())
    })
}

#[test]
fn a_user_who_may_not_open_kvm_gets_the_remedy() -> Result<()> {
    require!(Kvm, Root);
    let scratch = Scratch::new()?;
    with_own_mounts(|mounts| {
        mounts.set_kvm_mode(&scratch, 0o600)?;
        let mut doctor = as_nobody(Command::new(scratch.install("calve")?).arg("doctor"));
        assert_mentions(&doctor.exits_with(1)?.stdout, &["FAILED", "usermod", "Run as root"]);
        Ok(())
    })
}
