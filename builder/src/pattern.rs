//! Docker's patterns: the wildcards of a source, `--exclude`, and the lines of `.dockerignore`.

use crate::error::{Result, invalid, quoted};
use crate::paths::{clean, components};
use crate::text::Text;

#[derive(Clone, Debug, PartialEq)]
enum Token {
    Character(char),
    AnyCharacter,
    Class { is_negated: bool, ranges: Vec<(char, char)> },
    Star,
}

impl Token {
    fn accepts(&self, found: char) -> bool {
        match self {
            Self::Character(wanted) => *wanted == found,
            Self::AnyCharacter | Self::Star => true,
            Self::Class { is_negated, ranges } => {
                ranges.iter().any(|&(low, high)| (low..=high).contains(&found)) != *is_negated
            }
        }
    }
}

/// A pattern for one name, as Go's `filepath.Match` takes it.
#[derive(Clone, Debug)]
pub(crate) struct Glob(Vec<Token>);

impl Glob {
    pub(crate) fn has_wildcard(text: &[u8]) -> bool {
        text.iter().any(|byte| b"*?[".contains(byte))
    }

    pub(crate) fn new(text: &str) -> Result<Self> {
        match tokens(text) {
            Some(tokens) => Ok(Self(tokens)),
            None => invalid(format!("the pattern {} is malformed", quoted(text))),
        }
    }

    pub(crate) fn matches(&self, name: &[u8]) -> bool {
        let name = String::from_utf8_lossy(name);
        let (mut tokens, mut rest) = (&self.0[..], name.chars());
        // What follows the last star, and the text that this was last tried on.
        let mut retry = None;
        loop {
            if let [Token::Star, after @ ..] = tokens {
                (tokens, retry) = (after, Some((after, rest.clone())));
                continue;
            }
            match (tokens.first(), rest.next(), &mut retry) {
                (None, None, _) => return true,
                (Some(token), Some(found), _) if token.accepts(found) => tokens = &tokens[1..],
                (_, Some(_), Some((after, tried))) => {
                    tried.next();
                    (tokens, rest) = (*after, tried.clone());
                }
                _ => return false,
            }
        }
    }

    /// The lengths of the starts of `text` that it matches, the shortest first.
    pub(crate) fn prefix_lens(&self, text: &[char]) -> Vec<usize> {
        let mut ends = vec![0];
        for token in &self.0 {
            ends = match (token, ends.first()) {
                (Token::Star, Some(&first)) => (first..=text.len()).collect(),
                _ => {
                    ends.retain(|&end| text.get(end).is_some_and(|&found| token.accepts(found)));
                    ends.into_iter().map(|end| end + 1).collect()
                }
            };
        }
        ends
    }

    pub(crate) fn reversed(mut self) -> Self {
        self.0.reverse();
        self
    }
}

fn tokens(text: &str) -> Option<Vec<Token>> {
    let (mut tokens, mut rest) = (Vec::new(), text.chars().peekable());
    while let Some(character) = rest.next() {
        tokens.push(match character {
            '*' => Token::Star,
            '?' => Token::AnyCharacter,
            '\\' => Token::Character(rest.next()?),
            '[' => {
                let (is_negated, mut ranges) = (rest.next_if_eq(&'^').is_some(), Vec::new());
                while ranges.is_empty() || rest.next_if_eq(&']').is_none() {
                    rest.next_if_eq(&'\\');
                    let low = rest.next()?;
                    let is_range =
                        rest.clone().nth(1) != Some(']') && rest.next_if_eq(&'-').is_some();
                    ranges.push((low, if is_range { rest.next()? } else { low }));
                }
                Token::Class { is_negated, ranges }
            }
            other => Token::Character(other),
        });
    }
    Some(tokens)
}

#[derive(Clone, Debug)]
enum Segment {
    /// `**`: any number of names, or none.
    AnyDepth,
    Name(Glob),
}

/// A pattern for a path, which also matches all that is below such a path.
#[derive(Clone, Debug)]
pub(crate) struct Pattern(Vec<Segment>);

impl Pattern {
    pub(crate) fn new(text: &str) -> Result<Self> {
        let mut segments = Vec::new();
        for name in components(&clean(text.as_bytes())).map(String::from_utf8_lossy) {
            if name.starts_with("**") {
                segments.push(Segment::AnyDepth);
            }
            if name != "**" {
                segments.push(Segment::Name(Glob::new(&name)?));
            }
        }
        // `a/**` is what `a` holds, and not `a` itself.
        if let Some(last @ Segment::AnyDepth) = segments.last_mut() {
            *last = Segment::Name(Glob(vec![Token::Star]));
        }
        Ok(Self(segments))
    }

