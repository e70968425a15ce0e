//! The sandbox in which a stage's RUN steps run, one after another.

use std::io::{self, Write};

use calve_image::{Cache, Layer, Layered, Options};
use calve_sandbox::{Builder, Log, ProcessEvent, Sandbox, WriteMode};
use calve_wire::layer::BUILD_STEP_FLAG;

use crate::error::{During, Error, Result, quoted};
use crate::event::{self, Event, Report};
use crate::key::Key;
use crate::step::{Mount, MountKind, Run};

/// The guest's init, which is there whatever the image holds.
const HELPER: &str = "/proc/1/exe";
const MAX_MESSAGE_LEN: usize = 1024;
const MAX_SHOWN_DENIALS: usize = 3;

/// Gives a sandbox for RUN steps its settings. The flag says that it must have no network.
pub(crate) type Configure<'a> = dyn Fn(Builder, bool) -> Builder + 'a;

pub(crate) struct Vm {
    sandbox: Sandbox,
    pub(crate) is_offline: bool,
}

impl Vm {
    /// Boots on `layers`. The image has no configuration, so only a step's own settings apply.
    pub(crate) fn boot(
        cache: &Cache,
        layers: &[Layer],
        configure: &Configure,
        is_offline: bool,
        report: &mut Report,
    ) -> Result<Self> {
        let image = cache.register(&Layered { layers: layers.into(), ..Layered::default() })?;
        let builder = configure(Builder::from_image(&image.id), is_offline);
        let sandbox = builder.start_with_progress(event::of_start(report))?;
        sandbox.info().warnings.iter().for_each(|warning| report(Event::Warning(warning)));
        Ok(Self { sandbox, is_offline })
    }

    /// Applies a layer that a step has made to the root disk.
    pub(crate) fn apply(&self, layer: &Layer) -> Result<()> {
        self.help(&["apply"], Some(layer), &mut io::sink())
    }

    /// Runs a step, and returns its changes. `bound` has a layer for each of its bind mounts.
    pub(crate) fn run(
        &self,
        run: &Run,
        bound: &[Layer],
        cache: &Cache,
        report: &mut Report,
    ) -> Result<Layer> {
        self.begin(run, bound)?;
        let mut command = self.sandbox.command(&run.argv[0]);
        command.args(&run.argv[1..]).current_dir(&run.workdir);
        for (name, value) in run.proxies.iter().chain(&run.env) {
            command.env(name, value);
        }
        if !run.user.is_empty() {
            command.user(&run.user);
        }
        let mut events = command.spawn()?.into_events();
        loop {
            match events.next(None)? {
                ProcessEvent::Stdout(bytes) | ProcessEvent::Stderr(bytes) => {
                    report(Event::Output(&bytes))
                }
                ProcessEvent::Exit(exit) if exit.status.success() => break,
                ProcessEvent::Exit(exit) => {
                    self.report_denials(report);
                    return Err(Error::RunFailed(exit));
                }
                _ => {}
            }
        }
        cache.add_layer(&Options::default(), |out| self.help(&["commit"], None, out))
    }

    /// The last connections that the network refused, which may be why a step has failed.
    fn report_denials(&self, report: &mut Report) {
        let log = self.sandbox.log(Log::Denials).unwrap_or_default();
        let (log, mut shown) = (String::from_utf8_lossy(&log), Vec::new());
        for (_time, line) in log.lines().rev().filter_map(|line| line.split_once(' ')) {
            if shown.len() < MAX_SHOWN_DENIALS && !shown.contains(&line) {
                shown.push(line);
            }
        }
        for line in shown.into_iter().rev() {
            report(Event::Warning(&format!("the network's log says {}", quoted(line))));
        }
    }

    fn begin(&self, run: &Run, bound: &[Layer]) -> Result<()> {
        if let Some(script) = &run.script {
            let files = self.sandbox.files();
            let mut file = files.create_with(Run::SCRIPT, WriteMode::Replace, Some(0o755))?;
            file.write_all(script.as_bytes()).during(|| "send the script to the guest")?;
            file.finish()?;
        }
        let (mut arguments, mut bound) = (vec!["begin".into(), run.workdir.clone()], bound.iter());
        for (index, Mount { target, kind }) in run.mounts.iter().enumerate() {
            let (kind, source, options) = match kind {
                MountKind::Bind { is_writable, .. } => {
                    self.help(&["stage", &index.to_string()], bound.next(), &mut io::sink())?;
                    let options = if *is_writable { "rw" } else { "ro" };
                    ("bind", format!("{index}{}", MountKind::BOUND), options.into())
                }
                MountKind::Cache { id, mode, uid, gid } => (
                    "cache",
                    Key::new(&[], &(id, mode, uid, gid)).finish(),
                    format!("{mode},{uid},{gid}"),
                ),
                MountKind::Tmpfs { options } => ("tmpfs", String::new(), options.clone()),
            };
            arguments.extend([kind.into(), target.clone(), source, options]);
        }
        self.help(&Vec::from_iter(arguments.iter().map(String::as_str)), None, &mut io::sink())
    }

    /// Has the guest's init carry out an action, as `agent/init/src/build_step` describes them.
    fn help(
        &self,
        arguments: &[&str],
        input: Option<&Layer>,
        output: &mut dyn Write,
    ) -> Result<()> {
        let mut child =
            self.sandbox.command(HELPER).arg(BUILD_STEP_FLAG).args(arguments).spawn()?;
        let sent = match (input, child.stdin.take()) {
            (Some(layer), Some(mut stdin)) => layer.open().and_then(|file| {
                io::copy(&mut io::BufReader::with_capacity(128 << 10, file), &mut stdin).map(drop)
            }),
            _ => Ok(()),
        };
        let mut message = Message::default();
        let status = child.wait_into(output, &mut message)?;
        if status.success() {
            return Ok(());
        }
        // If the helper gave up, its reason is the cause of any failure to send to it.
        if message.0.is_empty() {
            sent.during(|| "send a layer to the guest")?;
            return Err(Error::Guest(format!("the build's helper in the guest failed ({status})")));
        }
        let text = String::from_utf8_lossy(message.0.trim_ascii());
        Err(Error::Guest(format!("the guest {}", text.escape_debug())))
    }
}

/// The start of what is written to it.
#[derive(Default)]
struct Message(Vec<u8>);

impl Write for Message {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.extend(bytes.iter().take(MAX_MESSAGE_LEN - self.0.len()));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
