//! Carries a plan out. Each step adds a layer to its stage, from the cache if it can.

use calve_image::{Cache, Layer, Options, Unpacked};
use calve_wire::layer::EMPTY_LEN;

use crate::context::Context;
use crate::error::{Result, quoted};
use crate::event::{self, Event, Report};
use crate::key::Key;
use crate::plan::{Base, Stage};
use crate::source::Source;
use crate::step::{Action, Copy, MountKind, Run, Workdir};
use crate::vm::{Configure, Vm};
use crate::{copy, select};

/// A guest applies layers more slowly than the host makes a disk of them. Up to this size that
/// costs less than a new disk and a boot.
const SMALL_LAYERS_LEN: u64 = 16 << 20;

/// The files of a stage so far.
#[derive(Default)]
pub(crate) struct Root {
    pub(crate) layers: Vec<Layer>,
    /// How many of them are those of the image that it started from.
    image_len: usize,
    /// The key of its last RUN. One that changed no file must still invalidate the steps after it.
    last_run: String,
    /// The first of them, if a step has had to look at its files.
    pub(crate) unpacked: Option<Unpacked>,
}

impl Root {
    fn files(&mut self, cache: &Cache, report: &mut Report) -> Result<&Unpacked> {
        let unpacked = match self.unpacked.take() {
            Some(unpacked) => unpacked,
            None => Unpacked::new(cache, &Options::default())?,
        };
        let unpacked = self.unpacked.insert(unpacked);
        unpacked.extend_to(&self.layers, &mut event::of_cache(report))?;
        Ok(unpacked)
    }

    fn key(&self, step: &impl serde::Serialize) -> Key {
        Key::new(&self.layers, &(&self.last_run, step))
    }

    fn push(&mut self, layer: Layer) {
        if layer.size() > EMPTY_LEN {
            self.layers.push(layer);
        }
    }
}

/// Tells the caller that a step begins, or that it is cached.
type Announce<'a> = dyn Fn(&mut Report, bool) + 'a;

pub(crate) struct Executor<'a, 'r> {
    pub(crate) cache: &'a Cache,
    pub(crate) context: &'a Context,
    pub(crate) configure: &'a Configure<'a>,
    pub(crate) uses_cache: bool,
    pub(crate) report: &'a mut Report<'r>,
    /// The stages that are complete, in the order of the plan.
    pub(crate) done: Vec<Root>,
}

impl Executor<'_, '_> {
    pub(crate) fn add_stage(&mut self, stage: &Stage) -> Result<()> {
        let mut root = match &stage.base {
            Base::Image(layers) => {
                Root { layers: layers.clone(), image_len: layers.len(), ..Root::default() }
            }
            Base::Stage(parent) => {
                let Root { layers, image_len, last_run, .. } = &self.done[*parent];
                let (layers, last_run) = (layers.clone(), last_run.clone());
                Root { layers, image_len: *image_len, last_run, unpacked: None }
            }
        };
        // A sandbox, and how many of the layers its disk has.
        let mut vm = None;
        for (index, step) in stage.steps.iter().enumerate() {
            let announce: &Announce = &|report, is_cached| {
                let (number, count, text) = (index + 1, stage.steps.len(), &*step.text);
                report(Event::Step { stage: &stage.name, number, count, text, is_cached });
            };
            let done = match &step.action {
                Action::Run(run) => self.run(run, &mut root, &mut vm, announce),
                Action::Copy(copy) => self.copy(copy, &mut root, announce).map(|it| root.push(it)),
                Action::Workdir(workdir) => self.workdir(workdir, &mut root, announce),
            };
            done.map_err(|error| error.at(step.line))?;
        }
        self.done.push(root);
        Ok(())
    }

    fn recall(&self, key: &str) -> Option<Layer> {
        self.uses_cache.then(|| self.cache.recall_step(key)).flatten()
    }

    fn workdir(&mut self, workdir: &Workdir, root: &mut Root, announce: &Announce) -> Result<()> {
        let key = root.key(workdir).finish();
        let cached = self.recall(&key);
        announce(self.report, cached.is_some());
        let layer = match cached {
            Some(layer) => layer,
            None => {
                let image = root.files(self.cache, self.report)?;
                let write = |out: &mut dyn std::io::Write| copy::write_workdir(out, image, workdir);
                let layer = self.cache.add_layer(&Options::default(), write)?;
                self.cache.remember_step(&key, &layer)?;
                layer
            }
        };
        root.push(layer);
        Ok(())
    }

