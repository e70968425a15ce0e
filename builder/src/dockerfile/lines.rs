//! From the lines of a file to those of its instructions: directives, comments, continuations and
//! heredocs.

use super::words;
use crate::error::{Result, invalid, quoted, unsupported};
use crate::text::Text;

/// One instruction, with its continuations joined.
pub(super) struct Line {
    pub(super) number: usize,
    pub(super) text: String,
    pub(super) heredocs: Vec<Heredoc>,
}

/// The lines that follow a `<<NAME`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Heredoc {
    pub(crate) name: String,
    /// Without the leading tabs, if it was `<<-NAME`.
    pub(crate) content: String,
    /// Whether the name has no quotes.
    pub(crate) expands: bool,
    strips_tabs: bool,
}

impl Heredoc {
    /// The heredoc that a word opens, with no content yet.
    pub(crate) fn opened_by(word: &str) -> Option<Self> {
        let rest = word.trim_start_matches(|it: char| it.is_ascii_digit()).strip_prefix("<<")?;
        let written = rest.strip_prefix('-').unwrap_or(rest).trim_start();
        let name = written.replace(['"', '\'', '\\'], "");
        let (expands, strips_tabs) = (name == written, rest.starts_with('-'));
        let is_one = !name.is_empty() && !name.contains('<') && words::split(word, '\\').len() == 1;
        is_one.then(|| Self { name, content: String::new(), expands, strips_tabs })
    }

    /// The lines that a shell reads it from, with a line break before them.
    pub(crate) fn as_written(&self) -> String {
        format!("\n{}{}", self.content, self.name)
    }
}

/// Checks the directives at the top, and returns the escape character.
pub(super) fn read_directives(text: &Text) -> Result<char> {
    let (mut escape, mut seen) = ('\\', Vec::new());
    for (number, line) in text.lines() {
        let directive = line.trim_start().strip_prefix('#').and_then(|it| it.split_once('='));
        let Some((key, value)) = directive else { break };
        let (key, value) = (key.trim().to_lowercase(), value.trim());
        let checked = match (&*key, value) {
            _ if seen.contains(&key) => invalid(format!("there is a second {key} directive")),
            ("escape", "\\") | ("check", _) => Ok(escape),
            ("escape", "`") => Ok('`'),
            ("escape", _) => invalid("the escape character must be \\ or `"),
            ("syntax", image) if image.contains("docker/dockerfile") => Ok(escape),
            ("syntax", image) => unsupported(format!("the syntax {}", quoted(image))),
            _ => break,
        };
        escape = checked.map_err(|error| error.at(number))?;
        seen.push(key);
    }
    Ok(escape)
}

pub(super) fn join(file: &Text, escape: char) -> Result<Vec<Line>> {
    let is_content =
        |(_, line): &(usize, &str)| !matches!(line.trim().chars().next(), None | Some('#'));
    let (mut lines, mut joined) = (file.lines(), Vec::new());
    while let Some((number, mut line)) = lines.find(is_content) {
        let mut text = String::new();
        while let Some(start) = before_continuation(line, escape) {
            text += start;
            line = lines.find(is_content).map_or("", |(_, line)| line);
        }
        let text = (text + line).trim().to_owned();
        let mut heredocs = heredocs_of(&text);
        let mut read = || {
            file.check(&text)?;
            heredocs.iter_mut().try_for_each(|heredoc| read_content(heredoc, file, &mut lines))
        };
        read().map_err(|error| error.at(number))?;
        if !text.is_empty() {
            joined.push(Line { number, text, heredocs });
        }
    }
    Ok(joined)
}

/// A doubled escape character at the end of a line does not continue it.
fn before_continuation(line: &str, escape: char) -> Option<&str> {
    line.trim_end_matches([' ', '\t']).strip_suffix(escape).filter(|it| !it.ends_with(escape))
}

fn heredocs_of(text: &str) -> Vec<Heredoc> {
    let mut words = words::split(text, '\\').into_iter();
    let keyword = words.find(|word| !word.eq_ignore_ascii_case("ONBUILD")).unwrap_or_default();
    if !["ADD", "COPY", "RUN"].iter().any(|known| keyword.eq_ignore_ascii_case(known)) {
        return Vec::new();
    }
    let (mut heredocs, mut is_arithmetic) = (Vec::new(), false);
    for word in words {
        // There `<<` is a shift.
        let has_unquoted = |text| word.split(['\'', '"']).step_by(2).any(|it| it.contains(text));
        is_arithmetic = (is_arithmetic || has_unquoted("((")) && !has_unquoted("))");
        if !is_arithmetic && !word.ends_with("))") {
            heredocs.extend(Heredoc::opened_by(word));
        }
    }
    heredocs
}

fn read_content<'a>(
    heredoc: &mut Heredoc,
    file: &Text,
    lines: &mut impl Iterator<Item = (usize, &'a str)>,
) -> Result<()> {
    for (number, line) in lines {
        let line = if heredoc.strips_tabs { line.trim_start_matches('\t') } else { line };
        if line == heredoc.name {
            return Ok(());
        }
        file.check(line).map_err(|error| error.at(number))?;
        heredoc.content.extend([line, "\n"]);
    }
    invalid(format!("no line ends the heredoc; it must be exactly {}", quoted(&heredoc.name)))
}
