//! Writes E2B's steps as a Dockerfile. A client's text never becomes a line or a flag of it.

use serde::Deserialize;
use serde_json::json;

use super::uploads::file_name;
use crate::fault::{Result, invalid, unsupported};
use crate::http::Extra;
use crate::templates::{ADD_ACCOUNT, DEFAULT_USER};

const MAX_STEPS: usize = 500;
/// Each is a stage, of which a Dockerfile has up to 128.
const MAX_COPIES: usize = 120;
/// The build argument that stands for a line break, which a line cannot hold.
pub(super) const NEWLINE_ARG: &str = "CALVE_NEWLINE";
/// Runs `$0` with bash if the image has it.
const IN_SHELL: &str = r#"[ ! -x /bin/bash ] || exec /bin/bash -c "$0"; exec /bin/sh -c "$0""#;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Step {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    args: Vec<String>,
    pub(super) files_hash: Option<String>,
    force: Option<bool>,
    // These three say how the client has made the upload.
    #[serde(rename = "forceUpload")]
    _force_upload: Option<bool>,
    #[serde(rename = "resolveSymlinks")]
    _resolve_symlinks: Option<bool>,
    #[serde(rename = "gzip")]
    _gzip: Option<bool>,
    #[serde(flatten)]
    extra: Extra,
}

/// What the steps start from.
pub(super) struct Base<'a> {
    pub(super) image: &'a str,
    pub(super) user: &'a str,
    pub(super) has_workdir: bool,
}

/// One instruction.
pub(super) struct Line {
    pub(super) text: String,
    /// What a failure's reason calls the step that it is from.
    pub(super) step: String,
    /// What the log calls it.
    pub(super) heading: Option<String>,
}

pub(super) struct Dockerfile {
    pub(super) lines: Vec<Line>,
    pub(super) has_workdir: bool,
    /// The stages that unpack the uploads, which come first.
    stages: Vec<Line>,
    user: String,
    step: String,
}

impl Dockerfile {
    /// A step that is forced has `nonce` in its cache key, and so have those after it.
    pub(super) fn new(
        base: &Base,
        steps: &[Step],
        start: Option<&str>,
        nonce: &str,
    ) -> Result<Self> {
        if steps.len() > MAX_STEPS {
            return invalid(format!("a template has at most {MAX_STEPS} steps"));
        }
        check_word("an image", base.image, "-_.:/@")?;
        let mut file = Self {
            lines: Vec::new(),
            has_workdir: base.has_workdir,
            stages: Vec::new(),
            user: base.user.into(),
            step: "base".into(),
        };
        file.add(format!("FROM {}", base.image));
        file.add_account(DEFAULT_USER);
        let mut is_forced = false;
        for (index, step) in steps.iter().enumerate() {
            file.step = (index + 1).to_string();
            if step.force == Some(true) && !std::mem::replace(&mut is_forced, true) {
                file.add(format!("ARG CALVE_FORCED={nonce}"));
            }
            file.add_step(step)?;
            let heading =
                format!("[{}/{}] {} {}", file.step, steps.len(), step.kind, step.args.join(" "));
            let changes_files = |line: &&mut Line| {
                ["RUN", "COPY", "WORKDIR"].iter().any(|it| line.text.starts_with(it))
            };
            if let Some(line) =
                file.lines.iter_mut().rev().filter(|it| it.step == file.step).find(changes_files)
            {
                line.heading = Some(format!("{heading:.300}"));
            }
        }
        file.step = "finalize".into();
        file.add("ENTRYPOINT []".into());
        file.add(format!("CMD {}", start.map_or("[]".into(), |text| file.command(text))));
        file.lines.splice(0..0, std::mem::take(&mut file.stages));
        Ok(file)
    }

    pub(super) fn text(&self) -> String {
        self.lines.iter().flat_map(|line| [&line.text, "\n"]).collect()
    }

    fn line(&self, text: String) -> Line {
        Line { text, step: self.step.clone(), heading: None }
    }

    fn add(&mut self, text: String) {
        self.lines.push(self.line(text));
    }

    fn add_step(&mut self, step: &Step) -> Result<()> {
        step.extra.refuse()?;
        match (step.kind.as_str(), &step.args[..]) {
            ("RUN", [text]) => self.add(format!("RUN {}", self.command(text))),
            ("RUN", [text, user]) => {
                check_user(user)?;
                self.add(format!("USER {user}"));
                self.add(format!("RUN {}", self.command(text)));
                self.add(format!("USER {}", self.user));
            }
            ("COPY", [source, destination, options @ ..]) if options.len() <= 2 => {
                let hash = step.files_hash.as_deref().unwrap_or_default();
                self.add_copy(hash, source, destination, options)?;
            }
            ("ENV", pairs) if pairs.len() % 2 == 0 => self.add_env(pairs)?,
            ("WORKDIR", [path]) => {
                self.add(format!("WORKDIR {}", literal(&self.absolute(path))?));
                self.has_workdir = true;
            }
            ("USER", [user]) => {
                check_user(user)?;
                self.user = user.clone();
                let name = user.split(':').next().filter(|name| name.parse::<u32>().is_err());
                self.add_account(name.unwrap_or("root"));
            }
            (kind, args) => {
                return unsupported(format_args!("a step {kind:?} with {} arguments", args.len()));
            }
        }
        Ok(())
    }

