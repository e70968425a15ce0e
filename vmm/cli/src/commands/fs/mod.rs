//! `calve fs`

pub(super) mod content;
pub(super) mod listing;
pub(super) mod watch;

use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::Result;
use calve_sandbox::{Error, Files};

use super::open_sandbox;
use crate::status;

/// Describe, list, make, move, remove, watch, read and write files in a sandbox
#[derive(clap::Subcommand)]
#[command(after_help = "\
These need no program in the guest. A relative path starts from the sandbox's --workdir. Without
--user they have root's rights, and what they make belongs to the sandbox's user.

Examples:
  calve fs ls w7 /out --json
  calve fs write w7 /srv/job.py <job.py
  calve fs watch w7 /out --recursive")]
pub(super) enum Command {
    /// Describe a path, without following a final symlink
    Stat {
        #[command(flatten)]
        target: Target,
        /// Print a JSON object
        #[arg(long)]
        json: bool,
    },
    /// Describe the entries of a directory
    Ls {
        #[command(flatten)]
        target: Target,
        /// How many levels of directories to list
        #[arg(long, value_name = "N", default_value_t = 1)]
        #[arg(value_parser = clap::value_parser!(u32).range(1..))]
        depth: u32,
        /// List every level
        #[arg(short, long, conflicts_with = "depth")]
        recursive: bool,
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Make a directory
    Mkdir {
        #[command(flatten)]
        target: Target,
        /// Make those that lead to it too, and succeed if it exists
        #[arg(short, long)]
        parents: bool,
    },
    /// Make LINK a link to PATH
    Ln {
        #[command(flatten)]
        target: Target,
        /// The new link's path
        link: PathBuf,
        /// Make a symlink that holds PATH as it is, and not a hard link
        #[arg(short, long)]
        symbolic: bool,
    },
    /// Rename PATH to NEW_PATH, within one file system
    Mv {
        #[command(flatten)]
        target: Target,
        /// Its whole new path. A file or an empty directory there is replaced
        new_path: PathBuf,
    },
    /// Remove a file, a symlink or an empty directory
    Rm {
        #[command(flatten)]
        target: Target,
        /// Remove a directory with all that it holds
        #[arg(short, long)]
        recursive: bool,
        /// Succeed if the path does not exist
        #[arg(short, long)]
        force: bool,
    },
    /// Print a line for each change within a directory
    Watch(watch::Args),
    /// Copy a file to standard output
    Read(content::ReadArgs),
    /// Copy standard input to a file, and make the directories that lead to it
    Write(content::WriteArgs),
}

#[derive(clap::Args)]
pub(super) struct Target {
    /// The sandbox's name
    name: String,
    /// The path in the guest
    path: PathBuf,
    /// Act as this user of the guest, by name or number, with no more than its rights
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
}

impl Target {
    fn with<T>(&self, action: impl FnOnce(&Files) -> calve_sandbox::Result<T>) -> Result<T> {
        let sandbox = open_sandbox(&self.name)?;
        Ok(action(&self.files(&sandbox))?)
    }

    fn files<'a>(&self, sandbox: &'a calve_sandbox::Sandbox) -> Files<'a> {
        match &self.user {
            Some(user) => sandbox.files().user(user),
            None => sandbox.files(),
        }
    }
}

pub(super) fn run(command: Command) -> Result<u8> {
    match command {
        Command::Stat { target, json } => {
            listing::print_one(&target.with(|files| files.stat(&target.path))?, json)
        }
        Command::Ls { target, depth, recursive, json } => {
            let depth = if recursive { u32::MAX } else { depth };
            listing::print_all(&target.with(|files| files.list(&target.path, depth))?, json)
        }
        Command::Mkdir { target, parents: true } => {
            target.with(|it| it.create_dir_all(&target.path))
        }
        Command::Mkdir { target, parents: false } => target.with(|it| it.create_dir(&target.path)),
        Command::Ln { target, link, symbolic: true } => {
            target.with(|files| files.symlink(&target.path, link))
        }
        Command::Ln { target, link, symbolic: false } => {
            target.with(|files| files.hard_link(&target.path, link))
        }
        Command::Mv { target, new_path } => target.with(|it| it.rename(&target.path, new_path)),
        Command::Rm { target, recursive, force } => target.with(|files| {
            let path = &target.path;
            match if recursive { files.remove_all(path) } else { files.remove(path) } {
                Err(Error::Guest(cause)) if force && cause.kind() == ErrorKind::NotFound => Ok(()),
                removed => removed,
            }
        }),
        Command::Watch(args) => watch::run(&args),
        Command::Read(args) => content::read(&args),
        Command::Write(args) => content::write(&args),
    }
    .map(|()| status::SUCCESS)
}
