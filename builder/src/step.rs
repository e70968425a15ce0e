//! The steps that change an image's files, with every variable filled in. What is serialized is
//! what a step's cached result depends on.

use std::collections::BTreeMap;

use serde::Serialize;

#[derive(Debug)]
pub(crate) struct Step {
    pub(crate) line: usize,
    pub(crate) text: String,
    pub(crate) action: Action,
}

#[derive(Debug)]
pub(crate) enum Action {
    Run(Run),
    Copy(Copy),
    Workdir(Workdir),
}

#[derive(Debug, Serialize)]
pub(crate) struct Run {
    pub(crate) argv: Vec<String>,
    /// The content of [`Self::SCRIPT`], if the command is a heredoc that begins with `#!`.
    pub(crate) script: Option<String>,
    pub(crate) env: BTreeMap<String, String>,
    /// More variables, which say how to reach the network and not what to get from it.
    #[serde(skip)]
    pub(crate) proxies: BTreeMap<String, String>,
    pub(crate) user: String,
    pub(crate) workdir: String,
    /// Each comes before those within it.
    pub(crate) mounts: Vec<Mount>,
    pub(crate) is_offline: bool,
}

impl Run {
    pub(crate) const SCRIPT: &str = "/dev/pipes/script";
}

#[derive(Debug, Serialize)]
pub(crate) struct Mount {
    pub(crate) target: String,
    pub(crate) kind: MountKind,
}

#[derive(Debug, Serialize)]
pub(crate) enum MountKind {
    /// Shows a copy, whose destination is [`MountKind::BOUND`] in an empty root.
    Bind {
        copy: Copy,
        is_writable: bool,
    },
    Cache {
        id: String,
        mode: u32,
        uid: u32,
        gid: u32,
    },
    Tmpfs {
        options: String,
    },
}

impl MountKind {
    pub(crate) const BOUND: &str = "/bound";
}

#[derive(Debug, Default, Serialize)]
pub(crate) struct Copy {
    /// The planned stage that has the sources. Otherwise the context has them.
    #[serde(skip)]
    pub(crate) from: Option<usize>,
    pub(crate) sources: Vec<String>,
    /// The name and the content of each heredoc.
    pub(crate) inline: Vec<(String, String)>,
    pub(crate) destination: String,
    /// Whether the destination was written as a directory.
    pub(crate) is_into_directory: bool,
    pub(crate) chown: Option<String>,
    pub(crate) chmod: Option<String>,
    pub(crate) excludes: Vec<String>,
    pub(crate) keeps_parents: bool,
    pub(crate) unpacks: bool,
    /// With `--link`, a file may take the place of a directory, and the reverse.
    pub(crate) replaces_any_kind: bool,
    /// For a bind mount, a directory is copied with its own owner and mode.
    pub(crate) includes_top: bool,
}

#[derive(Debug, Serialize)]
pub(crate) struct Workdir {
    pub(crate) path: String,
    pub(crate) user: String,
}
