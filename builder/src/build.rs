//! A build's settings, and its course from a Dockerfile to a named image.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use calve_image::{Cache, Layered, Options, Registered};
use calve_sandbox::{Builder, Home, Network, Pull};

use crate::context::Context;
use crate::dockerfile::Dockerfile;
use crate::error::{During, Error, Result, invalid, quoted};
use crate::event::{self, Event, Report};
use crate::execute::Executor;
use crate::pattern::Exclusions;
use crate::plan::{self, Plan};
use crate::select;
use crate::step::Action;
use crate::text::Text;

const DEFAULT_NAMES: [&str; 3] = ["Dockerfile", "dockerfile", "Containerfile"];
const MEMORY_MIB: u64 = 2048;
const MAX_DEFAULT_VCPUS: usize = 8;

/// Describes a build.
#[must_use]
pub struct Build {
    context: PathBuf,
    dockerfile: Option<PathBuf>,
    content: Option<Vec<u8>>,
    tags: Vec<String>,
    args: BTreeMap<String, String>,
    target: Option<String>,
    uses_cache: bool,
    pull: Pull,
    outputs: Vec<PathBuf>,
    home: Option<Home>,
    configure: Box<dyn Fn(Builder) -> Builder + Send + Sync>,
    allowed: Vec<String>,
    denied: Vec<String>,
}

/// An image that was built. It cannot be pruned while this lives.
#[derive(Debug)]
pub struct Built {
    cache: Cache,
    image: Layered,
    registered: Registered,
}

impl Built {
    /// Its id, which [`Builder::from_image`] takes as it does a name.
    pub fn id(&self) -> &str {
        &self.registered.id
    }

    /// Gives it a name, as [`Build::tag`] does.
    pub fn tag(&self, name: &str) -> Result<()> {
        Ok(self.cache.tag(name, &self.image)?)
    }
}

impl Build {
    /// Builds the file `Dockerfile` in the directory `context`, whose files COPY and ADD can use.
    pub fn new(context: impl AsRef<Path>) -> Self {
        Self {
            context: context.as_ref().into(),
            dockerfile: None,
            content: None,
            tags: Vec::new(),
            args: BTreeMap::new(),
            target: None,
            uses_cache: true,
            pull: Pull::Missing,
            outputs: Vec::new(),
            home: None,
            configure: Box::new(|builder| builder),
            allowed: Vec::new(),
            denied: Vec::new(),
        }
    }

    /// Builds this Dockerfile, which can be anywhere.
    pub fn dockerfile(self, path: impl AsRef<Path>) -> Self {
        Self { dockerfile: Some(path.as_ref().into()), content: None, ..self }
    }

    /// Builds a Dockerfile with this content.
    pub fn dockerfile_content(self, content: impl Into<Vec<u8>>) -> Self {
        Self { dockerfile: None, content: Some(content.into()), ..self }
    }

    /// Gives the image a name, or one more. An image that had the name loses it.
    pub fn tag(mut self, name: impl Into<String>) -> Self {
        self.tags.push(name.into());
        self
    }

    /// Sets the value of an ARG.
    pub fn arg(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.args.insert(name.into(), value.into());
        self
    }

    /// Builds the stage with this name, and not the last.
    pub fn target(self, stage: impl Into<String>) -> Self {
        Self { target: Some(stage.into()), ..self }
    }

    /// Runs every step, whatever the cache has. Their results replace those in it.
    pub fn without_cache(self) -> Self {
        Self { uses_cache: false, ..self }
    }

    /// Sets when the registries of the images that it uses are asked.
    pub fn pull(self, pull: Pull) -> Self {
        Self { pull, ..self }
    }

    /// Keeps a directory that is made from the image, such as its snapshot, out of the context.
    pub fn output(mut self, directory: impl AsRef<Path>) -> Self {
        self.outputs.push(directory.as_ref().into());
        self
    }

    /// Sets where images and sandboxes are kept. The default is [`Home::from_env`].
    pub fn home(self, home: Home) -> Self {
        Self { home: Some(home), ..self }
    }

    /// Changes the sandboxes in which RUN steps run, such as their kernel or their network. They
    /// otherwise have [`Network::User`], 2 GiB, and a vCPU for each of the host's CPUs, up to 8.
    pub fn sandbox(self, configure: impl Fn(Builder) -> Builder + Send + Sync + 'static) -> Self {
        Self { configure: Box::new(configure), ..self }
    }

    /// Adds a rule, as [`Builder::allow`] takes it, for each RUN that has a network.
    pub fn allow(mut self, rule: impl Into<String>) -> Self {
        self.allowed.push(rule.into());
        self
    }

    /// The same for [`Builder::deny`].
    pub fn deny(mut self, rule: impl Into<String>) -> Self {
        self.denied.push(rule.into());
        self
    }