    fn add_account(&mut self, name: &str) {
        if name != "root" {
            self.add("USER root".into());
            self.add(format!("RUN {}", json!(["/bin/sh", "-c", ADD_ACCOUNT, "sh", name])));
        }
        self.add(format!("USER {}", self.user));
    }

    /// The arguments that run a client's command, as JSON.
    fn command(&self, text: &str) -> String {
        json!(["/bin/sh", "-c", self.shell_script(), text]).to_string()
    }

    fn shell_script(&self) -> String {
        if self.has_workdir { IN_SHELL.into() } else { format!("cd 2>/dev/null; {IN_SHELL}") }
    }

    /// The same as a line for `sh -c`.
    pub(super) fn shell_line(&self, text: &str) -> String {
        let quote = |text: &str| format!("'{}'", text.replace('\'', r"'\''"));
        format!("exec /bin/sh -c {} {}", quote(&self.shell_script()), quote(text))
    }

    /// Until there is a working directory, a path starts from the user's home.
    fn absolute(&self, path: &str) -> String {
        match self.user.split(':').next().unwrap_or_default() {
            _ if self.has_workdir || path.starts_with('/') => path.into(),
            "root" | "0" => format!("/root/{path}"),
            name => format!("/home/{name}/{path}"),
        }
    }

    fn add_copy(
        &mut self,
        hash: &str,
        source: &str,
        destination: &str,
        options: &[String],
    ) -> Result<()> {
        let stage = format!("calve-upload-{}", self.step);
        if self.stages.len() == 2 * MAX_COPIES {
            return invalid(format!("a template has at most {MAX_COPIES} COPY steps"));
        }
        let unpack = [format!("FROM scratch AS {stage}"), format!("ADD {} /", file_name(hash)?)];
        self.stages.extend(unpack.map(|text| self.line(text)));

        let option = |index: usize| options.get(index).filter(|text| !text.is_empty());
        let owner = option(0).unwrap_or(&self.user);
        check_user(owner)?;
        let mut flags = format!("--from={stage} --chown={owner}");
        if let Some(mode) = option(1) {
            if !mode.chars().all(|digit| digit.is_digit(8)) {
                return invalid(format!("the mode {mode:?} is not octal"));
            }
            flags += &format!(" --chmod={mode}");
        }
        // Docker has no `**`, and the upload holds just what matched.
        let source = match source.contains("**") {
            true => {
                let fixed = source.split('/').take_while(|part| !part.contains(['*', '?', '[']));
                format!("./{}", Vec::from_iter(fixed).join("/"))
            }
            false => source.into(),
        };
        let paths = json!([literal(&source)?, literal(&self.absolute(destination))?]);
        self.add(format!("COPY {flags} {paths}"));
        Ok(())
    }

    /// A `$NAME` in a value is expanded.
    fn add_env(&mut self, pairs: &[String]) -> Result<()> {
        for pair in pairs.chunks_exact(2) {
            check_word("a variable", &pair[0], "-_.")?;
            if pair[1].contains('\n') {
                self.add(format!("ARG {NEWLINE_ARG}"));
            }
            let value = escape(&pair[1], "\"\\").replace('\n', &format!("${{{NEWLINE_ARG}}}"));
            self.add(format!("ENV {}=\"{}\"", pair[0], on_one_line(value)?));
        }
        Ok(())
    }
}

fn escape(text: &str, special: &str) -> String {
    text.chars()
        .flat_map(|it| special.contains(it).then_some('\\').into_iter().chain([it]))
        .collect()
}

/// A word that stands for exactly this text.
fn literal(text: &str) -> Result<String> {
    on_one_line(format!("\"{}\"", escape(text, "\"\\$")))
}

fn on_one_line(text: String) -> Result<String> {
    match text.contains(|it: char| it.is_control() && it != '\t') {
        true => invalid("a path or a variable in a template has a control character"),
        false => Ok(text),
    }
}

fn check_user(user: &str) -> Result<()> {
    check_word("a user", user, "-_.:")
}

fn check_word(what: &str, text: &str, symbols: &str) -> Result<()> {
    if text.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
        && text.chars().all(|it| it.is_ascii_alphanumeric() || symbols.contains(it))
    {
        return Ok(());
    }
    invalid(format!("{text:?} cannot be the name of {what}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_e2b_steps() {
        let sample = json!([
            {"type": "ENV", "args": ["A", "x\n\"$B\\"], "force": true},
            {"type": "RUN", "args": ["echo 'a'\nFROM b <<E \\", "root"]},
            {"type": "COPY", "args": ["a/**/b", "c $d", "e:f", "0644"], "filesHash": "ab"},
            {"type": "WORKDIR", "args": ["g\\"]},
            {"type": "USER", "args": ["h"]},
        ]);
        let base = Base { image: "debian:13", user: DEFAULT_USER, has_workdir: false };
        let translate = |input: &[u8]| {
            let steps: Vec<Step> = serde_json::from_slice(input).ok()?;
            Dockerfile::new(&base, &steps, Some("a\nb"), "n").ok()
        };
        assert!(translate(sample.to_string().as_bytes()).is_some());
        calve_fuzz::check(&[sample.to_string().into()], 10_000, |input| {
            let Some(file) = translate(input) else { return };
            let text = file.text();
            assert_eq!(text.split_terminator(['\n', '\r']).count(), file.lines.len());
            assert!(text.lines().all(|line| !line.trim_end().ends_with('\\')), "{text}");
        });
    }
}
