//! Words: where they end, and what their quotes, escapes and variables stand for.

use std::iter::Peekable;
use std::str::Chars;

use crate::error::{Result, invalid, quoted};
use crate::pattern::Glob;

const MAX_LEN: usize = 1 << 20;
const MAX_NESTING: usize = 32;
/// Bounds the time that `${NAME/PATTERN/TEXT}` and the like take.
const MAX_MATCHED_LEN: usize = 4096;

/// The start of `text` up to a space that is outside quotes. `<< NAME` is one word.
pub(super) fn first(text: &str, escape: char) -> &str {
    let (mut quote, mut characters) = (None, text.char_indices());
    let operator = text.trim_start_matches(|it: char| it.is_ascii_digit());
    let name =
        operator.strip_prefix("<<").map(|it| it.strip_prefix('-').unwrap_or(it).trim_start());
    let name_start = name.map_or(0, |name| text.len() - name.len());
    while let Some((index, character)) = characters.next() {
        match (character, quote) {
            _ if character == escape && quote != Some('\'') => drop(characters.next()),
            ('"' | '\'', None) => quote = Some(character),
            _ if quote == Some(character) => quote = None,
            (_, None) if character.is_whitespace() && index >= name_start => return &text[..index],
            _ => {}
        }
    }
    text
}

pub(super) fn split(mut text: &str, escape: char) -> Vec<&str> {
    let mut words = Vec::new();
    loop {
        text = text.trim_start();
        let word = first(text, escape);
        if word.is_empty() {
            return words;
        }
        words.push(word);
        text = &text[word.len()..];
    }
}

/// Gives the value of a variable, if it is set.
pub(crate) type Variables<'a> = dyn Fn(&str) -> Option<String> + 'a;

/// Takes the quotes and escapes out of a word, and puts in the values of its variables.
pub(crate) fn expand(word: &str, escape: char, variables: &Variables) -> Result<String> {
    Expansion { rest: word.chars().peekable(), escape, variables, depth: 0 }.until(None, Mode::Word)
}

/// The same for the content of a heredoc, in which quotes are plain text.
pub(crate) fn expand_heredoc(content: &str, variables: &Variables) -> Result<String> {
    let rest = content.chars().peekable();
    Expansion { rest, escape: '\\', variables, depth: 0 }.until(None, Mode::Heredoc)
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Word,
    /// A word whose escapes are left for a glob to read.
    Pattern,
    DoubleQuoted,
    Heredoc,
}

struct Expansion<'a> {
    rest: Peekable<Chars<'a>>,
    escape: char,
    variables: &'a Variables<'a>,
    depth: usize,
}

