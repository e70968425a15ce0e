//! Plans the instructions that change files: RUN, COPY, ADD and WORKDIR.

use std::collections::BTreeMap;

use super::Planner;
use super::scope::Scope;
use crate::chmod;
use crate::dockerfile::{Command, Flags, Heredoc, Kind, words};
use crate::error::{Result, invalid, quoted, unsupported};
use crate::pattern::Exclusions;
use crate::step::{Action, Copy, Mount, MountKind, Run, Workdir};

impl Planner<'_, '_> {
    /// `stage` is the place in the file of the instruction's stage.
    pub(super) fn action(
        &mut self,
        kind: &Kind,
        scope: &Scope,
        stage: usize,
    ) -> Result<Option<Action>> {
        Ok(Some(match kind {
            Kind::Run { flags, command, heredocs } => {
                let (argv, script) = command_line(command, heredocs, scope)?;
                Action::Run(Run { argv, script, ..self.run(flags, scope, stage)? })
            }
            Kind::Copy { is_add, flags, paths, heredocs } => {
                let mut copy = self.copy(*is_add, flags, scope, stage)?;
                self.add_paths(&mut copy, paths, heredocs, scope)?;
                check_sources(&copy, *is_add, flags)?;
                Action::Copy(copy)
            }
            Kind::Workdir(_) => Action::Workdir(Workdir {
                path: scope.absolute(""),
                user: scope.config.user.clone(),
            }),
            _ => return Ok(None),
        }))
    }

    fn flag(&mut self, flags: &Flags, name: &str, scope: &Scope) -> Result<Option<String>> {
        let value = flags.get(name).map(|word| self.expand(word, scope)).transpose()?;
        Ok(value.filter(|value| !value.is_empty()))
    }

    /// All of a RUN but its command.
    fn run(&mut self, flags: &Flags, scope: &Scope, stage: usize) -> Result<Run> {
        if flags.get("device").is_some() {
            return unsupported("RUN --device");
        }
        // A step is root in a VM of its own either way.
        if !matches!(flags.get("security"), None | Some("sandbox" | "insecure")) {
            return invalid("--security is `sandbox` or `insecure`");
        }
        let is_offline = match self.flag(flags, "network", scope)?.as_deref() {
            None | Some("default") => false,
            Some("none") => true,
            Some("host") => return unsupported("RUN --network=host"),
            Some(_) => return invalid("--network is `default` or `none`"),
        };
        let mounts = flags.all("mount").map(|word| self.mount(word, scope, stage));
        let mut mounts = mounts.collect::<Result<Vec<_>>>()?;
        mounts.sort_by(|a, b| a.target.cmp(&b.target));
        Ok(Run {
            argv: Vec::new(),
            script: None,
            env: scope.variables(),
            proxies: self.proxies(),
            user: scope.config.user.clone(),
            workdir: scope.absolute(""),
            mounts,
            is_offline,
        })
    }

    fn mount(&mut self, word: &str, scope: &Scope, stage: usize) -> Result<Mount> {
        let mut options = MountOptions::parse(&self.expand(word, scope)?);
        let (kind, target) = (options.take("type"), options.take("target"));
        let kind = match kind.as_deref().unwrap_or("bind") {
            "bind" => {
                let from =
                    options.take("from").map(|name| self.source(&name, stage)).transpose()?;
                let sources = vec![options.take("source").unwrap_or_default()];
                let copy = Copy {
                    from,
                    sources,
                    destination: MountKind::BOUND.into(),
                    includes_top: true,
                    ..Copy::default()
                };
                let is_writable = options.switch("rw")?.or(options.switch("ro")?.map(|it| !it));
                MountKind::Bind { copy, is_writable: is_writable.unwrap_or(false) }
            }
            "cache" => {
                // One step runs at a time.
                options.take("sharing");
                MountKind::Cache {
                    id: options.take("id").or(target.clone()).unwrap_or_default(),
                    mode: options.number("mode", 8)?.unwrap_or(0o755),
                    uid: options.number("uid", 10)?.unwrap_or(0),
                    gid: options.number("gid", 10)?.unwrap_or(0),
                }
            }
            "tmpfs" => {
                let size = options.take("size").map(|size| format!("size={size}"));
                MountKind::Tmpfs {
                    options: size.unwrap_or_default().trim_end_matches(['i', 'b', 'B']).into(),
                }
            }
            kind @ ("secret" | "ssh") => return unsupported(format!("RUN --mount=type={kind}")),
            other => return invalid(format!("{} is not a type of mount", quoted(other))),
        };
        if let Some(option) = options.0.keys().next() {
            return unsupported(format!("the option {} in this --mount", quoted(option)));
        }
        match target.map(|target| scope.absolute(&target)) {
            Some(target) if target != "/" => Ok(Mount { target, kind }),
            _ => invalid("a --mount needs a target other than /"),
        }
    }

