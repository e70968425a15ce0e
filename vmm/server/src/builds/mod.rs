//! Builds of templates: an image from `calve-builder`, and then a warm snapshot of it.
//!
//! A build lives only in this process. If the server ends first, nothing of it is published.

mod dockerfile;
mod job;
mod run;
mod uploads;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use calve_protocol::lock;

pub(crate) use self::job::{Job, Size, Status};
use self::run::Plan;
pub(crate) use self::run::Recipe;
pub(crate) use self::uploads::{MAX_UPLOAD_LEN, Uploads};
use crate::config::Config;
use crate::error::Error;
use crate::fault::{Kind, Result};
use crate::limits::{Lease, Quota};
use crate::state::State;
use crate::templates::{Name, Templates};

const MAX_RUNNING: u64 = 4;
const MAX_REMEMBERED: usize = 100;

pub(crate) struct Builds {
    config: Arc<Config>,
    templates: Arc<Templates>,
    pub(crate) uploads: Uploads,
    pub(crate) running: Quota,
    /// Oldest first.
    jobs: Mutex<VecDeque<Arc<Job>>>,
}

impl Builds {
    pub(crate) fn open(
        config: &Arc<Config>,
        state: &Arc<State>,
        templates: &Arc<Templates>,
    ) -> std::result::Result<Self, Error> {
        Ok(Self {
            config: config.clone(),
            templates: templates.clone(),
            uploads: Uploads { state: state.clone(), directory: state.directory("uploads")?.0 },
            running: Quota::new(MAX_RUNNING),
            jobs: Mutex::default(),
        })
    }

    pub(crate) fn request(&self, name: Name, size: Size) -> Result<Arc<Job>> {
        if self.config.builds.base_images.is_empty() {
            let message = "this server builds no templates; start it with --base-image";
            return Err(Kind::Forbidden.because(message));
        }
        self.templates.check_room(Some(&name.name))?;
        let (job, mut jobs) = (Arc::new(Job::new(name, size)), lock(&self.jobs));
        if jobs.len() >= MAX_REMEMBERED
            && let Some(oldest) = jobs.iter().position(|job| !job.is_building())
        {
            jobs.remove(oldest);
        }
        jobs.push_back(job.clone());
        Ok(job)
    }

    pub(crate) fn find(&self, id: &str) -> Result<Arc<Job>> {
        let job = lock(&self.jobs).iter().find(|job| job.id == id).cloned();
        job.ok_or_else(|| {
            Kind::NotFound
                .because("there is no such build; a restart of the server ends its builds")
        })
    }

    /// Checks the recipe, and carries it out in the background.
    pub(crate) fn start(&self, job: Arc<Job>, recipe: Recipe, memory: Lease) -> Result<()> {
        let plan = Plan::new(&self.config, &self.templates, &self.uploads, job.clone(), recipe)?;
        let turn = self.running.take(1).ok_or_else(|| {
            Kind::AtLimit.because(format!("{MAX_RUNNING} builds are under way, which is the limit"))
        })?;
        job.begin()?;
        let own = job.clone();
        let spawned = std::thread::Builder::new().spawn(move || {
            let status = plan.run();
            drop((turn, memory));
            own.end(status);
        });
        if let Err(error) = spawned {
            job.end(Status::Failed { step: "base".into(), message: error.to_string() });
        }
        Ok(())
    }
}