impl Expansion<'_> {
    fn until(&mut self, end: Option<char>, mode: Mode) -> Result<String> {
        let (mut text, has_quotes) = (String::new(), matches!(mode, Mode::Word | Mode::Pattern));
        loop {
            match self.rest.next() {
                found if found == end => return Ok(text),
                None => {
                    return invalid(format!("a closing {} is missing", end.unwrap_or_default()));
                }
                Some('$') => text += &self.variable()?,
                Some('"') if has_quotes => text += &self.until(Some('"'), Mode::DoubleQuoted)?,
                Some('\'') if has_quotes => {
                    text.extend(std::iter::from_fn(|| self.rest.next_if(|&next| next != '\'')));
                    if self.rest.next().is_none() {
                        return invalid("a closing ' is missing");
                    }
                }
                Some(character) if character == self.escape => self.add_escaped(&mut text, mode),
                Some(character) => text.push(character),
            }
            if text.len() > MAX_LEN {
                return invalid(format!("a value is longer than {} MiB", MAX_LEN >> 20));
            }
        }
    }

    fn add_escaped(&mut self, text: &mut String, mode: Mode) {
        let escape = self.escape;
        let escaped = self.rest.next_if(|&next| match mode {
            Mode::Word | Mode::Pattern => true,
            Mode::DoubleQuoted => ['$', '"', escape].contains(&next),
            Mode::Heredoc => ['$', '`', '\n', escape].contains(&next),
        });
        match (mode, escaped) {
            (Mode::Pattern, Some(next)) => text.extend(['\\', next]),
            (Mode::Word | Mode::Pattern, None) | (Mode::Heredoc, Some('\n')) => {}
            (_, next) => text.push(next.unwrap_or(escape)),
        }
    }

    /// Reads what follows a `$`.
    fn variable(&mut self) -> Result<String> {
        let has_braces = self.rest.next_if_eq(&'{').is_some();
        let name = self.name();
        let value = (self.variables)(&name);
        match (has_braces, name.is_empty()) {
            (false, true) => Ok("$".into()),
            (false, false) => Ok(value.unwrap_or_default()),
            (true, true) => invalid("`${` needs the name of a variable after it"),
            (true, false) if self.depth == MAX_NESTING => {
                invalid(format!("variables are nested more than {MAX_NESTING} deep"))
            }
            (true, false) => {
                self.depth += 1;
                let modified = self.modify(&name, value);
                self.depth -= 1;
                modified
            }
        }
    }

    fn name(&mut self) -> String {
        if let Some(special) = self.rest.next_if(|&first| "@*#?-$!".contains(first)) {
            return special.into();
        }
        let is_number = self.rest.peek().is_some_and(char::is_ascii_digit);
        let belongs =
            |it: &char| it.is_ascii_digit() || !is_number && (it.is_alphabetic() || *it == '_');
        std::iter::from_fn(|| self.rest.next_if(belongs)).collect()
    }

    /// Reads from the end of a name up to the closing brace.
    fn modify(&mut self, name: &str, value: Option<String>) -> Result<String> {
        let has_colon = self.rest.next_if_eq(&':').is_some();
        let value = value.filter(|value| !(has_colon && value.is_empty()));
        match self.rest.next() {
            Some('}') if !has_colon => Ok(value.unwrap_or_default()),
            Some(operator @ ('-' | '+' | '?')) => {
                let word = self.until(Some('}'), Mode::Word)?;
                match (operator, value) {
                    ('+', None) => Ok(String::new()),
                    ('+', Some(_)) | ('-', None) => Ok(word),
                    (_, Some(value)) => Ok(value),
                    (_, None) if word.is_empty() => invalid(format!("{name} has no value")),
                    (_, None) => invalid(format!("{name} has no value: {}", quoted(word))),
                }
            }
            Some(operator @ ('#' | '%' | '/')) if !has_colon => {
                let is_doubled = self.rest.next_if_eq(&operator).is_some();
                let pattern =
                    self.until(Some(if operator == '/' { '/' } else { '}' }), Mode::Pattern)?;
                let value = Vec::from_iter(value.unwrap_or_default().chars());
                if value.len() + pattern.len() > MAX_MATCHED_LEN {
                    return invalid(format!(
                        "{name} and its pattern exceed {MAX_MATCHED_LEN} characters"
                    ));
                }
                let glob = Glob::new(&pattern)?;
                Ok(match operator {
                    '#' => without_prefix(&value, &glob, is_doubled).iter().collect(),
                    '%' => {
                        let backwards = Vec::from_iter(value.into_iter().rev());
                        without_prefix(&backwards, &glob.reversed(), is_doubled)
                            .iter()
                            .rev()
                            .collect()
                    }
                    _ => replace(&value, &glob, &self.until(Some('}'), Mode::Word)?, is_doubled),
                })
            }
            Some(_) => invalid(format!("Docker has no such modifier as that in ${{{name}...}}")),
            None => invalid("a closing } is missing"),
        }
    }
}

fn without_prefix<'a>(value: &'a [char], glob: &Glob, is_longest: bool) -> &'a [char] {
    let lens = glob.prefix_lens(value);
    &value[*if is_longest { lens.last() } else { lens.first() }.unwrap_or(&0)..]
}

fn replace(mut value: &[char], glob: &Glob, replacement: &str, is_global: bool) -> String {
    let mut text = String::new();
    while !value.is_empty() && text.len() <= MAX_LEN {
        let Some(&len @ 1..) = glob.prefix_lens(value).last() else {
            text.push(value[0]);
            value = &value[1..];
            continue;
        };
        text += replacement;
        value = &value[len..];
        if !is_global {
            break;
        }
    }
    text.extend(value);
    text
}
