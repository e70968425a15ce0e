//! Tells whether a main process is an init system, or will become one.

use std::io::Read;
use std::path::{Path, PathBuf};

use calve_wire::request::Command;
use rustix::fs::OFlags;

use crate::files::{self, as_path};

/// Only these count after the program's own name, where `init` alone is usually a subcommand.
const USUAL_PATHS: [&str; 5] =
    ["/init", "/sbin/init", "/usr/sbin/init", "/lib/systemd/systemd", "/usr/lib/systemd/systemd"];
const MAX_SCRIPT_LEN: u64 = 256 << 10;

#[derive(Debug, PartialEq)]
pub(super) struct InitSystem {
    /// Whether the user has asked for process 1.
    pub(super) is_required: bool,
    pub(super) is_systemd: bool,
}

impl InitSystem {
    pub(super) fn of(command: &Command) -> Option<Self> {
        let mut variables = command.environment.iter().rev();
        let is_required = match variables.find_map(|it| it.strip_prefix(b"CALVE_PID1=")) {
            _ if !command.is_main => return None,
            Some(b"0") => return None,
            choice => choice.is_some_and(|it| !it.is_empty()),
        };
        let program = as_path(command.arguments[0]);
        let init = find_init(command).or_else(|| is_required.then(|| program.into()))?;
        let is_systemd = init.canonicalize().unwrap_or(init).ends_with("systemd");
        Some(Self { is_required, is_systemd })
    }
}

/// It is the program, an argument for a wrapper to run, or what a shell is told to `exec`.
fn find_init(command: &Command) -> Option<PathBuf> {
    let (program, arguments) = (as_path(command.arguments[0]), &command.arguments[1..]);
    if program.file_name().is_some_and(|name| name == "init" || name == "systemd") {
        return Some(program.into());
    }
    let in_argument = |argument: &&[u8]| usual_path(argument).or_else(|| executed_by(argument));
    let in_script =
        || executed_by(&read_script(&Path::new("/").join(as_path(command.workdir)).join(program))?);
    arguments.iter().find_map(in_argument).or_else(in_script)
}

fn usual_path(word: &[u8]) -> Option<PathBuf> {
    USUAL_PATHS.iter().find(|path| path.as_bytes() == word).map(PathBuf::from)
}

fn executed_by(script: &[u8]) -> Option<PathBuf> {
    let words = script.split(|byte| byte.is_ascii_whitespace() || b"\"';&".contains(byte));
    let words = words.filter(|word| !word.is_empty());
    let mut pairs = words.clone().zip(words.skip(1));
    pairs.find_map(|(first, second)| usual_path(second).filter(|_| first == b"exec"))
}

fn read_script(path: &Path) -> Option<Vec<u8>> {
    if !path.is_file() {
        return None;
    }
    let mut file = files::open(path, OFlags::RDONLY | OFlags::NONBLOCK).ok()?;
    let (mut start, mut script) = ([0; 2], Vec::new());
    file.read_exact(&mut start).ok().filter(|()| &start == b"#!")?;
    file.take(MAX_SCRIPT_LEN).read_to_end(&mut script).ok().map(|_| script)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(arguments: &[&str], variables: &[&str], is_main: bool) -> Option<InitSystem> {
        let [arguments, environment] =
            [arguments, variables].map(|list| list.iter().map(|it| it.as_bytes()).collect());
        InitSystem::of(&Command { arguments, environment, is_main, ..Command::default() })
    }

    #[test]
    fn a_main_process_is_an_init_by_its_name_unless_the_variable_decides() {
        for program in ["/init", "/sbin/init", "systemd"] {
            assert!(of(&[program], &[], true).is_some_and(|it| !it.is_required));
            assert_eq!(of(&[program], &["CALVE_PID1=1", "CALVE_PID1=0"], true), None);
            assert_eq!(of(&[program], &["CALVE_PID1=1"], false), None);
        }
        assert_eq!(of(&["/bin/dumb-init"], &["CALVE_PID1="], true), None);
        assert!(of(&["sh"], &["CALVE_PID1=1"], true).is_some_and(|it| it.is_required));
    }

    #[test]
    fn an_init_is_found_behind_a_shell_or_a_wrapper() {
        let script = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&script, "#!/bin/sh\nset -e\nexec \"/lib/systemd/systemd\" --system\n")
            .unwrap();
        for arguments in [
            &["sh", "-c", "true&&exec /lib/systemd/systemd;"][..],
            &["entrypoint.sh", "/lib/systemd/systemd"],
            &[script.path().to_str().unwrap()],
        ] {
            let found = of(arguments, &[], true);
            assert_eq!(found, Some(InitSystem { is_required: false, is_systemd: true }));
        }
        for arguments in [&["git", "init"][..], &["sh", "-c", "ls /sbin/init; exec /initialize"]] {
            assert_eq!(of(arguments, &[], true), None);
        }
    }
}
