//! `calve-sandbox`, as an orchestrator uses it.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::TcpListener;
use std::time::Duration;

use calve_sandbox::{Builder, Error, Home, Sandbox, StopReason};
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;

use super::stamped_sum;

fn ask(sandbox: &Sandbox, command: &str) -> Result<String> {
    let output = sandbox.command(command).output()?;
    assert!(output.status.success(), "{output:?}");
    Ok(String::from_utf8(output.stdout)?.trim_end().into())
}

fn boot(workspace: &Workspace) -> Result<Builder> {
    workspace.adopt(
        Builder::from_kernel(workspace.scratch.path("probe")).memory_mib(32).name(&workspace.tag),
    )
}

#[test]
fn clones_outlive_the_threads_that_started_them_and_dropping_removes_them() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_probe()?;
    let parent = boot(&workspace)?.start()?;
    ask(&parent, "stamp 4 7")?;
    parent.snapshot(workspace.scratch.path("snap"))?;
    let builder = workspace.adopt(Builder::from_snapshot(workspace.scratch.path("snap")))?;
    let mut all = std::thread::scope(|scope| {
        let threads = [(); 4].map(|()| scope.spawn(|| builder.start()));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Result<Vec<_>, _>>()
    })?;
    all.push(parent);
    for sandbox in all {
        assert_eq!(ask(&sandbox, "sum 4")?, stamped_sum());
        let info = sandbox.info();
        drop(sandbox);
        for pid in [info.pid, info.supervisor_pid] {
            eventually("the process is reaped", || Ok(!Process::of(pid).path("").exists()))?;
        }
    }
    workspace.await_no_trace()
}

#[test]
fn a_detached_sandbox_is_found_again_and_only_remove_ends_it() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_probe()?;
    let home = Home::at(&workspace.home)?;
    assert!(boot(&workspace)?.start()?.detach()?.is_detached);
    assert_eq!(ask(&home.open(&workspace.tag)?, "ping")?, "= 1");
    assert_eq!(workspace.sh("calve exec $TAG ping")?, "= 2");
    home.open(&workspace.tag)?.remove()?;
    assert!(matches!(home.open(&workspace.tag), Err(Error::NotFound(_))));
    workspace.await_no_trace()
}

#[test]
fn an_old_handle_never_reaches_a_new_sandbox_of_the_same_name() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_probe()?;
    let old = boot(&workspace)?.start()?;
    workspace.sh("calve rm $TAG")?;
    let new = boot(&workspace)?.start()?;
    assert!(matches!(
        old.command("ping").output(),
        Err(Error::Stopped { reason: StopReason::Removed, .. })
    ));
    assert!(old.info().stop_reason.is_some());
    old.remove()?;
    assert_eq!(ask(&new, "ping")?, "= 1");
    Ok(())
}

#[test]
fn errors_have_the_kind_that_says_what_to_do() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_probe()?;
    assert!(matches!(boot(&workspace)?.name("a b").start(), Err(Error::Config(_))));
    assert!(matches!(boot(&workspace)?.input("x".repeat(1 << 20)).start(), Err(Error::Config(_))));
    assert!(matches!(boot(&workspace)?.program("/absent").start(), Err(Error::Io { .. })));
    assert!(matches!(
        boot(&workspace)?.env("A", "x".repeat(1 << 20)).start(),
        Err(Error::Config(_))
    ));
    let too_much = boot(&workspace)?.input("\0".repeat(128 << 10)).env("A", "x".repeat(512 << 10));
    assert!(matches!(too_much.start(), Err(Error::Config(_))));
    let sandbox = boot(&workspace)?.start()?;
    assert!(
        matches!(boot(&workspace)?.start(), Err(Error::AlreadyExists(name)) if name == workspace.tag)
    );
    assert!(matches!(sandbox.command("a\0").status(), Err(Error::Config(_))));
    assert!(matches!(sandbox.attach(None), Err(Error::Config(_))));
    for (target, kind) in
        [("absent/snap", ErrorKind::NotFound), ("bin", ErrorKind::DirectoryNotEmpty)]
    {
        let error = sandbox.snapshot(workspace.scratch.path(target)).unwrap_err();
        assert!(matches!(&error, Error::Io { cause, .. } if cause.kind() == kind), "{error:?}");
    }
    // The probe has no files, so it answers as an agent that is too old does.
    let copied = sandbox.copy_out("/a", workspace.scratch.path("a"));
    assert!(matches!(copied, Err(Error::Guest(cause)) if cause.kind() == ErrorKind::Unsupported));
    let endless = sandbox.command("sleep 400000").timeout(Duration::from_millis(50)).status();
    assert!(matches!(endless, Err(Error::TimedOut)), "{endless:?}");
    // It is still asleep.
    assert!(matches!(sandbox.attach(Some(Duration::from_millis(50))), Err(Error::TimedOut)));
    Ok(())
}

#[test]
fn a_registrys_refusal_has_its_kind() -> Result<()> {
    let workspace = Workspace::with_probe()?;
    for (status, kind) in [(404, ErrorKind::NotFound), (403, ErrorKind::PermissionDenied)] {
        let registry = TcpListener::bind("127.0.0.1:0")?;
        let image = format!("{}/app", registry.local_addr()?);
        std::thread::spawn(move || {
            for mut client in registry.incoming().flatten() {
                BufReader::new(&client).lines().map_while(|it| it.ok()).find(String::is_empty);
                let _ = write!(client, "HTTP/1.1 {status} -\r\nConnection: close\r\n\r\n");
            }
        });
        let builder = Builder::from_image(&image).kernel(workspace.scratch.path("probe"));
        let error = workspace.adopt(builder)?.prepare(|_| {}).unwrap_err();
        let Error::Registry { reference, cause, .. } = error else { panic!("{error:?}") };
        assert_eq!((reference, cause.kind()), (image, kind));
    }
    Ok(())
}
