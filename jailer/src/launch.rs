//! Carries out a `calve-jailer` command line, up to the point of entering the jail.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use rustix::fs::{AtFlags, Gid, Mode, OFlags, Uid};
use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::thread::LinkNameSpaceType;

use crate::cgroup::{self, Cgroup, Host};
use crate::error::{During, Result};
use crate::jail::{Jail, Root};
use crate::options::Options;
use crate::process::fork;
use crate::{taps, trust};

/// The VMM's uid or gid in place of 0. It is below those of sandboxes, and above those of users.
const STAND_IN_FOR_ROOT: u32 = 0x7000_0000;

/// Which process [`launch`] has returned in.
#[derive(Debug)]
pub enum Launched {
    /// The VMM. It opens what it needs from the host, and then enters the jail.
    Vmm(PreparedJail),
    /// The parent of a VMM that was forked. It has nothing left to do but exit.
    Parent {
        /// The status to exit with.
        status: u8,
        /// Why the VMM failed, if it had no standard error left to print that on.
        error_message: String,
    },
}

/// A jail whose directory and cgroups exist, and which the VMM has yet to enter.
#[derive(Debug)]
pub struct PreparedJail {
    jail: Jail,
    /// The ids that were asked for, if the VMM has them only for its access to files.
    file_ids: Option<(u32, u32)>,
    /// The pipe on which the parent, if there is one, waits for the VMM to start.
    status_pipe: Option<PipeWriter>,
    /// `/dev/null`, for a daemon's standard streams.
    dev_null: Option<File>,
}

impl PreparedJail {
    /// Enters the jail.
    pub fn enter(&self) -> Result<()> {
        self.jail.enter_with_file_ids(self.file_ids)
    }

    /// Redirects the standard streams to `/dev/null`, if the VMM is a daemon.
    pub fn detach(self) -> Result<StartupReporter> {
        if let Some(null) = &self.dev_null {
            rustix::stdio::dup2_stdin(null)
                .and_then(|()| rustix::stdio::dup2_stdout(null))
                .and_then(|()| rustix::stdio::dup2_stderr(null))
                .during(|| "redirect the standard streams to /dev/null")?;
        }
        Ok(StartupReporter { status_pipe: self.status_pipe, is_daemon: self.dev_null.is_some() })
    }
}

/// Tells a jailer that has forked whether its VMM started, so that the jailer's caller sees the
/// VMM's failure as the jailer's own.
#[derive(Debug)]
pub struct StartupReporter {
    status_pipe: Option<PipeWriter>,
    is_daemon: bool,
}

impl StartupReporter {
    /// Lets the jailer exit with `status`. It prints `message` for a daemon, which cannot.
    pub fn release(self, status: u8, message: &str) {
        let message = if self.is_daemon { message } else { "" };
        if let Some(mut pipe) = self.status_pipe {
            // The VMM carries on even if its parent was killed.
            let _ = pipe.write_all(&[&[status], message.as_bytes()].concat());
        }
    }
}

