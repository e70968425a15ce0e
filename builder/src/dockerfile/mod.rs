//! The syntax of a Dockerfile, as Docker's reference and BuildKit's parser have it.
//!
//! The crate `parse-dockerfile` 0.1.9 takes a RUN's heredoc only at its start and only one, and
//! leaves continuations, pairs, quotes and variables to its caller, which is most of this module.

mod instruction;
mod lines;
#[cfg(test)]
mod tests;
pub(crate) mod words;

pub(crate) use self::instruction::{Command, Flags, Instruction, Kind};
pub(crate) use self::lines::Heredoc;
use crate::error::{Result, invalid, quoted};
use crate::text::Text;

const MAX_STAGES: usize = 128;

/// The instructions of a Dockerfile. Their words still have their quotes and variables.
#[derive(Debug, PartialEq)]
pub(crate) struct Dockerfile {
    pub(crate) escape: char,
    /// The ARG instructions before the first FROM.
    pub(crate) globals: Vec<Instruction>,
    /// There is at least one.
    pub(crate) stages: Vec<Stage>,
}

/// A FROM, and the instructions up to the next.
#[derive(Debug, PartialEq)]
pub(crate) struct Stage {
    pub(crate) line: usize,
    pub(crate) image: String,
    pub(crate) platform: Option<String>,
    /// In lower case.
    pub(crate) name: Option<String>,
    pub(crate) instructions: Vec<Instruction>,
}

impl Dockerfile {
    pub(crate) fn parse(text: &Text) -> Result<Self> {
        let escape = lines::read_directives(text)?;
        let mut file = Self { escape, globals: Vec::new(), stages: Vec::new() };
        for instruction in instructions(text, escape)? {
            let line = instruction.line;
            file.add(instruction).map_err(|error| error.at(line))?;
        }
        if file.stages.is_empty() {
            return invalid("the Dockerfile has no FROM");
        }
        Ok(file)
    }

    /// The stage with this name, in any case.
    pub(crate) fn stage_named(&self, name: &str) -> Option<usize> {
        self.stages.iter().position(|stage| stage.name.as_deref() == Some(&name.to_lowercase()))
    }

    fn add(&mut self, instruction: Instruction) -> Result<()> {
        match (instruction.kind, self.stages.last_mut()) {
            (Kind::From { image, platform, name }, _) => {
                if let Some(name) = name.as_ref().filter(|name| self.stage_named(name).is_some()) {
                    return invalid(format!("an earlier stage is also called {}", quoted(name)));
                }
                if self.stages.len() == MAX_STAGES {
                    return invalid(format!("there are more than {MAX_STAGES} stages"));
                }
                let line = instruction.line;
                self.stages.push(Stage { line, image, platform, name, instructions: Vec::new() });
            }
            (kind, Some(stage)) => stage.instructions.push(Instruction { kind, ..instruction }),
            (kind @ Kind::Arg(_), None) => self.globals.push(Instruction { kind, ..instruction }),
            (_, None) => return invalid("only ARG may come before the first FROM"),
        }
        Ok(())
    }
}

fn instructions(text: &Text, escape: char) -> Result<Vec<Instruction>> {
    let parse = |line: lines::Line| {
        let number = line.number;
        Instruction::parse(line, escape).map_err(|error| error.at(number))
    };
    lines::join(text, escape)?.into_iter().map(parse).collect()
}

/// The instruction of a base image's ONBUILD, which counts as being on the line of the FROM.
pub(crate) fn parse_trigger(trigger: &str, line: usize) -> Result<Instruction> {
    match instructions(&Text::decode(trigger.as_bytes()), '\\').map(<[_; 1]>::try_from) {
        Ok(Ok([Instruction { kind, text, .. }])) if !matches!(kind, Kind::From { .. }) => {
            Ok(Instruction { line, text: format!("ONBUILD {text}"), kind })
        }
        _ => invalid(format!("the image's ONBUILD {} is malformed", quoted(trigger))),
    }
}
