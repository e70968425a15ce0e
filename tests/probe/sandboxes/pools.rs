//! Pools of clones that are restored ahead of time.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStdout, Stdio};

use calve_sandbox::{Builder, Error, Pool};
use calve_tests::prelude::*;
use calve_tests::scratch::names_in;
use calve_tests::workspace::Workspace;
use rustix::process::Signal;

/// A `calve pool snap`, which is killed when this is dropped.
struct PoolProcess(Child, Lines<BufReader<ChildStdout>>);

impl PoolProcess {
    fn start(workspace: &Workspace, size: &str) -> Result<Self> {
        let mut command = workspace.command("calve");
        let mut child =
            command.args(["pool", "snap", "-n", size]).stdout(Stdio::piped()).spawn()?;
        let lines = BufReader::new(child.stdout.take().context("no pipe")?).lines();
        let mut pool = Self(child, lines);
        pool.await_full().map(|()| pool)
    }

    fn await_full(&mut self) -> Result<()> {
        assert_eq!(self.1.next().context("the pool has ended")??, "ready");
        Ok(())
    }
}

impl Drop for PoolProcess {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Runs one clone, checks its answer, and returns whether it came from the pool.
fn is_pooled(workspace: &Workspace, arguments: &str) -> Result<bool> {
    let line = workspace.clones(0, &format!("{arguments} -- sum 4"))?.remove(0);
    assert_eq!(line["stdout"].as_str().map(str::trim_end), Some(&*super::stamped_sum()));
    line["from_pool"].as_bool().context("no from_pool")
}

#[test]
fn each_clone_of_a_pool_is_used_once_and_replaced() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    let mut pool = PoolProcess::start(&workspace, "2")?;
    assert_eq!(workspace.ps()?, Vec::<Value>::new());
    for _ in 0..3 {
        assert_eq!(workspace.clones(0, "snap -- stamp 4 9")?[0]["from_pool"], true);
        pool.await_full()?;
        assert!(is_pooled(&workspace, "snap")?);
        pool.await_full()?;
    }
    let lines = workspace.clones(0, "snap -n 6 -- sum 4")?;
    assert!(lines.iter().filter(|line| line["from_pool"] == true).count() >= 2);
    assert_eq!(lines.iter().map(|line| line["id"].to_string()).collect::<BTreeSet<_>>().len(), 6);

    Process::of(pool.0.id()).signal(Signal::TERM)?;
    assert!(pool.0.wait()?.success());
    assert_eq!(names_in(workspace.home.join("pools"))?, Vec::<String>::new());
    workspace.await_no_trace()
}

#[test]
fn a_taken_clone_is_an_ordinary_sandbox_and_outlives_a_killed_pool() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    let pool = PoolProcess::start(&workspace, "3")?;
    assert_eq!(workspace.clones(0, "snap -d --name $TAG")?[0]["from_pool"], true);
    let vmm = Process::of(workspace.pid(&workspace.tag, "pid")?);
    assert_eq!(vmm.status("Seccomp")?, "2");
    assert_ne!(workspace.info(&workspace.tag)?["uid"], 0);
    assert_mentions(&workspace.refusal("calve clone snap -d --name $TAG")?, &["exists"]);
    assert_eq!(workspace.clones(0, "snap -d --ttl 1s --name brief")?[0]["from_pool"], true);

    drop(pool);
    assert!(!is_pooled(&workspace, "snap")?);
    assert_eq!(workspace.sh("calve fork $TAG -- sum 4")?, super::stamped_sum());
    eventually("the time to live has passed", || Ok(workspace.ps()?.len() == 1))?;
    workspace.sh("calve rm $TAG")?;
    workspace.await_no_trace()?;
    let _next = PoolProcess::start(&workspace, "1")?;
    assert!(is_pooled(&workspace, "snap")?);
    Ok(())
}

#[test]
fn a_clone_that_the_pool_cannot_serve_starts_cold() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    let _pool = PoolProcess::start(&workspace, "1")?;
    // The copy has the same id.
    workspace.sh("cp -r snap copy")?;
    for arguments in ["snap --no-pool", "snap --no-jail", "snap --trace", "copy"] {
        assert!(!is_pooled(&workspace, arguments)?, "{arguments}");
    }
    let elsewhere = workspace.sh("unshare --net calve clone snap --json -- ping")?;
    assert_mentions(&elsewhere, &[r#""from_pool":false"#]);
    assert!(is_pooled(&workspace, "snap --env A=b --input text")?);

    assert_mentions(&workspace.refusal("calve pool snap")?, &["has a pool already"]);
    assert_mentions(&workspace.refusal("calve pool copy -n 0")?, &["1 to 1000 clones"]);
    workspace.sh("truncate -s 4096 copy/state")?;
    assert_mentions(&workspace.refusal("calve pool copy")?, &["state file"]);
    Ok(())
}

#[test]
fn a_clone_that_dies_in_the_pool_is_replaced() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    let mut pool = PoolProcess::start(&workspace, "1")?;
    let is_jailed = |process: &Process| process.status("Uid").is_ok_and(|it| !it.starts_with('0'));
    let vmm = workspace.processes()?.into_iter().map(Process::of).find(is_jailed);
    vmm.context("the pool has no VMM")?.signal(Signal::KILL)?;
    pool.await_full()?;
    assert!(is_pooled(&workspace, "snap")?);
    Ok(())
}

#[test]
fn the_library_pools_a_fork() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    let parent =
        workspace.adopt(Builder::from_snapshot(workspace.scratch.path("snap")))?.start()?;
    let builder = workspace.adopt(parent.fork()?.0)?;
    let refused = Pool::start(&builder.clone().trace_start(), 1);
    assert!(matches!(refused, Err(Error::Config(_))), "{refused:?}");

    let pool = Pool::start(&builder, 2)?;
    pool.wait_until_full()?;
    assert_eq!(pool.available(), 2);
    let clone = builder.clone().name(&workspace.tag).start()?;
    assert!(clone.info().is_from_pool && clone.name() == workspace.tag);
    drop(pool);
    let sum = clone.command("sum 4").output()?.stdout;
    assert_eq!(String::from_utf8(sum)?.trim_end(), super::stamped_sum());
    assert!(!builder.start()?.info().is_from_pool);
    drop((clone, parent));
    workspace.await_no_trace()
}
