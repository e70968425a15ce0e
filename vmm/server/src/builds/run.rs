//! Checks what a client wants built, and builds it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use calve_builder::{Build, Event};
use calve_sandbox::{Builder, Network};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::json;

use super::dockerfile::{Base, Dockerfile, NEWLINE_ARG, Step};
use super::job::{Job, Size, Status};
use super::uploads::Uploads;
use crate::config::Config;
use crate::fault::{Kind, Result, invalid, unsupported};
use crate::http::Extra;
use crate::logging;
use crate::templates::{Built, DEFAULT_USER, Origin, Profile, Saved, Templates};

const DEFAULT_IMAGE: &str = "e2bdev/base";
/// For each VM of a build.
const TIME_TO_LIVE: Duration = Duration::from_secs(3600);
const READY_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Recipe {
    from_image: Option<String>,
    from_template: Option<String>,
    force: Option<bool>,
    #[serde(default)]
    steps: Vec<Step>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
    #[serde(flatten)]
    extra: Extra,
}

pub(super) struct Plan {
    config: Arc<Config>,
    templates: Arc<Templates>,
    context: PathBuf,
    job: Arc<Job>,
    dockerfile: Dockerfile,
    built: Built,
    uses_cache: bool,
}

impl Plan {
    pub(super) fn new(
        config: &Arc<Config>,
        templates: &Arc<Templates>,
        uploads: &Uploads,
        job: Arc<Job>,
        recipe: Recipe,
    ) -> Result<Self> {
        recipe.extra.refuse()?;
        for hash in recipe.steps.iter().filter_map(|step| step.files_hash.as_deref()) {
            if !hash.is_empty() && !uploads.renew(hash)? {
                return invalid(format!("the files with the hash {hash} have not been uploaded"));
            }
        }
        let mut built = Built {
            image: format!("calve-template:{}", job.id),
            start_command: recipe.start_cmd.filter(|text| !text.is_empty()),
            ready_command: recipe.ready_cmd.filter(|text| !text.is_empty()),
        };
        let parent = recipe.from_template.map(|name| find_parent(templates, &name)).transpose()?;
        let base = match (&parent, recipe.from_image.as_deref()) {
            (Some(_), Some(_)) => return invalid("give fromImage or fromTemplate, and not both"),
            (Some((parent, profile)), None) => {
                if built.start_command.is_none() {
                    built.start_command = parent.start_command.clone();
                    built.ready_command = built.ready_command.or(parent.ready_command.clone());
                }
                let has_workdir = profile.workdir.is_some();
                Base { image: &parent.image, user: &profile.user, has_workdir }
            }
            (None, image) => {
                let image = image.unwrap_or(DEFAULT_IMAGE);
                check_offered(&config.builds.base_images, image)?;
                Base { image, user: DEFAULT_USER, has_workdir: false }
            }
        };
        let start = built.start_command.as_deref();
        Ok(Self {
            config: config.clone(),
            templates: templates.clone(),
            context: uploads.directory.clone(),
            dockerfile: Dockerfile::new(&base, &recipe.steps, start, &job.id)?,
            job,
            built,
            uses_cache: recipe.force != Some(true),
        })
    }

    pub(super) fn run(&self) -> Status {
        let outcome = self.build_image().map_err(|error| self.blame(&error)).and_then(|image| {
            let failed = |message| Status::Failed { step: "finalize".into(), message };
            self.save_snapshot(&image).map_err(|fault| failed(fault.message))
        });
        let fields = json!({"template": self.job.name.name, "succeeded": outcome.is_ok()});
        logging::write("built", fields);
        if outcome.is_err() {
            let _ = self.config.home.remove_image(&self.built.image);
        }
        outcome.err().unwrap_or(Status::Ready)
    }

    fn build_image(&self) -> calve_builder::Result<calve_builder::Built> {
        let (config, size, text) = (self.config.clone(), self.job.size, self.dockerfile.text());
        let mut build = Build::new(&self.context)
            .dockerfile_content(text.as_str())
            .home(self.config.home.clone())
            .sandbox(move |builder| configure(&config, size, builder));
        if text.contains(NEWLINE_ARG) {
            build = build.arg(NEWLINE_ARG, "\n");
        }
        let build = if self.uses_cache { build } else { build.without_cache() };
        build.run(&mut |event| self.report(event))
    }

