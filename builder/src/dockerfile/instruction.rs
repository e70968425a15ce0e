//! One instruction: its flags, and its arguments in their JSON or plain forms.

use super::lines::{Heredoc, Line};
use super::words;
use crate::error::{Result, invalid, quoted};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Instruction {
    pub(crate) line: usize,
    /// For showing it: on one line, with its keyword in upper case.
    pub(crate) text: String,
    pub(crate) kind: Kind,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Kind {
    From {
        image: String,
        platform: Option<String>,
        name: Option<String>,
    },
    Run {
        flags: Flags,
        command: Command,
        heredocs: Vec<Heredoc>,
    },
    /// The last path is the destination.
    Copy {
        is_add: bool,
        flags: Flags,
        paths: Vec<String>,
        heredocs: Vec<Heredoc>,
    },
    Arg(Vec<(String, Option<String>)>),
    Env(Vec<(String, String)>),
    Label(Vec<(String, String)>),
    Cmd(Command),
    Entrypoint(Command),
    Shell(Vec<String>),
    User(String),
    Workdir(String),
    StopSignal(String),
    Expose(Vec<String>),
    Volume(Vec<String>),
    OnBuild(String),
    /// MAINTAINER and HEALTHCHECK, which change nothing about a sandbox.
    Ignored,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Command {
    Exec(Vec<String>),
    Shell(String),
}

/// The names and values of an instruction's flags. One that needs no value has `true`.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Flags(Vec<(String, String)>);

impl Flags {
    const SWITCHES: [&str; 4] = ["link", "parents", "unpack", "keep-git-dir"];
    const REPEATABLE: [&str; 3] = ["mount", "exclude", "device"];

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(other, _)| other == name).map(|(_, value)| &**value)
    }

    pub(crate) fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(other, _)| other == name).map(|(_, value)| &**value)
    }

    /// Returns the flags at the start of `text`, and what follows them.
    fn parse<'a>(keyword: &str, mut text: &'a str, escape: char) -> Result<(Self, &'a str)> {
        let known: &[&str] = match keyword {
            "FROM" => &["platform"],
            "RUN" => &["mount", "network", "security", "device"],
            "COPY" => &["from", "chown", "chmod", "link", "parents", "exclude"],
            "ADD" => &["chown", "chmod", "link", "exclude", "unpack", "checksum", "keep-git-dir"],
            "HEALTHCHECK" => &["interval", "timeout", "start-period", "start-interval", "retries"],
            _ => &[],
        };
        let mut flags = Self::default();
        while text.starts_with("--") {
            let word = words::first(text, escape);
            text = text[word.len()..].trim_start();
            let (name, value) = match word[2..].split_once('=') {
                None if word == "--" => break,
                None => (&word[2..], None),
                Some((name, value)) => (name, Some(value)),
            };
            if !known.contains(&name) {
                return invalid(format!("{keyword} has no flag {}", quoted(format!("--{name}"))));
            }
            if !Self::REPEATABLE.contains(&name) && flags.get(name).is_some() {
                return invalid(format!("--{name} is given twice"));
            }
            let Some(value) = value.or(Self::SWITCHES.contains(&name).then_some("true")) else {
                return invalid(format!("--{name} needs a value, as in --{name}=VALUE"));
            };
            flags.0.push((name.into(), value.into()));
        }
        Ok((flags, text))
    }
}

impl Instruction {
    pub(super) fn parse(Line { number, text, heredocs }: Line, escape: char) -> Result<Self> {
        let (keyword, rest) = split_word(&text);
        let keyword = keyword.to_ascii_uppercase();
        let kind = parse_kind(&keyword, rest, heredocs, escape)?;
        let shown: Vec<_> = [&*keyword].into_iter().chain(rest.split_whitespace()).collect();
        Ok(Self { line: number, text: shown.join(" "), kind })
    }
}

fn split_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    (word, rest.trim_start())
}

