//! A context and a home to build with, and a look inside what was built.

use std::path::PathBuf;
use std::process::Command;

use calve_builder::{Build, Event, Result};
use calve_image::{Cache, Config, FileKind, Layered, Options, Pull, Unpacked};
use calve_sandbox::Home;
use tempfile::TempDir;

pub(crate) struct Project(TempDir);

impl Project {
    /// `script` makes the files of the context.
    pub(crate) fn new(script: &str) -> Self {
        let project = Self(TempDir::new().unwrap());
        std::fs::create_dir(project.context()).unwrap();
        project.sh(script);
        project
    }

    pub(crate) fn context(&self) -> PathBuf {
        self.0.path().join("context")
    }

    pub(crate) fn home(&self) -> Home {
        Home::at(self.0.path().join("home")).unwrap()
    }

    pub(crate) fn sh(&self, script: &str) {
        let mut command = Command::new("sh");
        command.args(["-ec", &format!("umask 022; {script}")]).current_dir(self.context());
        assert!(command.status().unwrap().success(), "{script}");
    }

    /// No registry is ever asked.
    pub(crate) fn describe(&self, dockerfile: &str) -> Build {
        let build = Build::new(self.context()).dockerfile_content(dockerfile);
        build.home(self.home()).pull(calve_sandbox::Pull::Never)
    }

    pub(crate) fn build(&self, dockerfile: &str) -> Image {
        self.run(self.describe(dockerfile)).unwrap()
    }

    pub(crate) fn run(&self, build: Build) -> Result<Image> {
        let (mut steps, mut warnings) = (Vec::new(), Vec::new());
        let built = build.run(&mut |event| match event {
            Event::Step { text, is_cached: false, .. } => steps.push(text.to_owned()),
            Event::Warning(warning) => warnings.push(warning.to_owned()),
            _ => {}
        })?;
        let (cache, mut options) = (Cache::new(self.home().image_cache())?, Options::default());
        options.pull = Pull::Never;
        let Layered { config, layers } =
            cache.pull_layers(built.id(), &options, &mut |_, _, _| {})?;
        let mut files = Unpacked::new(&cache, &options)?;
        files.extend_to(&layers, &mut |_, _, _| {})?;
        Ok(Image { id: built.id().into(), config, files, steps, warnings })
    }

    /// The message of a build that must fail before any step has begun.
    pub(crate) fn refusal(&self, dockerfile: &str) -> String {
        let refused = self.describe(dockerfile).run(&mut |event| panic!("{event:?}"));
        refused.unwrap_err().to_string()
    }

    pub(crate) fn failure(&self, dockerfile: &str) -> String {
        self.describe(dockerfile).run(&mut |_| {}).unwrap_err().to_string()
    }
}

pub(crate) struct Image {
    pub(crate) id: String,
    pub(crate) config: Config,
    pub(crate) files: Unpacked,
    /// Those that were not cached.
    pub(crate) steps: Vec<String>,
    pub(crate) warnings: Vec<String>,
}

impl Image {
    /// All below a directory, with `/` after a directory and `@` after a symlink.
    pub(crate) fn list(&self, directory: &str) -> String {
        let mut found = Vec::new();
        for name in self.files.names(directory.as_bytes()) {
            let name = String::from_utf8(name).unwrap();
            let path = format!("{directory}/{name}");
            match self.files.stat(path.as_bytes()).unwrap().0.kind {
                FileKind::Directory if self.list(&path).is_empty() => found.push(name + "/"),
                FileKind::Directory => {
                    found.extend(self.list(&path).split(' ').map(|it| format!("{name}/{it}")));
                }
                FileKind::Symlink(_) => found.push(name + "@"),
                _ => found.push(name),
            }
        }
        found.join(" ")
    }

    /// As `stat -c '%a %u:%g'` gives it.
    pub(crate) fn stat(&self, path: &str) -> String {
        let (info, _) = self.files.stat(path.as_bytes()).expect(path);
        format!("{:o} {}:{}", info.permissions, info.uid, info.gid)
    }

    pub(crate) fn read(&self, path: &str) -> String {
        std::io::read_to_string(self.files.open(path.as_bytes()).expect(path)).unwrap()
    }
}

#[track_caller]
pub(crate) fn assert_mentions(message: &str, words: &[&str]) {
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}
