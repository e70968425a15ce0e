//! A user at a shell, with a directory and a `CALVE_HOME` of their own.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::{lchown, symlink};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use calve_jailer::cgroup::Parents;
use calve_sandbox::{Builder, Home};
use serde_json::Value;

use crate::command::{Outcome, binary};
use crate::expect::eventually;
use crate::scratch::{Scratch, names_in};

/// The user and group of [`Workspace::for_nobody`].
pub const NOBODY: u32 = 65534;
/// Enough for 30 Linux clones on a busy machine that emulates its KVM.
const TIMEOUT: &str = "20m";

/// Where a test types its commands. Dropping it removes every sandbox in its home.
#[derive(Debug)]
pub struct Workspace {
    /// The directory in which commands start.
    pub scratch: Scratch,
    /// `CALVE_HOME`.
    pub home: PathBuf,
    /// A string that no other workspace has, for names that are visible outside this one.
    /// It is also `$TAG`.
    pub tag: String,
    /// The program and arguments that every script is run through.
    pub launcher: Vec<String>,
}

impl Workspace {
    /// An empty one.
    pub fn new() -> Result<Self> {
        let scratch = Scratch::new()?;
        scratch.directory("tmp")?;
        symlink(binary("calve"), scratch.directory("bin")?.join("calve"))?;
        let (home, tag) = (scratch.directory("home")?, format!("t{:08x}", fastrand::u32(..)));
        Ok(Self { scratch, home, tag, launcher: Vec::new() })
    }

    /// One with the probe guest as the file `probe`.
    pub fn with_probe() -> Result<Self> {
        let workspace = Self::new()?;
        workspace.scratch.file("probe", calve_probe::ELF)?;
        Ok(workspace)
    }

    /// The same, with a snapshot `snap` of a guest whose arena has been stamped with 7.
    pub fn with_snapshot() -> Result<Self> {
        let workspace = Self::with_probe()?;
        workspace.sh("calve run -d --name $TAG --kernel probe --mem 32M
            calve exec $TAG -- stamp 4 7
            calve snapshot $TAG -o snap
            calve rm $TAG --wait")?;
        Ok(workspace)
    }

    /// Transfers it to a user who owns nothing else.
    pub fn for_nobody(mut self) -> Result<Self> {
        fs::remove_file(self.scratch.path("bin/calve"))?;
        fs::rename(self.scratch.install("calve")?, self.scratch.path("bin/calve"))?;
        for directory in [&self.scratch.path(""), &self.scratch.path("tmp"), &self.home] {
            lchown(directory, Some(NOBODY), Some(NOBODY))?;
        }
        let ids = ["reuid", "regid"].map(|id| format!("--{id}={NOBODY}"));
        self.launcher.extend(["setpriv".into(), "--clear-groups".into()].into_iter().chain(ids));
        Ok(self)
    }

    /// A program as this workspace would run it, but without the launcher.
    pub fn command(&self, program: &str) -> Command {
        let mut path = OsString::from(self.scratch.path("bin"));
        path.push(":/usr/sbin:/usr/bin:/sbin:/bin");
        let mut command = Command::new(program);
        command.current_dir(self.scratch.path("")).stdin(Stdio::null());
        command.env("PATH", path).env("TMPDIR", self.scratch.path("tmp"));
        command.env("CALVE_HOME", &self.home).env("TAG", &self.tag);
        command
    }

    /// Runs a bash script, which stops at the first failure and must end with this status.
    pub fn exits_with(&self, code: i32, script: &str) -> Result<Outcome> {
        let mut command = self.command("timeout");
        command.args(["--signal=KILL", TIMEOUT]).args(&self.launcher);
        let output = command.args(["bash", "-euo", "pipefail", "-c", script]).output()?;
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into());
        let outcome = Outcome { code: output.status.code(), stdout, stderr };
        ensure!(outcome.code == Some(code), "expected status {code} of `{script}`: {outcome:#?}");
        Ok(outcome)
    }

    /// Runs a script that must succeed, and returns its output without the last newline.
    pub fn sh(&self, script: &str) -> Result<String> {
        Ok(self.exits_with(0, script)?.stdout.trim_end_matches('\n').into())
    }

    /// Runs a script that calve must refuse, and returns its standard error.
    pub fn refusal(&self, script: &str) -> Result<String> {
        Ok(self.exits_with(125, script)?.stderr)
    }