    /// All of a COPY or an ADD but its paths.
    fn copy(&mut self, is_add: bool, flags: &Flags, scope: &Scope, stage: usize) -> Result<Copy> {
        let chmod = self.flag(flags, "chmod", scope)?;
        if let Some(mode) = chmod.as_ref().filter(|mode| chmod::apply(mode, 0, false).is_none()) {
            return invalid(format!("{} is not a mode, such as 644 or u+x", quoted(mode)));
        }
        let excludes = flags.all("exclude").map(|word| self.expand(word, scope));
        let excludes = excludes.collect::<Result<Vec<_>>>()?;
        excludes.iter().try_for_each(|pattern| Exclusions::default().add(pattern))?;
        if flags.get("from").is_some_and(|name| name.contains('$')) {
            return invalid("--from takes no variable; name a stage whose FROM has it");
        }
        let from = self.flag(flags, "from", scope)?;
        let mut switch =
            |name| self.flag(flags, name, scope)?.map(|it| boolean(name, &it)).transpose();
        Ok(Copy {
            keeps_parents: switch("parents")?.unwrap_or(false),
            unpacks: switch("unpack")?.unwrap_or(is_add),
            replaces_any_kind: switch("link")?.unwrap_or(false),
            from: from.map(|name| self.source(&name, stage)).transpose()?,
            chown: self.flag(flags, "chown", scope)?,
            chmod,
            excludes,
            ..Copy::default()
        })
    }

    fn add_paths(
        &mut self,
        copy: &mut Copy,
        paths: &[String],
        heredocs: &[Heredoc],
        scope: &Scope,
    ) -> Result<()> {
        for word in
            paths.iter().filter(|it| heredocs.is_empty() || Heredoc::opened_by(it).is_none())
        {
            copy.sources.push(self.expand(word, scope)?);
        }
        let destination = copy.sources.pop().unwrap_or_default();
        copy.is_into_directory = matches!(destination.rsplit('/').next(), Some("" | "." | ".."));
        copy.destination = scope.absolute(&destination);
        for Heredoc { name, content, expands, .. } in heredocs {
            let content = match expands {
                true => self.counted(words::expand_heredoc(content, &|name| scope.get(name))?)?,
                false => content.clone(),
            };
            copy.inline.push((name.clone(), content));
        }
        Ok(())
    }
}

fn check_sources(copy: &Copy, is_add: bool, flags: &Flags) -> Result<()> {
    let is_remote = |source: &&String| source.contains("://") || source.starts_with("git@");
    match copy.sources.iter().find(is_remote) {
        Some(_) if is_add => unsupported(
            "ADD from a URL or a Git repository; download it in a RUN, or into the context",
        ),
        Some(source) => invalid(format!("COPY takes no URL, such as {}", quoted(source))),
        None if flags.get("checksum").is_some() => invalid("--checksum is only for a URL"),
        None => Ok(()),
    }
}

/// The arguments of a RUN, and any script that they run.
fn command_line(
    command: &Command,
    heredocs: &[Heredoc],
    scope: &Scope,
) -> Result<(Vec<String>, Option<String>)> {
    let (line, script) = match (command, heredocs) {
        (Command::Exec(argv), _) if argv.is_empty() => return invalid("RUN needs a command"),
        (Command::Exec(argv), _) => return Ok((argv.clone(), None)),
        (Command::Shell(line), [only]) if Heredoc::opened_by(line).is_some() => {
            match only.content.starts_with("#!") {
                true => (Run::SCRIPT.into(), Some(only.content.clone())),
                false => (only.content.clone(), None),
            }
        }
        (Command::Shell(line), all) => {
            (all.iter().fold(line.clone(), |line, heredoc| line + &heredoc.as_written()), None)
        }
    };
    Ok((scope.argv(&Command::Shell(line)), script))
}

fn boolean(name: &str, value: &str) -> Result<bool> {
    value.to_lowercase().parse().or_else(|_| invalid(format!("`{name}` is true or false")))
}

/// The options of a `--mount` that have yet to be used.
struct MountOptions(BTreeMap<String, String>);

impl MountOptions {
    fn parse(text: &str) -> Self {
        let option = |field: &str| {
            let (name, value) = field.split_once('=').unwrap_or((field, "true"));
            let name = match &*name.to_lowercase() {
                "dst" | "destination" => "target".into(),
                "src" => "source".into(),
                "readwrite" => "rw".into(),
                "readonly" => "ro".into(),
                name => name.to_owned(),
            };
            (name, value.into())
        };
        Self(text.split(',').filter(|field| !field.is_empty()).map(option).collect())
    }

    fn take(&mut self, name: &str) -> Option<String> {
        self.0.remove(name)
    }

    fn switch(&mut self, name: &str) -> Result<Option<bool>> {
        self.take(name).map(|value| boolean(name, &value)).transpose()
    }

    fn number(&mut self, name: &str, radix: u32) -> Result<Option<u32>> {
        let number = self.take(name).map(|value| u32::from_str_radix(&value, radix));
        number.transpose().or_else(|_| invalid(format!("a mount's `{name}` is a number")))
    }
}
