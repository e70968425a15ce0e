//! The routes that make sandboxes: create and fork.

use std::collections::BTreeMap;
use std::time::Instant;

use hyper::StatusCode;
use hyper::header::HeaderValue;
use serde::Deserialize;
use serde_json::json;

use super::describe::with_tokens;
use super::{MAX_BODY_LEN, SHORT_TIMEOUT, timeout};
use crate::app::App;
use crate::credentials::sha256_hex;
use crate::fault::{Result, invalid, unsupported};
use crate::http::{Extra, Reply, Request, parse_json};
use crate::network::Egress;
use crate::sandboxes::{Ingress, Terms};
use crate::templates::Profile;

const MAX_METADATA_LEN: usize = 64 << 10;
const MAX_ENV_LEN: usize = 128 << 10;
const MAX_FORKS: usize = 20;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Create {
    #[serde(rename = "templateID")]
    template_id: Option<String>,
    timeout: Option<u64>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    cpu_count: Option<u64>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<u32>,
    secure: Option<bool>,
    #[serde(flatten)]
    extra: Extra,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Network {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    allow_public_traffic: Option<bool>,
    mask_request_host: Option<String>,
    expose_localhost_ports: Option<bool>,
    #[serde(flatten)]
    extra: Extra,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AutoResume {
    enabled: bool,
}

#[derive(Deserialize)]
struct Fork {
    count: Option<usize>,
    timeout: Option<u64>,
    #[serde(flatten)]
    extra: Extra,
}

pub(super) fn create(app: &App, request: &mut Request, default_timeout: u64) -> Result<Reply> {
    let (bytes, started) = (request.bytes(MAX_BODY_LEN)?, Instant::now());
    let body: Create = parse_json(&bytes)?;
    body.check()?;
    let found = app.templates.resolve(body.template_id.as_deref().unwrap_or("base"))?;
    check_size(&found.template.profile, body.cpu_count, body.memory_mb)?;
    let network = body.network.unwrap_or_default();
    let terms = Terms {
        template_id: found.id,
        alias: found.alias,
        profile: found.template.profile.clone(),
        timeout: timeout(app, body.timeout, default_timeout)?,
        metadata: body.metadata.unwrap_or_default(),
        egress: Egress {
            allow_internet: body.allow_internet_access,
            allow: network.allow_out.unwrap_or_default(),
            deny: network.deny_out.unwrap_or_default(),
        },
        ingress: Ingress {
            is_public: network.allow_public_traffic != Some(false),
            host_mask: network.mask_request_host.filter(|mask| !mask.is_empty()),
        },
        pauses_at_end: body.auto_pause == Some(true),
        resumes_on_traffic: body.auto_resume.is_some_and(|it| it.enabled),
        retention: body.paused_retention_seconds,
    };
    let key = request.head.headers.get("idempotency-key");
    let idempotency = key.map(|key| [key.as_bytes(), &bytes].map(sha256_hex));
    let env = body.env_vars.unwrap_or_default();
    let entry = app.sandboxes.create(&found.template, terms, &env, idempotency)?;
    app.telemetry.count_start(started.elapsed());
    Ok(Reply::json(StatusCode::CREATED, &with_tokens(app, &entry.record())))
}

impl Create {
    fn check(&self) -> Result<()> {
        self.extra.refuse()?;
        self.network.as_ref().map_or(Ok(()), Network::check)?;
        if self.secure == Some(false) {
            return unsupported("secure: false, since every sandbox has a token");
        }
        if self.auto_pause_memory == Some(false) {
            return unsupported("pausing without the memory (autoPauseMemory: false)");
        }
        let limits = [
            ("metadata", &self.metadata, MAX_METADATA_LEN),
            ("envVars", &self.env_vars, MAX_ENV_LEN),
        ];
        for (field, pairs, limit) in limits {
            let lens = pairs.iter().flatten().map(|(name, value)| name.len() + value.len());
            if lens.sum::<usize>() > limit {
                return invalid(format!("{field} has more than {} KiB", limit >> 10));
            }
        }
        for (name, value) in self.env_vars.iter().flatten() {
            if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
                return invalid(format!("the variable {name:?} is nameless, or has a = or a NUL"));
            }
        }
        Ok(())
    }
}

impl Network {
    fn check(&self) -> Result<()> {
        if self.expose_localhost_ports == Some(false) {
            return unsupported("exposeLocalhostPorts: false");
        }
        let is_host = |mask: &String| mask.len() <= 255 && HeaderValue::from_str(mask).is_ok();
        if !self.mask_request_host.as_ref().is_none_or(is_host) {
            return invalid("maskRequestHost is not a host");
        }
        self.extra.refuse()
    }
}

pub(super) fn check_size(
    profile: &Profile,
    vcpus: Option<u64>,
    memory_mib: Option<u64>,
) -> Result<()> {
    if vcpus.is_none_or(|it| it == u64::from(profile.vcpus))
        && memory_mib.is_none_or(|it| it == profile.memory_mib)
    {
        return Ok(());
    }
    unsupported(format_args!(
        "another size than the template's, which is {} vCPUs and {} MiB",
        profile.vcpus, profile.memory_mib
    ))
}

pub(super) fn fork(app: &App, id: &str, request: &mut Request) -> Result<Reply> {
    let body: Fork = request.json(MAX_BODY_LEN)?;
    body.extra.refuse()?;
    let count = body.count.unwrap_or(1);
    if !(1..=MAX_FORKS).contains(&count) {
        return invalid(format!("count is from 1 to {MAX_FORKS}"));
    }
    let forks = app.sandboxes.fork(id, count, timeout(app, body.timeout, SHORT_TIMEOUT)?)?;
    let forks = forks.into_iter().map(|fork| match fork {
        Ok(entry) => json!({"sandbox": with_tokens(app, &entry.record())}),
        Err(it) => json!({"error": {"code": it.kind.status().as_u16(), "message": it.message}}),
    });
    Ok(Reply::json(StatusCode::CREATED, &forks.collect()))
}