    /// Whether it is the root itself.
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn matches(&self, path: &[u8]) -> bool {
        let (mut segments, mut rest) = (&self.0[..], path.split(|&byte| byte == b'/'));
        let mut retry = None;
        loop {
            let glob = match segments {
                [] => return true,
                [Segment::Name(glob), ..] => glob,
                [Segment::AnyDepth, after @ ..] => {
                    (segments, retry) = (after, Some((after, rest.clone())));
                    continue;
                }
            };
            match (rest.next(), &mut retry) {
                (Some(name), _) if glob.matches(name) => segments = &segments[1..],
                (Some(_), Some((after, tried))) => {
                    tried.next();
                    (segments, rest) = (*after, tried.clone());
                }
                _ => return false,
            }
        }
    }

    /// If not, `directory` does not have to be searched.
    pub(crate) fn may_match_below(&self, directory: &[u8]) -> bool {
        for (segment, name) in self.0.iter().zip(components(directory)) {
            match segment {
                Segment::AnyDepth => return true,
                Segment::Name(glob) if !glob.matches(name) => return false,
                Segment::Name(_) => {}
            }
        }
        true
    }
}

/// Patterns of what to leave out. Those with `!` are exceptions, and the last to match decides.
#[derive(Debug, Default)]
pub(crate) struct Exclusions(Vec<(Pattern, bool)>);

impl Exclusions {
    pub(crate) fn of_ignore_file(text: &Text) -> Result<Self> {
        let mut exclusions = Self::default();
        for (number, line) in text.lines().filter(|(_, line)| !line.starts_with('#')) {
            text.check(line).and_then(|()| exclusions.add(line)).map_err(|it| it.at(number))?;
        }
        Ok(exclusions)
    }

    pub(crate) fn add(&mut self, text: &str) -> Result<()> {
        let exception = text.trim().strip_prefix('!');
        if exception == Some("") {
            return invalid("`!` needs a pattern after it");
        }
        let pattern = Pattern::new(exception.unwrap_or(text).trim())?;
        if !pattern.is_empty() {
            self.0.push((pattern, exception.is_some()));
        }
        Ok(())
    }

    pub(crate) fn excludes(&self, path: &[u8]) -> bool {
        let last = self.0.iter().rfind(|(pattern, _)| pattern.matches(path));
        !path.is_empty() && last.is_some_and(|(_, is_exception)| !is_exception)
    }

    /// Whether an excluded directory may hold something that is not.
    pub(crate) fn may_spare_below(&self, directory: &[u8]) -> bool {
        self.0.iter().any(|(it, is_exception)| *is_exception && it.may_match_below(directory))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_glob_matches_as_gos_does() {
        for (glob, matching, others) in [
            ("*", "a .a", ""),
            ("a*b*c", "abc aXbbYcc", "ab abcd"),
            ("?.txt", "a.txt é.txt", ".txt ab.txt"),
            ("[a-c]x[^0-9]", "axa cxé", "dxa ax1 ax"),
            ("arr[[]0].txt", "arr[0].txt", "arr0.txt"),
            ("[a-]\\*", "a* -*", "ab"),
        ] {
            let glob = Glob::new(glob).unwrap();
            for (names, is_match) in [(matching, true), (others, false)] {
                for name in names.split_whitespace() {
                    let characters = Vec::from_iter(name.chars());
                    assert_eq!(glob.matches(name.as_bytes()), is_match, "{glob:?} {name}");
                    assert_eq!(glob.prefix_lens(&characters).contains(&characters.len()), is_match);
                }
            }
        }
        assert!(["[", "[a", "[]", "a\\"].iter().all(|glob| Glob::new(glob).is_err()));
    }

    /// The first four are the examples in Docker's manual.
    #[test]
    fn an_ignore_file_means_what_docker_documents() {
        for (file, excluded, kept) in [
            (
                "# comment\n*/temp*\n*/*/temp*\ntemp?",
                "somedir/temporary.txt somedir/temp/a somedir/subdir/temporary.txt tempa",
                "temporary.txt a/b/c/temp #",
            ),
            ("**/*.go", "a.go a/b/c.go a.go/b", "a.gol go"),
            ("*.md\n!README*.md\nREADME-secret.md", "a.md README-secret.md", "README.md a/b.md"),
            ("*.md\nREADME-secret.md\n!README*.md", "a.md", "README-secret.md"),
            ("/a/\n./b/../c\n  d  \n.\n", "a a/x c d", "b x/a"),
            ("*\n! src/**/*.rs", "a src src/a.c", "src/a.rs src/b/c.rs"),
            ("a/**\n**.pyc\nb/**/c/d", "a/x x.pyc x/y.pyc b/c/d b/c/c/d/e", "a b/c b/d"),
        ] {
            let exclusions = Exclusions::of_ignore_file(&Text::decode(file.as_bytes())).unwrap();
            for (paths, is_excluded) in [(excluded, true), (kept, false)] {
                for path in paths.split(' ') {
                    assert_eq!(exclusions.excludes(path.as_bytes()), is_excluded, "{file}: {path}");
                }
            }
        }
    }
}