fn parse_kind(keyword: &str, rest: &str, heredocs: Vec<Heredoc>, escape: char) -> Result<Kind> {
    let (flags, rest) = Flags::parse(keyword, rest, escape)?;
    let words = || words::split(rest, escape).into_iter().map(String::from).collect();
    let command =
        || json(rest).map(|argv| argv.map_or_else(|| Command::Shell(rest.into()), Command::Exec));
    let kind = match keyword {
        "FROM" => parse_from(rest, &flags)?,
        "RUN" => Kind::Run { flags, command: command()?, heredocs },
        "COPY" | "ADD" => {
            let paths = json(rest)?.unwrap_or_else(words);
            if paths.len() < 2 || paths.last().is_some_and(|it| Heredoc::opened_by(it).is_some()) {
                return invalid(format!("{keyword} needs a source, and then a destination"));
            }
            Kind::Copy { is_add: keyword == "ADD", flags, paths, heredocs }
        }
        "ARG" => Kind::Arg(words::split(rest, escape).into_iter().map(declaration).collect()),
        "ENV" => Kind::Env(pairs(keyword, rest, escape)?),
        "LABEL" => Kind::Label(pairs(keyword, rest, escape)?),
        "CMD" => Kind::Cmd(command()?),
        "ENTRYPOINT" => Kind::Entrypoint(command()?),
        "SHELL" => match json(rest)? {
            Some(shell) if !shell.is_empty() => Kind::Shell(shell),
            _ => return invalid(r#"SHELL needs a JSON array, such as ["/bin/bash", "-c"]"#),
        },
        "USER" => Kind::User(rest.into()),
        "WORKDIR" => Kind::Workdir(rest.into()),
        "STOPSIGNAL" => Kind::StopSignal(rest.into()),
        "EXPOSE" => Kind::Expose(words()),
        "VOLUME" => Kind::Volume(json(rest)?.unwrap_or_else(words)),
        "ONBUILD" if !rest.is_empty() => parse_trigger(rest, heredocs, escape)?,
        "HEALTHCHECK" if !["CMD", "NONE"].contains(&&*split_word(rest).0.to_ascii_uppercase()) => {
            return invalid("HEALTHCHECK needs CMD and a command, or NONE");
        }
        "ONBUILD" | "HEALTHCHECK" | "MAINTAINER" => Kind::Ignored,
        _ => return invalid(format!("{} is not an instruction", quoted(keyword))),
    };
    if rest.is_empty() {
        return invalid(format!("{keyword} needs an argument"));
    }
    Ok(kind)
}

/// `None` unless `text` is a JSON array. Docker takes one that is malformed for the plain form.
fn json(text: &str) -> Result<Option<Vec<String>>> {
    let Ok(items) = serde_json::from_str::<Vec<serde_json::Value>>(text) else { return Ok(None) };
    match items.iter().map(|item| item.as_str().map(String::from)).collect() {
        None => invalid("a JSON array here can hold only strings"),
        strings => Ok(strings),
    }
}

fn parse_from(text: &str, flags: &Flags) -> Result<Kind> {
    let (image, name) = match Vec::from_iter(text.split_whitespace())[..] {
        [image] => (image, None),
        [image, word, name] if word.eq_ignore_ascii_case("AS") => {
            (image, Some(name.to_lowercase()))
        }
        _ => return invalid("write FROM IMAGE, or FROM IMAGE AS NAME"),
    };
    if let Some(name) = &name
        && !(name.starts_with(|first: char| first.is_ascii_lowercase())
            && name.chars().all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it)))
    {
        return invalid("a stage's name has letters, digits and `-_.`, and begins with a letter");
    }
    Ok(Kind::From { image: image.into(), platform: flags.get("platform").map(Into::into), name })
}

fn parse_trigger(text: &str, heredocs: Vec<Heredoc>, escape: char) -> Result<Kind> {
    let (keyword, rest) = split_word(text);
    let keyword = keyword.to_ascii_uppercase();
    if ["ONBUILD", "FROM", "MAINTAINER"].contains(&&*keyword) {
        return invalid(format!("ONBUILD cannot trigger {keyword}"));
    }
    let trigger = heredocs.iter().fold(text.to_owned(), |text, it| text + &it.as_written());
    parse_kind(&keyword, rest, heredocs, escape).map(|_| Kind::OnBuild(trigger))
}

fn declaration(word: &str) -> (String, Option<String>) {
    word.split_once('=')
        .map_or((word.into(), None), |(name, value)| (name.into(), Some(value.into())))
}

/// `NAME=VALUE...`, or the older `NAME VALUE`, whose value is the rest of the line.
fn pairs(keyword: &str, text: &str, escape: char) -> Result<Vec<(String, String)>> {
    let (first, rest) = split_word(text);
    if !words::first(text, escape).contains('=') && !rest.is_empty() {
        return Ok(vec![(first.into(), rest.into())]);
    }
    let pair = |word| match declaration(word) {
        (name, Some(value)) => Ok((name, value)),
        _ => invalid(format!("{keyword} takes NAME=VALUE, and {} has no `=`", quoted(word))),
    };
    words::split(text, escape).into_iter().map(pair).collect()
}
