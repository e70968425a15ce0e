//! Starts, finds and ends the processes that hold contexts.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use calve_sandbox::{Error, Process, Sandbox};
use rustix::process::Signal;

use super::execution::Execution;
use crate::fault::{Fault, Kind, Result, invalid};

/// It always exists, and its process is started when it is first needed.
pub(crate) const DEFAULT_CONTEXT: &str = "default";
const TAG_PREFIX: &str = "calve-context:";
const MAX_CONTEXTS: usize = 64;
const KERNEL: &str = include_str!("kernel.py");
/// The user's files must not take the place of modules that the kernel imports.
const BOOTSTRAP: &str = "import os, sys; sys.path[:] = filter(None, sys.path); \
    exec(compile(os.environ.pop('CALVE_KERNEL'), '<calve>', 'exec'), {'__name__': '__main__'})";
const KILL_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) fn is_kernel_tag(tag: &str) -> bool {
    tag.starts_with(TAG_PREFIX)
}

/// One sandbox's contexts. Callers must take turns with each.
pub(crate) struct Interpreter<'a> {
    pub(crate) sandbox: &'a Sandbox,
    /// Who runs the code, if not the sandbox's own user.
    pub(crate) user: Option<&'a str>,
    /// The default context's directory.
    pub(crate) directory: &'a Path,
}

pub(crate) struct Context {
    pub(crate) id: String,
    pub(crate) directory: PathBuf,
    process_id: Option<u32>,
}

impl<'a> Interpreter<'a> {
    /// The default one is first.
    pub(crate) fn list(&self) -> Result<Vec<Context>> {
        let (id, directory) = (DEFAULT_CONTEXT.into(), self.directory.into());
        let mut all = vec![Context { id, directory, process_id: None }];
        for info in self.sandbox.processes()?.into_iter().filter(|info| info.exit.is_none()) {
            let Some(id) = info.tag.as_deref().and_then(|tag| tag.strip_prefix(TAG_PREFIX)) else {
                continue;
            };
            let directory = info.current_dir.unwrap_or("/".into());
            let context = Context { id: id.into(), directory, process_id: Some(info.id) };
            if id == DEFAULT_CONTEXT { all[0] = context } else { all.push(context) }
        }
        Ok(all)
    }

    pub(crate) fn find(&self, id: &str) -> Result<Context> {
        let found = self.list()?.into_iter().find(|context| context.id == id);
        found.ok_or_else(|| Kind::NotFound.because(format!("there is no context {id:?}")))
    }

    pub(crate) fn create(&self, id: String, directory: PathBuf) -> Result<Context> {
        if self.list()?.len() >= MAX_CONTEXTS {
            return Err(
                Kind::AtLimit.because(format!("a sandbox has at most {MAX_CONTEXTS} contexts"))
            );
        }
        let context = Context { id, directory, process_id: None };
        Ok(Context { process_id: Some(self.start(&context)?.id()), ..context })
    }

    pub(crate) fn start(&self, context: &Context) -> Result<Process<'a>> {
        let mut command = self.sandbox.command("python3");
        command.args(["-c", BOOTSTRAP]).env("CALVE_KERNEL", KERNEL).current_dir(&context.directory);
        if let Some(user) = self.user {
            command.user(user);
        }
        match command.tag(format!("{TAG_PREFIX}{}", context.id)).start_detached() {
            Err(Error::CannotRun(cause)) if cause.kind() == ErrorKind::NotFound => {
                invalid("the code interpreter needs python3, which this sandbox lacks")
            }
            started => started.map_err(|it| Fault::from(it).recast(Kind::NotFound, Kind::Invalid)),
        }
    }

    /// Ends its process, and all that this has started.
    pub(crate) fn end(&self, context: &Context) -> Result<()> {
        let Some(id) = context.process_id else { return Ok(()) };
        let kill = |process: Process<'_>| {
            process.signal(Signal::KILL.as_raw())?;
            process.wait(Some(KILL_TIMEOUT))
        };
        match self.sandbox.process(id).and_then(kill).map_err(Fault::from) {
            Err(fault) if fault.kind != Kind::NotFound => Err(fault),
            _ => Ok(()),
        }
    }

    /// `env` lasts for this call.
    pub(crate) fn execute(
        &self,
        context: &Context,
        code: &str,
        env: &BTreeMap<String, String>,
    ) -> Result<Execution<'a>> {
        let process = match context.process_id {
            Some(id) => self.sandbox.process(id)?,
            None => self.start(context)?,
        };
        Execution::begin(process, code, &self.sandbox.defaults().env, env)
    }
}