    fn save_snapshot(&self, image: &calve_builder::Built) -> Result<()> {
        self.job.announce("[finalize] starting the template, and waiting until it is ready");
        let builder = configure(&self.config, self.job.size, Builder::from_image(image.id()));
        let ready = self.built.ready_command.as_deref().map(|it| self.dockerfile.shell_line(it));
        let (ready, timeout) = (ready.as_deref().or(Some("true")), Some(READY_TIMEOUT));
        let sandbox = calve_builder::warm_up(&builder, ready, timeout, &mut |it| self.report(it))
            .map_err(|error| Kind::Invalid.because(error.to_string()))?;
        // It has an interface, which a later server may let it use.
        let (mut profile, _) = Profile::of(&sandbox, true)?;
        profile.workdir = profile.workdir.filter(|_| self.dockerfile.has_workdir);
        let saved = Saved {
            template_id: self.job.name.template_id(),
            build_id: self.job.id.clone(),
            name: Some(self.job.name.name.clone()),
            tags: self.job.name.tags.clone(),
            created: Timestamp::now(),
            profile,
            origin: Origin::Build(self.built.clone()),
        };
        // Removing a name removes its layers, which the next try needs if the start has failed.
        image.tag(&self.built.image).map_err(|error| Kind::Internal.because(error.to_string()))?;
        self.templates.publish(&sandbox, saved)
    }

    fn report(&self, event: Event<'_>) {
        match event {
            Event::Step { text, is_cached, .. } => {
                let line = self.dockerfile.lines.iter().find(|line| line.text == text);
                if let Some(heading) = line.and_then(|line| line.heading.as_ref()) {
                    let note = if is_cached { " (cached)" } else { "" };
                    self.job.announce(&format!("{heading}{note}"));
                }
            }
            Event::Output(bytes) => self.job.add_output(bytes),
            Event::Warning(warning) => self.job.warn(warning),
            _ => {}
        }
    }

    /// The client knows its steps, and not the Dockerfile's lines.
    fn blame(&self, error: &calve_builder::Error) -> Status {
        let line = match error {
            calve_builder::Error::At { line, .. } => {
                self.dockerfile.lines.get(line.wrapping_sub(1))
            }
            _ => None,
        };
        let step = line.map_or("finalize", |line| &line.step).into();
        Status::Failed { step, message: error.without_line().to_string() }
    }
}

fn configure(config: &Config, size: Size, builder: Builder) -> Builder {
    let mut builder = config
        .adopt(builder)
        .vcpus(size.vcpus)
        .memory_mib(size.memory_mib)
        .disk_size_mib(config.builds.disk_size_mib)
        .network(if config.has_network { Network::User } else { Network::None })
        .time_to_live(TIME_TO_LIVE);
    builder = config.builds.kernel.iter().fold(builder, Builder::kernel);
    config.builds.modules.iter().fold(builder, Builder::modules)
}

fn find_parent(templates: &Templates, reference: &str) -> Result<(Built, Profile)> {
    templates.resolve(reference)?;
    match templates.saved().into_iter().find(|saved| saved.is_meant_by(reference)) {
        Some(Saved { origin: Origin::Build(built), profile, .. }) => Ok((built, profile)),
        _ => unsupported("building on a snapshot or an offered template, which has no image"),
    }
}

/// The host pulls an image, with its own logins and from wherever it can reach.
fn check_offered(patterns: &[String], image: &str) -> Result<()> {
    let is_match = |pattern: &String| match pattern.strip_suffix('*') {
        Some(start) => image.starts_with(start),
        None => image == pattern,
    };
    // Otherwise `python:*` would match the registry `python:5000/`, and `a/*` would match `a/../b`.
    let is_plain = |pattern: &String| {
        let rest = image.strip_prefix(pattern.trim_end_matches('*')).unwrap_or_default();
        pattern == "*" || !rest.contains("..") && (pattern.contains('/') || !rest.contains('/'))
    };
    if patterns.iter().any(|pattern| is_match(pattern) && is_plain(pattern)) {
        return Ok(());
    }
    Err(Kind::Forbidden.because(format!(
        "this server builds only on {}, and not on {image:?} (--base-image)",
        patterns.join(", ")
    )))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_pattern_opens_no_other_registry() {
        let patterns = ["python:*", "ghcr.io/team/*", "app"].map(String::from);
        let is_offered = |image| super::check_offered(&patterns, image).is_ok();
        assert_eq!(["python:3", "ghcr.io/team/a/b:1", "app"].map(is_offered), [true; 3]);
        assert_eq!(
            ["python:5000/a", "ghcr.io/team/../a", "app:1", "b"].map(is_offered),
            [false; 4]
        );
    }
}