    /// Runs `calve clone --json`, which must end with this status, and returns its lines in order.
    pub fn clones(&self, code: i32, arguments: &str) -> Result<Vec<Value>> {
        let output = self.exits_with(code, &format!("calve clone --json {arguments}"))?.stdout;
        let mut lines =
            output.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
        lines.sort_by_key(|line| line["index"].as_u64());
        Ok(lines)
    }

    /// The output of `calve ps --json`.
    pub fn ps(&self) -> Result<Vec<Value>> {
        Ok(serde_json::from_str(&self.sh("calve ps --json")?)?)
    }

    /// One sandbox's entry in that output.
    pub fn info(&self, name: &str) -> Result<Value> {
        let found = self.ps()?.into_iter().find(|info| info["name"] == name);
        found.with_context(|| format!("`calve ps` does not list {name}"))
    }

    /// The same, once its main process has ended.
    pub fn await_exit(&self, name: &str) -> Result<Value> {
        let mut info = Value::Null;
        eventually("the main process has ended", || {
            info = self.info(name)?;
            let has_ended = !info["exit_code"].is_null();
            // Asking without a pause would take the lab's one CPU from the guest.
            if !has_ended {
                sleep(Duration::from_secs(1));
            }
            Ok(has_ended)
        })?;
        Ok(info)
    }

    /// One of the process ids in a sandbox's entry, `pid` or `supervisor_pid`.
    pub fn pid(&self, name: &str, field: &str) -> Result<u32> {
        Ok(serde_json::from_value(self.info(name)?[field].take())?)
    }

    /// Points one of the library's builders at this home and at the binary under test.
    pub fn adopt(&self, builder: Builder) -> Result<Builder> {
        Ok(builder.home(Home::at(&self.home)?).program(binary("calve")))
    }

    /// The live processes that its commands started. Even a supervisor keeps their `PATH`.
    pub fn processes(&self) -> Result<Vec<u32>> {
        let mark = format!("PATH={}:", self.scratch.path("bin").display());
        let is_marked = |pid: &u32| {
            fs::read(format!("/proc/{pid}/environ"))
                .is_ok_and(|variables| String::from_utf8_lossy(&variables).contains(&mark))
        };
        Ok(names_in("/proc")?.iter().flat_map(|name| name.parse()).filter(is_marked).collect())
    }

    /// Waits until its processes have ended. An exiting process loses its environment before it
    /// releases its locks, so this checks both.
    pub fn await_no_process(&self) -> Result<()> {
        let sandboxes = self.home.join("sandboxes");
        let is_locked = |name: &String| {
            fs::File::open(sandboxes.join(name)).is_ok_and(|file| file.try_lock_shared().is_err())
        };
        eventually("its processes have ended", || {
            Ok(self.processes()?.is_empty()
                && !names_in(&sandboxes).unwrap_or_default().iter().any(is_locked))
        })
    }

    /// Waits until no process, mount, file or cgroup of a sandbox is left. Cgroups are known by the
    /// tag in their sandbox's name.
    pub fn await_no_trace(&self) -> Result<()> {
        let mut traces = Vec::new();
        let waited = eventually("nothing is left", || {
            traces = self.traces()?;
            Ok(traces.is_empty())
        });
        waited.with_context(|| format!("these are left: {traces:?}"))
    }

    fn traces(&self) -> Result<Vec<String>> {
        let mut traces: Vec<_> = self.processes()?.iter().map(|pid| format!("pid {pid}")).collect();
        let own = self.scratch.path("").components().as_path().display().to_string();
        let mounts = fs::read_to_string("/proc/thread-self/mountinfo")?;
        traces.extend(mounts.lines().filter(|mount| mount.contains(&own)).map(String::from));
        for directory in [self.home.join("sandboxes"), self.scratch.path("tmp")] {
            traces.extend(names_in(directory).unwrap_or_default());
        }
        traces.extend(names_in(&own)?.into_iter().filter(|name| name.starts_with('.')));
        for parent in Parents::find(None).paths() {
            traces.extend(names_in(parent)?.into_iter().filter(|name| name.contains(&self.tag)));
        }
        Ok(traces)
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        let _ = self.sh("calve rm --all --wait");
    }
}
