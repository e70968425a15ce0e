//! Starts a program.
//!
//! Unlike `std::process::Command`, this does not wait for the `execve`, because the child stops if
//! it joins a frozen workload. The child writes the frame of any failure to a pipe, which a
//! successful `execve` closes.
#![allow(unsafe_code)]

use std::convert::Infallible;
use std::ffi::{CString, c_char};
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::fchown;

use calve_wire::kind;
use calve_wire::request::{Command, TerminalSize};
use rustix::fs::Mode;
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::process::Pid;
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

use super::pid_one::Namespaces;
use super::terminal::{self, Terminal};
use crate::failure::{Context, Failure, Result, check};
use crate::files::as_path;
use crate::text::split;
use crate::user::User;
use crate::{child, fd};

const DEFAULT_PATH: &[u8] = b"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const DEFAULT_TERM: &[u8] = b"TERM=xterm";
/// Tells an init system that the hardware and the kernel's settings are not its to manage.
const CONTAINER: &[u8] = b"container=calve";

/// A new process, and the agent's ends of its pipes or terminal, none of which blocks.
pub(super) struct Child {
    pub(super) pid: Pid,
    pub(super) error_pipe: OwnedFd,
    pub(super) stdin: OwnedFd,
    pub(super) stdout: OwnedFd,
    pub(super) stderr: Option<OwnedFd>,
    pub(super) terminal: Option<OwnedFd>,
}

/// The program's stdin, stdout and stderr.
type Streams<'a> = [&'a OwnedFd; 3];

/// Where the child goes.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    /// The `cgroup.procs` of its cgroup.
    pub(super) procs: &'a File,
    pub(super) namespaces: &'a Namespaces,
}

pub(super) fn spawn(command: &Command, place: Place) -> Result<Child> {
    let spawned = match command.terminal_size {
        Some(size) => spawn_on_terminal(command, size, place),
        None => spawn_with_pipes(command, place),
    };
    spawned.or_cannot("start a process for", as_path(command.arguments[0]))
}

fn spawn_with_pipes(command: &Command, place: Place) -> rustix::io::Result<Child> {
    let (its_stdin, stdin) = fd::pipe()?;
    let (stdout, its_stdout) = fd::pipe()?;
    let (stderr, its_stderr) = fd::pipe()?;
    for end in [&stdin, &stdout, &stderr] {
        fd::set_blocking(end, false)?;
    }
    let (pid, error_pipe) = fork(command, [&its_stdin, &its_stdout, &its_stderr], place)?;
    Ok(Child { pid, error_pipe, stdin, stdout, stderr: Some(stderr), terminal: None })
}

fn spawn_on_terminal(
    command: &Command,
    size: TerminalSize,
    place: Place,
) -> rustix::io::Result<Child> {
    let Terminal { master, peer } = terminal::open(size)?;
    let stdin = fcntl_dupfd_cloexec(&master, 0)?;
    let stdout = fcntl_dupfd_cloexec(&master, 0)?;
    let (pid, error_pipe) = fork(command, [&peer; 3], place)?;
    Ok(Child { pid, error_pipe, stdin, stdout, stderr: None, terminal: Some(master) })
}

/// Returns the child, and the read end of its error pipe.
fn fork(command: &Command, streams: Streams, place: Place) -> rustix::io::Result<(Pid, OwnedFd)> {
    let (error_reader, error_writer) = fd::pipe()?;
    fd::set_blocking(&error_reader, false)?;
    let pid = place.namespaces.fork(|| {
        // This comes before it can freeze, or it would hold other programs' pipes open.
        let [stdin, stdout, stderr] = streams.map(AsFd::as_fd);
        let (errors, procs) = (error_writer.as_fd(), place.procs.as_fd());
        let mounts = place.namespaces.fd().unwrap_or(procs);
        child::close_other_fds(&[stdin, stdout, stderr, errors, procs, mounts]);
        let frame = match set_up_child(command, streams, place) {
            Ok(user) => {
                let home = [&b"HOME="[..], &user.home].concat();
                let name = [b"HOSTNAME=", rustix::system::uname().nodename().to_bytes()].concat();
                let mut defaults = vec![&home[..], &name];
                defaults.extend(place.namespaces.are_new().then_some(CONTAINER));
                let environment = full_environment(command, &defaults);
                let attempt = |path: &[u8]| {
                    let Err(errno) = execve(path, &command.arguments, &environment);
                    errno
                };
                search(command.arguments[0], &environment, attempt).to_frame(kind::CANNOT_EXEC)
            }
            Err(failure) => failure.to_frame(kind::FAILED),
        };
        let _ = fd::write_all(&error_writer, &frame.finish());
        1
    })?;
    Ok((pid, error_reader))
}

fn set_up_child(command: &Command, streams: Streams, place: Place) -> Result<User> {
    rustix::process::setsid().or_cannot("start", "a session")?;
    rustix::io::write(place.procs, b"0").or_cannot("join", "the command's cgroup")?;
    let user = User::find(command.user)?;
    redirect(streams, user.uid).or_cannot("set up", "the standard streams")?;
    if command.terminal_size.is_some() {
        rustix::process::ioctl_tiocsctty(streams[0])
            .or_cannot("set", "the controlling terminal")?;
    }
    rustix::process::umask(Mode::from_raw_mode(0o022));
    place.namespaces.enter()?;
    // As under Docker, it starts there if either root or its user may enter the directory.
    let workdir = as_path(command.workdir);
    let is_there = command.workdir.is_empty() || rustix::process::chdir(workdir).is_ok();
    user.switch_to().or_cannot("switch to the user", as_path(command.user))?;
    if !is_there {
        rustix::process::chdir(workdir).or_cannot("enter the working directory", workdir)?;
    }
    child::unblock_all_signals().or_cannot("unblock", "signals")?;
    Ok(user)
}