    /// A copy has two keys. The first needs no file to be read, and the second only their content.
    fn copy(&mut self, copy: &Copy, root: &mut Root, announce: &Announce) -> Result<Layer> {
        let Self { cache, uses_cache, .. } = *self;
        let recall = |key: &str| uses_cache.then(|| cache.recall_step(key)).flatten();
        let [mut by_stamps, mut by_content] =
            ["stamps", "content"].map(|kind| root.key(&(kind, copy)));
        let mut selections = Vec::new();
        match copy.from {
            Some(stage) => by_stamps.add_layers(&self.done[stage].layers),
            None => {
                selections = select::select(self.context, copy)?;
                select::add_stamps(&mut by_stamps, &selections);
            }
        }
        let by_stamps = by_stamps.finish();
        if let Some(layer) = recall(&by_stamps) {
            announce(self.report, true);
            return Ok(layer);
        }

        let source: &dyn Source = match copy.from {
            Some(stage) => {
                let files = self.done[stage].files(cache, self.report)?;
                selections = select::select(files, copy)?;
                files
            }
            None => self.context,
        };
        select::add_contents(&mut by_content, source, &selections)?;
        let by_content = by_content.finish();
        let cached = recall(&by_content);
        announce(self.report, cached.is_some());
        if selections.is_empty() && !copy.sources.is_empty() {
            let warning = format!("no file matches {}", quoted(copy.sources.join(" ")));
            (self.report)(Event::Warning(&warning));
        }
        let layer = match cached {
            Some(layer) => layer,
            None => {
                let image = root.files(cache, self.report)?;
                let layer = cache.add_layer(&Options::default(), |out| {
                    copy::write_copy(out, image, copy, source, &selections)
                })?;
                cache.remember_step(&by_content, &layer)?;
                layer
            }
        };
        cache.remember_step(&by_stamps, &layer)?;
        Ok(layer)
    }

    fn run(
        &mut self,
        run: &Run,
        root: &mut Root,
        running: &mut Option<(Vm, usize)>,
        announce: &Announce,
    ) -> Result<()> {
        let mut bound = Vec::new();
        for mount in &run.mounts {
            if let MountKind::Bind { copy, .. } = &mount.kind {
                bound.push(self.copy(copy, &mut Root::default(), &|_, _| {})?);
            }
        }
        let mut key = root.key(run);
        key.add_layers(&bound);
        let key = key.finish();
        root.last_run = key.clone();
        let cached = self.recall(&key);
        announce(self.report, cached.is_some());
        if let Some(layer) = cached {
            root.push(layer);
            return Ok(());
        }
        let vm = self.vm_on(root, running.take(), run.is_offline)?;
        let layer = vm.run(run, &bound, self.cache, self.report)?;
        self.cache.remember_step(&key, &layer)?;
        root.push(layer);
        *running = Some((vm, root.layers.len()));
        Ok(())
    }

    /// A sandbox whose disk has all of the root's layers.
    fn vm_on(&mut self, root: &Root, running: Option<(Vm, usize)>, is_offline: bool) -> Result<Vm> {
        let size = |layers: &[Layer]| layers.iter().map(Layer::size).sum::<u64>();
        let lacks_little = |count: usize| {
            size(&root.layers[count..]) <= SMALL_LAYERS_LEN.max(size(&root.layers) / 8)
        };
        let usable =
            running.filter(|(vm, count)| vm.is_offline == is_offline && lacks_little(*count));
        let (vm, count) = match usable {
            Some(usable) => usable,
            None => {
                // The image's disk is likely to be cached. On an empty one, the guest would mount
                // over directories of its own making, which a layer could then not replace.
                let starts_from_image = root.image_len > 0 && lacks_little(root.image_len);
                let count = if starts_from_image { root.image_len } else { root.layers.len() };
                let layers = &root.layers[..count];
                let vm = Vm::boot(self.cache, layers, self.configure, is_offline, self.report);
                // The sandbox has it open, and nothing else is likely to need it.
                self.cache.discard_disks(layers);
                (vm?, count)
            }
        };
        root.layers[count..].iter().try_for_each(|layer| vm.apply(layer))?;
        Ok(vm)
    }
}
