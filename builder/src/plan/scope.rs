//! What the instructions of a stage have set so far: its variables and its image's configuration.

use std::collections::BTreeMap;

use calve_image::Config;

use crate::dockerfile::{Command, words};
use crate::error::{Result, invalid, quoted};
use crate::paths;

const DEFAULT_PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const MAX_VARIABLES: usize = 1000;

#[derive(Clone, Debug, Default)]
pub(crate) struct Scope {
    pub(crate) config: Config,
    args: BTreeMap<String, String>,
    /// Whether the command is this stage's own, and not that of its base.
    has_own_cmd: bool,
}

impl Scope {
    /// The one before the first FROM, with the arguments that Docker defines there.
    pub(super) fn global(target: Option<&str>, given: &BTreeMap<String, String>) -> Self {
        let platform = format!("linux/{}", architecture());
        let own =
            [("PLATFORM", &*platform), ("OS", "linux"), ("ARCH", architecture()), ("VARIANT", "")];
        let mut args = BTreeMap::from([("TARGETSTAGE".into(), target.unwrap_or("default").into())]);
        for side in ["BUILD", "TARGET"] {
            for (part, value) in own {
                let name = format!("{side}{part}");
                args.insert(name.clone(), given.get(&name).map_or(value, String::as_str).into());
            }
        }
        Self { args, ..Self::default() }
    }

    pub(super) fn of_image(config: Config) -> Self {
        let mut scope = Self { config, ..Self::default() };
        if scope.get("PATH").is_none() {
            scope.config.env.push(DEFAULT_PATH.into());
        }
        scope
    }

    /// That of a stage which starts from this one.
    pub(super) fn inherited(&self) -> Self {
        Self { has_own_cmd: false, ..self.clone() }
    }

    /// An ENV always overrides an ARG.
    pub(super) fn get(&self, name: &str) -> Option<String> {
        let from_env = self.env().rfind(|(other, _)| *other == name).map(|(_, value)| value);
        from_env.or(self.args.get(name).map(String::as_str)).map(Into::into)
    }

    /// What a RUN gets.
    pub(super) fn variables(&self) -> BTreeMap<String, String> {
        let env = self.env().map(|(name, value)| (name.into(), value.into()));
        self.args.clone().into_iter().chain(env).collect()
    }

    pub(super) fn has_arg(&self, name: &str) -> bool {
        self.args.contains_key(name)
    }

    pub(super) fn expand(&self, word: &str, escape: char) -> Result<String> {
        words::expand(word, escape, &|name| self.get(name))
    }

    pub(super) fn absolute(&self, path: &str) -> String {
        paths::absolute(&self.config.working_dir, path)
    }

    pub(super) fn argv(&self, command: &Command) -> Vec<String> {
        match command {
            Command::Exec(argv) => argv.clone(),
            Command::Shell(line) if self.config.shell.is_empty() => {
                vec!["/bin/sh".into(), "-c".into(), line.clone()]
            }
            Command::Shell(line) => self.config.shell.iter().chain([line]).cloned().collect(),
        }
    }

    /// Without a value, it keeps any that it had.
    pub(super) fn set_arg(&mut self, name: &str, value: Option<String>) -> Result<()> {
        self.check_new(name)?;
        self.args.extend(value.map(|value| (name.into(), value)));
        Ok(())
    }

    pub(super) fn set_env(&mut self, name: &str, value: &str) -> Result<()> {
        self.check_new(name)?;
        let (start, entry) = (format!("{name}="), format!("{name}={value}"));
        match self.config.env.iter_mut().rfind(|old| old.starts_with(&start)) {
            Some(old) => *old = entry,
            None => self.config.env.push(entry),
        }
        Ok(())
    }

    pub(super) fn set_cmd(&mut self, command: &Command) {
        (self.config.cmd, self.has_own_cmd) = (self.argv(command), true);
    }

    pub(super) fn set_entrypoint(&mut self, command: &Command) {
        self.config.entrypoint = self.argv(command);
        if !self.has_own_cmd {
            self.config.cmd.clear();
        }
    }

    /// Takes `PORT` or `FIRST-LAST`, and perhaps `/PROTOCOL`. Docker skips a host's part before it.
    pub(super) fn expose(&mut self, word: &str) -> Result<()> {
        let own = word.rsplit(':').next().unwrap_or(word).to_lowercase();
        let (ports, protocol) = own.split_once('/').unwrap_or((&own, "tcp"));
        let is_range = ports.splitn(2, '-').all(|port| port.parse::<u16>().is_ok());
        if !(is_range && ["tcp", "udp", "sctp"].contains(&protocol)) {
            return invalid(format!("{} is not a port, such as 80 or 53/udp", quoted(word)));
        }
        self.config.exposed_ports.insert(format!("{ports}/{protocol}"));
        Ok(())
    }

    fn env(&self) -> impl DoubleEndedIterator<Item = (&str, &str)> {
        self.config.env.iter().filter_map(|entry| entry.split_once('='))
    }

    fn check_new(&self, name: &str) -> Result<()> {
        if name.is_empty() || name.contains('=') {
            return invalid(format!("{} is not the name of a variable", quoted(name)));
        }
        if self.args.len() + self.config.env.len() >= MAX_VARIABLES && self.get(name).is_none() {
            return invalid(format!("there are more than {MAX_VARIABLES} variables"));
        }
        Ok(())
    }
}

/// This host's architecture, as images name it.
fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

/// Takes `[linux/]ARCHITECTURE[/VARIANT]`, or `linux` alone.
pub(super) fn is_own_platform(platform: &str) -> bool {
    let platform = platform.to_lowercase();
    let rest = platform.strip_prefix("linux/").unwrap_or(&platform);
    ["linux", architecture(), std::env::consts::ARCH]
        .contains(&rest.split('/').next().unwrap_or(rest))
}
