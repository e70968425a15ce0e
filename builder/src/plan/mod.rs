//! Turns a Dockerfile into the stages that its target needs, each with its steps and its
//! configuration. Nothing runs yet.

mod actions;
mod scope;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use calve_image::{Layer, Layered, parse_signal};

use self::scope::Scope;
use crate::dockerfile::{self, Dockerfile, Instruction, Kind};
use crate::error::{Result, invalid, quoted, unsupported};
use crate::step::Step;

/// Each may add a layer, which takes an fd.
const MAX_STEPS: usize = 500;
/// Bounds the memory that a plan takes, however its variables multiply.
const MAX_EXPANDED_LEN: usize = 16 << 20;
const PROXIES: [&str; 5] = ["http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"];

/// What a stage starts from.
#[derive(Debug)]
pub(crate) enum Base {
    Image(Vec<Layer>),
    /// An earlier one in the plan.
    Stage(usize),
}

/// A stage of the Dockerfile, or an image that a step takes files from.
#[derive(Debug)]
pub(crate) struct Stage {
    pub(crate) name: String,
    pub(crate) base: Base,
    pub(crate) steps: Vec<Step>,
    pub(crate) scope: Scope,
}

#[derive(Debug)]
pub(crate) struct Plan {
    /// Each needs only earlier ones, and the last is the target.
    pub(crate) stages: Vec<Stage>,
    /// The build's arguments that no ARG declares.
    pub(crate) unused_args: Vec<String>,
}

/// Gets an image by its name.
pub(crate) type Fetch<'a> = dyn FnMut(&str) -> Result<Layered> + 'a;

pub(crate) fn plan(
    file: &Dockerfile,
    args: &BTreeMap<String, String>,
    target: Option<&str>,
    fetch: &mut Fetch,
) -> Result<Plan> {
    let target = match target.map(|name| (name, file.stage_named(name))) {
        None => file.stages.len() - 1,
        Some((_, Some(index))) => index,
        Some((name, None)) => return invalid(format!("no stage is called {}", quoted(name))),
    };
    let mut planner = Planner {
        file,
        args,
        fetch,
        globals: Scope::global(file.stages[target].name.as_deref(), args),
        stages: Vec::new(),
        planned: HashMap::new(),
        images: HashMap::new(),
        step_count: 0,
        expanded_len: 0,
    };
    for Instruction { line, kind, .. } in &file.globals {
        let mut globals = std::mem::take(&mut planner.globals);
        planner.configure(kind, &mut globals).map_err(|error| error.at(*line))?;
        planner.globals = globals;
    }
    planner.stage(target)?;
    Ok(Plan { unused_args: planner.unused_args(), stages: planner.stages })
}

struct Planner<'a, 'f> {
    file: &'a Dockerfile,
    args: &'a BTreeMap<String, String>,
    fetch: &'a mut Fetch<'f>,
    globals: Scope,
    stages: Vec<Stage>,
    /// The place in `stages` of each stage of the file that has one.
    planned: HashMap<usize, usize>,
    images: HashMap<String, Layered>,
    step_count: usize,
    expanded_len: usize,
}

impl Planner<'_, '_> {
    /// Plans a stage of the file after those that it needs, and returns its place in the plan.
    fn stage(&mut self, index: usize) -> Result<usize> {
        if let Some(&place) = self.planned.get(&index) {
            return Ok(place);
        }
        let written = &self.file.stages[index];
        let at_from = |error: crate::Error| error.at(written.line);
        let (base, mut scope) = self.base(index).map_err(at_from)?;
        let triggers = std::mem::take(&mut scope.config.on_build);
        let triggers = triggers.iter().map(|text| dockerfile::parse_trigger(text, written.line));
        let triggers = triggers.collect::<Result<Vec<_>>>().map_err(at_from)?;

        let mut steps = Vec::new();
        for Instruction { line, text, kind } in triggers.iter().chain(&written.instructions) {
            let mut plan = || {
                self.configure(kind, &mut scope)?;
                let action = self.action(kind, &scope, index)?;
                self.step_count += usize::from(action.is_some());
                if self.step_count > MAX_STEPS {
                    return invalid(format!("more than {MAX_STEPS} steps change files"));
                }
                Ok(action)
            };
            let action = plan().map_err(|error| error.at(*line))?;
            steps.extend(action.map(|action| Step { line: *line, text: text.clone(), action }));
        }
        let name = match &written.name {
            _ if self.file.stages.len() == 1 => String::new(),
            Some(name) => name.clone(),
            None => format!("stage-{index}"),
        };
        self.stages.push(Stage { name, base, steps, scope });
        self.planned.insert(index, self.stages.len() - 1);
        Ok(self.stages.len() - 1)
    }

    fn base(&mut self, index: usize) -> Result<(Base, Scope)> {
        let written = &self.file.stages[index];
        let expand = |word| self.globals.expand(word, self.file.escape);
        if let Some(platform) = written.platform.as_deref().map(expand).transpose()?
            && !scope::is_own_platform(&platform)
        {
            return unsupported(format!("building for the platform {}", quoted(platform)));
        }
        let name = expand(&written.image)?;
        if name.is_empty() {
            return invalid(format!("{} is empty; give its ARG a value", quoted(&written.image)));
        }
        if let Some(parent) = self.file.stage_named(&name).filter(|&parent| parent < index) {
            let place = self.stage(parent)?;
            return Ok((Base::Stage(place), self.stages[place].scope.inherited()));
        }
        let Layered { config, layers } = self.image(&name)?;
        Ok((Base::Image(layers), Scope::of_image(config)))
    }