/// Makes the jail's directory, cgroups and pid file. The process must have one thread. With
/// `--daemonize` or `--new-pid-ns` it forks, and this returns in both processes.
pub fn launch(options: &Options) -> Result<Launched> {
    let directory = options.base.join(options.exec_name()).join(&options.id);
    trust::create_trusted_directory(&directory)?;
    let root = directory.join("root");
    let mut pid_file =
        prepare_root(&root, options).during(|| format!("prepare the jail {root:?}"))?;
    let mut write_pid = |pid: u32| {
        let written = pid_file.write_all(pid.to_string().as_bytes());
        written.during(|| format!("write the pid file in {root:?}"))
    };
    let mut cgroups = prepare_cgroups(options)?;
    let asked = (options.uid, options.gid);
    let ids = <(u32, u32)>::from(
        [asked.0, asked.1].map(|id| if id == 0 { STAND_IN_FOR_ROOT } else { id }),
    );
    if let Some(path) = &options.netns {
        join_network(path).during(|| format!("join the network namespace {path:?}"))?;
        if options.uid == 0 {
            taps::give_to(ids).during(|| format!("give the VMM root's taps in {path:?}"))?;
        }
    }

    let mut status_pipe = None;
    if options.daemonize || options.new_pid_ns {
        let (status_reader, status_writer) = io::pipe().during(|| "create a pipe")?;
        let (mut start_reader, mut start_writer) = io::pipe().during(|| "create a pipe")?;
        if let Some(child) = fork(options.new_pid_ns, &mut cgroups)? {
            drop(status_writer);
            write_pid(child)?;
            start_writer.write_all(&[0]).during(|| "start the VMM")?;
            return Ok(wait_for_startup(child, status_reader));
        }
        // A client may read the pid file as soon as it finds the API socket.
        drop(start_writer);
        start_reader.read_exact(&mut [0]).during(|| "wait for the pid file")?;
        status_pipe = Some(status_writer);
    } else {
        write_pid(std::process::id())?;
    }
    cgroups.iter().try_for_each(Cgroup::join)?;
    let mut dev_null = None;
    if options.daemonize {
        rustix::process::setsid().during(|| "start a new session for --daemonize")?;
        let opened = File::options().read(true).write(true).open("/dev/null");
        dev_null = Some(opened.during(|| "open /dev/null for --daemonize")?);
    }
    let jail = Jail { root: Root::Directory(root), ids: Some(ids), limits: options.limits.clone() };
    let file_ids = (ids != asked).then_some(asked);
    Ok(Launched::Vmm(PreparedJail { jail, file_ids, status_pipe, dev_null }))
}

/// Reads what the child's [`StartupReporter`] sends.
fn wait_for_startup(child: u32, mut status_pipe: PipeReader) -> Launched {
    // A VMM that exits without reporting has failed.
    let mut status = [1];
    let mut error_message = String::new();
    if status_pipe.read_exact(&mut status).is_err() || status != [0] {
        let _ = status_pipe.read_to_string(&mut error_message);
        // It may still be printing its error.
        let _ = waitpid(Pid::from_raw(child as i32), WaitOptions::empty());
    }
    Launched::Parent { status: status[0], error_message }
}

/// Creates the root and its `run`, owned by the jail's user, and returns an empty pid file in it.
///
/// An earlier VMM may have filled the root with anything, so no link in it is followed.
fn prepare_root(path: &Path, options: &Options) -> io::Result<File> {
    let create_owned_directory = |parent: BorrowedFd<'_>, path: &Path| {
        // It may exist already. Any other failure shows when it is opened.
        let _ = rustix::fs::mkdirat(parent, path, Mode::RWXU);
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let directory = rustix::fs::openat(parent, path, flags, Mode::empty())?;
        let (uid, gid) = (Uid::from_raw(options.uid), Gid::from_raw(options.gid));
        rustix::fs::fchown(&directory, Some(uid), Some(gid))?;
        rustix::fs::fchmod(&directory, Mode::RWXU).map(|()| directory)
    };
    let root = create_owned_directory(rustix::fs::CWD, path)?;
    // Clients put their sockets in `run`. If a client has made it a link or a file, it stays so.
    let _ = create_owned_directory(root.as_fd(), Path::new("run"));

    let mut name = options.exec_name().to_owned();
    name.push(".pid");
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let create = || rustix::fs::openat(&root, &name, flags, Mode::from(0o644));
    if let Ok(pid_file) = create() {
        return Ok(pid_file.into());
    }
    rustix::fs::unlinkat(&root, &name, AtFlags::empty())?;
    Ok(create()?.into())
}

/// The cgroups that the VMM is to join.
fn prepare_cgroups(options: &Options) -> Result<Vec<Cgroup>> {
    let (host, settings, version) =
        (Host::real(), &options.cgroup_settings, options.cgroup_version);
    match options.parent_cgroup.as_deref() {
        Some(parent) if settings.is_empty() => cgroup::find_existing(&host, parent, version),
        parent => {
            let parent = parent.unwrap_or(Path::new(options.exec_name()));
            let plan = cgroup::plan_from_flags(&host, parent, &options.id, settings, version)?;
            // A setting from a flag either holds or fails, so there are no warnings.
            plan.create(&mut Vec::new())
        }
    }
}

fn join_network(path: &Path) -> io::Result<()> {
    let namespace = File::open(path)?;
    Ok(rustix::thread::move_into_link_name_space(
        namespace.as_fd(),
        Some(LinkNameSpaceType::Network),
    )?)
}
