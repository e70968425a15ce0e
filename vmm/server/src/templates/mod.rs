//! What sandboxes are cloned from: the snapshots that the operator has offered, and those that
//! clients have saved or built. A client reaches them only by name.
//!
//! One file lists the saved ones. A snapshot is complete before that names it, and is deleted after
//! it has ceased to, so the next server deletes any that is not listed.

mod accounts;
mod name;
mod profile;
mod template;

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use calve_protocol::lock;
use calve_sandbox::Sandbox;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub(crate) use self::accounts::{ADD_ACCOUNT, DEFAULT_USER, add_account, find_home};
pub(crate) use self::name::{DEFAULT_TAG, Name};
pub(crate) use self::profile::Profile;
pub(crate) use self::template::Template;
use crate::config::Config;
use crate::error::{During, Error};
use crate::fault::{Kind, Result};
use crate::state::{self, State};

const MAX_SAVED: usize = 1000;
/// Of the saved templates, the most recently used have pools, for a while.
const MAX_SAVED_POOLS: usize = 8;
const POOL_LIFE: Duration = Duration::from_secs(600);

/// A snapshot that a client has saved or built.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Saved {
    pub(crate) template_id: String,
    /// Also the name of its directory.
    pub(crate) build_id: String,
    pub(crate) name: Option<String>,
    /// No other with its `template_id` has any of these. It is deleted with its last.
    pub(crate) tags: Vec<String>,
    pub(crate) created: Timestamp,
    pub(crate) profile: Profile,
    pub(crate) origin: Origin,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Origin {
    Sandbox(String),
    Build(Built),
}

/// What a build on top of a template needs of it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Built {
    pub(crate) image: String,
    pub(crate) start_command: Option<String>,
    pub(crate) ready_command: Option<String>,
}

/// What a client's name stands for.
pub(crate) struct Resolved {
    pub(crate) id: String,
    pub(crate) alias: Option<String>,
    pub(crate) template: Arc<Template>,
}

pub(crate) struct Templates {
    config: Arc<Config>,
    state: Arc<State>,
    offered: BTreeMap<String, Arc<Template>>,
    directory: PathBuf,
    catalog: PathBuf,
    saved: Mutex<Vec<(Saved, Arc<Template>)>>,
}

impl Saved {
    /// Whether `name`, which has no tag, is its template's id or name.
    pub(crate) fn is_called(&self, name: &str) -> bool {
        self.template_id == name || self.name.as_deref() == Some(name)
    }

    /// A build's id works as a tag.
    pub(crate) fn is_meant_by(&self, reference: &str) -> bool {
        let (name, tag) = name::split(reference);
        let tag = tag.unwrap_or(DEFAULT_TAG);
        self.is_called(name) && (self.build_id == tag || self.tags.iter().any(|own| own == tag))
    }
}