fn redirect(streams: Streams, uid: u32) -> std::io::Result<()> {
    // Only their owner can open them again, as /dev/stdout for example.
    for stream in streams {
        fchown(stream, Some(uid), None)?;
    }
    let [stdin, stdout, stderr] = streams;
    dup2_stdin(stdin)?;
    dup2_stdout(stdout)?;
    Ok(dup2_stderr(stderr)?)
}

/// The defaults and the command's variables. The last value of a name counts.
fn full_environment<'a>(command: &Command<'a>, defaults: &[&'a [u8]]) -> Vec<&'a [u8]> {
    let name = |variable| split(variable, b'=').next();
    let mut all = [&[DEFAULT_PATH], defaults].concat();
    if command.terminal_size.is_some() {
        all.push(DEFAULT_TERM);
    }
    for &variable in &command.environment {
        all.retain(|&earlier| name(earlier) != name(variable));
        all.push(variable);
    }
    all
}

/// Searches `PATH` as `execvp` does, but passes no file to a shell. `attempt` returns only if it
/// cannot run the file that it is given.
fn search(
    program: &[u8],
    environment: &[&[u8]],
    mut attempt: impl FnMut(&[u8]) -> Errno,
) -> Failure {
    if program.is_empty() || program.contains(&b'/') {
        return Failure::cannot(attempt(program), "run", as_path(program));
    }
    let path = environment.iter().find_map(|variable| variable.strip_prefix(b"PATH="));
    let mut cause = Errno::NOENT;
    for directory in split(path.unwrap_or_default(), b':') {
        let file = [if directory.is_empty() { b"." } else { directory }, b"/", program].concat();
        match attempt(&file) {
            Errno::NOENT | Errno::NOTDIR => {}
            // A directory that this user cannot search does not show that the program exists.
            Errno::ACCESS if !as_path(&file).exists() => {}
            Errno::ACCESS => cause = Errno::ACCESS,
            errno => return Failure::cannot(errno, "run", as_path(&file)),
        }
    }
    Failure::cannot(cause, "run", as_path(program))
}

fn execve(
    path: &[u8],
    arguments: &[&[u8]],
    environment: &[&[u8]],
) -> rustix::io::Result<Infallible> {
    let c_string = |bytes: &&[u8]| CString::new(*bytes).map_err(|_| Errno::INVAL);
    let path = c_string(&path)?;
    let arguments = arguments.iter().map(c_string).collect::<rustix::io::Result<Vec<_>>>()?;
    let environment = environment.iter().map(c_string).collect::<rustix::io::Result<Vec<_>>>()?;
    let (argv, envp) = (pointers_to(&arguments), pointers_to(&environment));
    // SAFETY: both arrays end with null, and the kernel only reads them and their strings.
    check(unsafe { libc::execve(path.as_ptr(), argv.as_ptr(), envp.as_ptr()) })?;
    unreachable!("execve returns only if it fails")
}

fn pointers_to(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The files that are tried, and the message, if each attempt fails with `errno`.
    fn try_all(program: &str, path: &str, errno: Errno) -> (Vec<String>, String) {
        let mut tried = Vec::new();
        let failure = search(program.as_bytes(), &[format!("PATH={path}").as_bytes()], |file| {
            tried.push(String::from_utf8_lossy(file).into_owned());
            errno
        });
        (tried, failure.to_string())
    }

    #[test]
    fn only_a_name_without_a_slash_is_searched_for() {
        assert_eq!(try_all("ls", "/a::/b", Errno::NOENT).0, ["/a/ls", "./ls", "/b/ls"]);
        assert_eq!(try_all("bin/ls", "/a", Errno::NOENT).0, ["bin/ls"]);
    }

    #[test]
    fn a_file_that_is_no_program_ends_the_search() {
        let (tried, message) = try_all("ls", "/a:/b", Errno::NOEXEC);
        assert_eq!(tried, ["/a/ls"]);
        assert_eq!(message, format!("cannot run /a/ls: {}", Errno::NOEXEC));
    }

    #[test]
    fn permission_is_denied_only_for_a_file_that_exists() {
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join("here"), "").unwrap();
        let message = |name| try_all(name, directory.path().to_str().unwrap(), Errno::ACCESS).1;
        assert_eq!(message("here"), format!("cannot run here: {}", Errno::ACCESS));
        assert_eq!(message("absent"), format!("cannot run absent: {}", Errno::NOENT));
    }

    #[test]
    fn the_last_value_of_a_variable_replaces_earlier_ones_and_the_default() {
        let environment = vec![&b"A=1"[..], b"PATH=/x", b"AB=2", b"A=3="];
        let mut command = Command { environment, ..Command::default() };
        let expected = [&b"HOME=/"[..], b"PATH=/x", b"AB=2", b"A=3="];
        assert_eq!(full_environment(&command, &[b"HOME=/"]), expected);
        command.terminal_size = Some(TerminalSize { rows: 1, columns: 1 });
        assert!(full_environment(&command, &[b"HOME=/"]).contains(&DEFAULT_TERM));
    }
}