    /// Builds the image. If that fails, no name has changed, and the steps so far are cached.
    pub fn run(&self, report: &mut Report) -> Result<Built> {
        for name in &self.tags {
            calve_image::full_name(name)?;
        }
        if !self
            .context
            .metadata()
            .during(|| format!("read the context {:?}", self.context))?
            .is_dir()
        {
            return invalid(format!(
                "the context {:?} is not a directory; name a Dockerfile with -f",
                self.context
            ));
        }
        let path = self.dockerfile_path();
        let name = path.as_ref().map_or("the Dockerfile".into(), |path| path.display().to_string());
        let text = match (&path, &self.content) {
            (Some(path), _) => {
                Text::read(File::open(path).during(|| format!("open {path:?}"))?, &name)?
            }
            (None, content) => Text::read(content.as_deref().unwrap_or_default(), &name)?,
        };
        let file = Dockerfile::parse(&text);
        file.and_then(|file| self.build(&file, report)).map_err(|error| error.in_file(name))
    }

    fn build(&self, file: &Dockerfile, report: &mut Report) -> Result<Built> {
        let home = self.home.clone().map_or_else(Home::from_env, Ok)?;
        let cache = Cache::new(home.image_cache())?;
        let outputs = [&self.outputs[..], &[home.image_cache()]].concat();
        let context = Context::new(&self.context, self.ignored()?, &outputs)
            .during(|| format!("read the context {:?}", self.context))?;
        let Plan { stages, unused_args } = self.plan(file, &cache, &context, report)?;
        for name in unused_args {
            report(Event::Warning(&format!("no ARG declares the build argument {}", quoted(name))));
        }

        let cpus =
            std::thread::available_parallelism().map_or(1, usize::from).min(MAX_DEFAULT_VCPUS);
        let configure = &|builder: Builder, is_offline: bool| {
            let builder = builder.home(home.clone()).network(Network::User);
            let builder = (self.configure)(builder.memory_mib(MEMORY_MIB).vcpus(cpus as u8));
            if is_offline {
                return builder.network(Network::None);
            }
            self.denied
                .iter()
                .fold(self.allowed.iter().fold(builder, Builder::allow), Builder::deny)
        };
        let (cache, context, uses_cache) = (&cache, &context, self.uses_cache);
        let mut executor =
            Executor { cache, context, configure, uses_cache, report, done: Vec::new() };
        stages.iter().try_for_each(|stage| executor.add_stage(stage))?;

        let root = executor.done.into_iter().next_back().unwrap_or_default();
        let config = stages.into_iter().next_back().map(|it| it.scope.config).unwrap_or_default();
        let image = Layered { config, layers: root.layers };
        cache.make_disk(
            &image.layers,
            root.unpacked,
            &Options::default(),
            &mut event::of_cache(report),
        )?;
        let built = Built { cache: cache.clone(), registered: cache.register(&image)?, image };
        self.tags.iter().try_for_each(|name| built.tag(name))?;
        Ok(built)
    }

    fn plan(
        &self,
        file: &Dockerfile,
        cache: &Cache,
        context: &Context,
        report: &mut Report,
    ) -> Result<Plan> {
        let plan =
            |fetch: &mut plan::Fetch| plan::plan(file, &self.args, self.target.as_deref(), fetch);
        // What calve lacks is refused before any download. Other faults may depend on an image.
        if let Err(error) = plan(&mut |_| Ok(Layered::default()))
            && matches!(error.without_line(), Error::Unsupported(_))
        {
            return Err(error);
        }
        let mut options = Options::default();
        options.pull = match self.pull {
            Pull::Always => calve_image::Pull::Always,
            Pull::Never => calve_image::Pull::Never,
            _ => calve_image::Pull::Missing,
        };
        let plan = plan(&mut |name| {
            Ok(cache.pull_layers(name, &options, &mut event::of_cache(report))?)
        })?;
        for step in plan.stages.iter().flat_map(|stage| &stage.steps) {
            if let Action::Copy(copy) = &step.action
                && copy.from.is_none()
            {
                let found =
                    copy.sources.iter().try_for_each(|it| select::require(context, it, true));
                found.map_err(|error| error.at(step.line))?;
            }
        }
        Ok(plan)
    }

    fn dockerfile_path(&self) -> Option<PathBuf> {
        let defaults = DEFAULT_NAMES.map(|name| self.context.join(name));
        let default = defaults.iter().find(|path| path.exists()).unwrap_or(&defaults[0]);
        self.content.is_none().then(|| self.dockerfile.as_ref().unwrap_or(default).clone())
    }

    /// An ignore file that is named after the Dockerfile takes the place of the context's.
    fn ignored(&self) -> Result<Exclusions> {
        let own = self.dockerfile_path().map(|mut path| {
            path.as_mut_os_string().push(".dockerignore");
            path
        });
        for path in own.into_iter().chain([self.context.join(".dockerignore")]) {
            let file = match File::open(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                file => file.during(|| format!("open {path:?}"))?,
            };
            let text = Text::read(file, &path.display().to_string())?;
            return Exclusions::of_ignore_file(&text)
                .map_err(|error| error.in_file(path.display()));
        }
        Ok(Exclusions::default())
    }
}