impl Templates {
    pub(crate) fn open(
        config: &Arc<Config>,
        state: &Arc<State>,
    ) -> std::result::Result<Self, Error> {
        let (mut offered, mut by_snapshot) = (BTreeMap::new(), BTreeMap::new());
        for offer in &config.offers {
            name::check(&offer.name).map_err(|fault| Error::Config(fault.message))?;
            // A snapshot can have only one pool.
            let path = offer.snapshot.canonicalize().unwrap_or(offer.snapshot.clone());
            if !by_snapshot.contains_key(&path) {
                by_snapshot.insert(path.clone(), Arc::new(Template::offered(config, offer)?));
            }
            if offered.insert(offer.name.clone(), by_snapshot[&path].clone()).is_some() {
                return Err(Error::Config(format!("two templates are called {:?}", offer.name)));
            }
        }
        let ((directory, names), catalog) =
            (state.directory("snapshots")?, state.file("templates"));
        let read = match fs::read(&catalog) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            read => read.and_then(|bytes| Ok(serde_json::from_slice::<Vec<Saved>>(&bytes)?)),
        };
        let saved = read.during(|| format!("read {catalog:?}"))?;
        let (config, state) = (config.clone(), state.clone());
        let templates =
            Self { config, state, offered, directory, catalog, saved: Mutex::default() };
        for name in names.iter().filter(|name| saved.iter().all(|it| it.build_id != **name)) {
            let _ = fs::remove_dir_all(templates.directory.join(name));
        }
        *lock(&templates.saved) = saved.into_iter().map(|it| templates.with_template(it)).collect();
        Ok(templates)
    }

    fn with_template(&self, saved: Saved) -> (Saved, Arc<Template>) {
        let directory = self.directory.join(&saved.build_id);
        let template = Template::stored(&self.config, &directory, saved.profile.clone());
        (saved, Arc::new(template))
    }

    pub(crate) fn resolve(&self, reference: &str) -> Result<Resolved> {
        let bare = reference.strip_suffix(&format!(":{DEFAULT_TAG}")).unwrap_or(reference);
        if let Some(template) = self.offered.get(bare).cloned() {
            return Ok(Resolved { id: bare.into(), alias: Some(bare.into()), template });
        }
        let found = lock(&self.saved).iter().find(|it| it.0.is_meant_by(reference)).cloned();
        let (saved, template) = found.ok_or_else(|| {
            Kind::NotFound.because(format!(
                "there is no template {reference:?}; build it, or offer it with `calve serve --template`"
            ))
        })?;
        Ok(Resolved { id: saved.template_id, alias: saved.name, template })
    }

    pub(crate) fn is_offered(&self, name: &str) -> bool {
        self.offered.contains_key(name)
    }

    /// Oldest first.
    pub(crate) fn saved(&self) -> Vec<Saved> {
        lock(&self.saved).iter().map(|(saved, _)| saved.clone()).collect()
    }

    /// Refuses at once what [`Self::publish`] would refuse after the work.
    pub(crate) fn check_room(&self, name: Option<&str>) -> Result<()> {
        name.map_or(Ok(()), |name| self.check_own(name))?;
        if lock(&self.saved).len() >= MAX_SAVED {
            return Err(Kind::AtLimit.because(format!(
                "the server has {MAX_SAVED} snapshots and built templates; delete one"
            )));
        }
        self.state.check_space()
    }

    fn check_own(&self, name: &str) -> Result<()> {
        match self.is_offered(name) {
            true => Err(Kind::Forbidden.because(format!("only the operator can change {name:?}"))),
            false => Ok(()),
        }
    }

    /// Snapshots the sandbox. Any other snapshot of that template loses the new one's tags.
    pub(crate) fn publish(&self, sandbox: &Sandbox, saved: Saved) -> Result<()> {
        self.check_room(saved.name.as_deref())?;
        let directory = self.directory.join(&saved.build_id);
        sandbox.snapshot(&directory)?.warnings.iter().for_each(|warning| log::warn!("{warning}"));
        let published = self.edit(|all| {
            take_tags(all, &saved.template_id, &saved.tags);
            all.push(self.with_template(saved));
            Ok(())
        });
        published.inspect_err(|_| drop(fs::remove_dir_all(directory)))
    }

    /// Deletes a tag's snapshot or, without a tag, all of a template's.
    pub(crate) fn delete(&self, reference: &str) -> Result<()> {
        let (name, tag) = name::split(reference);
        self.check_own(name)?;
        let is_meant = |it: &Saved| tag.map_or(it.is_called(name), |_| it.is_meant_by(reference));
        self.edit(|all| {
            find(all, is_meant)?;
            all.iter_mut().filter(|(it, _)| is_meant(it)).for_each(|(it, _)| it.tags.clear());
            Ok(())
        })
    }

    /// Gives a snapshot more tags, and returns its build's id.
    pub(crate) fn assign_tags(&self, reference: &str, tags: &[String]) -> Result<String> {
        self.check_own(name::split(reference).0)?;
        self.edit(|all| {
            let index = find(all, |saved| saved.is_meant_by(reference))?;
            let template_id = all[index].0.template_id.clone();
            take_tags(all, &template_id, tags);
            let saved = &mut all[index].0;
            saved.tags.extend_from_slice(tags);
            name::check_tags(&saved.tags).map(|()| saved.build_id.clone())
        })
    }

    pub(crate) fn remove_tags(&self, name: &str, tags: &[String]) -> Result<()> {
        self.check_own(name)?;
        self.edit(|all| {
            let template_id = all[find(all, |saved| saved.is_called(name))?].0.template_id.clone();
            take_tags(all, &template_id, tags);
            Ok(())
        })
    }

    /// Changes the catalog, and deletes the snapshots that are left with no tag. Their clones have
    /// what they need of them.
    fn edit<T>(
        &self,
        change: impl FnOnce(&mut Vec<(Saved, Arc<Template>)>) -> Result<T>,
    ) -> Result<T> {
        let mut current = lock(&self.saved);
        let mut all = current.clone();
        let outcome = change(&mut all)?;
        let unused = Vec::from_iter(all.extract_if(.., |(saved, _)| saved.tags.is_empty()));
        let json = serde_json::to_vec(&Vec::from_iter(all.iter().map(|(saved, _)| saved)));
        state::write_durably(&self.catalog, &json.map_err(io::Error::from)?)?;
        *current = all;
        drop(current);
        for (saved, _) in unused {
            let _ = fs::remove_dir_all(self.directory.join(&saved.build_id));
            if let Origin::Build(built) = saved.origin {
                let _ = self.config.home.remove_image(&built.image);
            }
        }
        Ok(outcome)
    }

    pub(crate) fn tend_pools(&self) {
        let size = self.config.pool_size;
        self.offered.values().for_each(|template| template.keep_pool(size));
        let saved = lock(&self.saved).iter().map(|(_, it)| (it.last_used(), it.clone())).collect();
        let mut saved: Vec<(_, Arc<Template>)> = saved;
        saved.sort_by_key(|(last_used, _)| std::cmp::Reverse(*last_used));
        for (rank, (last_used, template)) in saved.into_iter().enumerate() {
            let is_recent = last_used.is_some_and(|time| time.elapsed() < POOL_LIFE);
            template.keep_pool(if is_recent && rank < MAX_SAVED_POOLS { size } else { 0 });
        }
    }

    /// How many clones each offered template has ready.
    pub(crate) fn pooled(&self) -> impl Iterator<Item = (&str, usize)> {
        self.offered.iter().map(|(name, template)| (name.as_str(), template.pooled()))
    }
}

fn find(all: &[(Saved, Arc<Template>)], is_meant: impl Fn(&Saved) -> bool) -> Result<usize> {
    let index = all.iter().position(|(saved, _)| is_meant(saved));
    index.ok_or_else(|| Kind::NotFound.because("there is no such template"))
}

fn take_tags(all: &mut [(Saved, Arc<Template>)], template_id: &str, tags: &[String]) {
    for (saved, _) in all.iter_mut().filter(|(saved, _)| saved.template_id == template_id) {
        saved.tags.retain(|tag| !tags.contains(tag));
    }
}