    fn image(&mut self, name: &str) -> Result<Layered> {
        if name != "scratch" && !self.images.contains_key(name) {
            self.images.insert(name.into(), (self.fetch)(name)?);
        }
        Ok(self.images.get(name).cloned().unwrap_or_default())
    }

    /// Plans what the `--from` of a step in the stage `user` names.
    fn source(&mut self, name: &str, user: usize) -> Result<usize> {
        match name.parse().ok().or_else(|| self.file.stage_named(name)) {
            Some(index) if index < user => self.stage(index),
            Some(_) => invalid(format!("{} is not an earlier stage", quoted(name))),
            None => {
                let base = Base::Image(self.image(name)?.layers);
                let (name, scope) = (name.into(), Scope::default());
                self.stages.push(Stage { name, base, steps: Vec::new(), scope });
                Ok(self.stages.len() - 1)
            }
        }
    }

    fn expand(&mut self, word: &str, scope: &Scope) -> Result<String> {
        self.counted(scope.expand(word, self.file.escape)?)
    }

    fn counted(&mut self, text: String) -> Result<String> {
        self.expanded_len += text.len();
        if self.expanded_len > MAX_EXPANDED_LEN {
            let limit = MAX_EXPANDED_LEN >> 20;
            return invalid(format!("the values come to more than {limit} MiB"));
        }
        Ok(text)
    }

    /// Makes an instruction's changes to the variables and the configuration.
    fn configure(&mut self, kind: &Kind, scope: &mut Scope) -> Result<()> {
        match kind {
            Kind::Arg(declarations) => {
                for (name, default) in declarations {
                    let value = match (self.args.get(name), default) {
                        (Some(given), _) => Some(given.clone()),
                        (None, Some(default)) => Some(self.expand(default, scope)?),
                        (None, None) => self.globals.get(name),
                    };
                    scope.set_arg(name, value)?;
                }
            }
            Kind::Env(pairs) => {
                for (name, value) in self.expand_pairs(pairs, scope)? {
                    scope.set_env(&name, &value)?;
                }
            }
            Kind::Label(pairs) => {
                let labels = self.expand_pairs(pairs, scope)?;
                scope.config.labels.extend(labels);
            }
            Kind::Expose(words) => {
                for word in words {
                    self.expand(word, scope)?
                        .split_whitespace()
                        .try_for_each(|it| scope.expose(it))?;
                }
            }
            Kind::Volume(words) => {
                for word in words {
                    match self.expand(word, scope)? {
                        path if path.is_empty() => return invalid("a VOLUME needs a path"),
                        path => scope.config.volumes.insert(path),
                    };
                }
            }
            Kind::Workdir(word) => {
                scope.config.working_dir = scope.absolute(&self.expand(word, scope)?)
            }
            Kind::User(word) => scope.config.user = self.expand(word, scope)?,
            Kind::StopSignal(word) => match self.expand(word, scope)? {
                name if parse_signal(&name).is_some() => scope.config.stop_signal = name,
                name => return invalid(format!("{} is not a signal", quoted(name))),
            },
            Kind::Cmd(command) => scope.set_cmd(command),
            Kind::Entrypoint(command) => scope.set_entrypoint(command),
            Kind::Shell(shell) => scope.config.shell = shell.clone(),
            Kind::OnBuild(trigger) => scope.config.on_build.push(trigger.clone()),
            Kind::From { .. } | Kind::Run { .. } | Kind::Copy { .. } | Kind::Ignored => {}
        }
        Ok(())
    }

    /// Each sees the variables as they were before the instruction.
    fn expand_pairs(
        &mut self,
        pairs: &[(String, String)],
        scope: &Scope,
    ) -> Result<Vec<(String, String)>> {
        let expand = |(name, value): &(String, String)| match self.expand(name, scope)? {
            name if name.is_empty() => invalid("a name is empty"),
            name => Ok((name, self.expand(value, scope)?)),
        };
        pairs.iter().map(expand).collect()
    }

    /// The arguments that every RUN gets without an ARG, in both cases.
    fn proxies(&self) -> BTreeMap<String, String> {
        let given = self.args.iter().filter(|(name, _)| is_proxy(name));
        let both = |(name, value): (&String, &String)| {
            [name.to_lowercase(), name.to_uppercase()].map(|name| (name, value.clone()))
        };
        given.flat_map(both).collect()
    }

    fn unused_args(&self) -> Vec<String> {
        let in_stages = self.file.stages.iter().flat_map(|stage| &stage.instructions);
        let mut declared = BTreeSet::new();
        for instruction in self.file.globals.iter().chain(in_stages) {
            if let Kind::Arg(declarations) = &instruction.kind {
                declared.extend(declarations.iter().map(|(name, _)| name));
            }
        }
        let is_used = |name: &String| {
            let mut scopes = self.stages.iter().map(|stage| &stage.scope).chain([&self.globals]);
            is_proxy(name) || declared.contains(name) || scopes.any(|scope| scope.has_arg(name))
        };
        self.args.keys().filter(|name| !is_used(name)).cloned().collect()
    }
}

fn is_proxy(name: &str) -> bool {
    PROXIES.iter().any(|proxy| proxy.eq_ignore_ascii_case(name))
}
