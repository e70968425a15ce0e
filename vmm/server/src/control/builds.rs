//! The routes of a template's build: asking for one, uploading its files, starting it and following it.

use hyper::StatusCode;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::json;

use super::MAX_BODY_LEN;
use crate::app::App;
use crate::builds::{MAX_UPLOAD_LEN, Size, Status};
use crate::credentials::{hex, matches};
use crate::fault::{Kind, Result, invalid, unsupported};
use crate::http::{Extra, Reply, Request};
use crate::templates::Name;

const DEFAULT_SIZE: Size = Size { vcpus: 2, memory_mib: 1024 };
const MAX_VCPUS: u8 = 32;
const MIN_MEMORY_MIB: u64 = 128;
const UPLOAD_LINK_SECONDS: i64 = 3600;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NewBuild {
    #[serde(alias = "alias")]
    name: String,
    tags: Option<Vec<String>>,
    cpu_count: Option<u8>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
    min_free_disk_mb: Option<u64>,
    #[serde(flatten)]
    extra: Extra,
}

pub(super) fn request(app: &App, request: &mut Request) -> Result<Reply> {
    let body: NewBuild = request.json(MAX_BODY_LEN)?;
    body.extra.refuse()?;
    let size = Size {
        vcpus: body.cpu_count.unwrap_or(DEFAULT_SIZE.vcpus),
        memory_mib: body.memory_mb.unwrap_or(DEFAULT_SIZE.memory_mib),
    };
    if !(1..=MAX_VCPUS).contains(&size.vcpus) || size.memory_mib < MIN_MEMORY_MIB {
        return invalid(format!(
            "a template has 1 to {MAX_VCPUS} vCPUs, and {MIN_MEMORY_MIB} MiB or more"
        ));
    }
    let disk_mib = app.config.builds.disk_size_mib;
    if body.min_free_disk_mb.is_some_and(|mib| mib > disk_mib) {
        return unsupported(format_args!("more than this server's {disk_mib} MiB (--disk-size)"));
    }
    let job = app.builds.request(Name::parse(&body.name, body.tags.unwrap_or_default())?, size)?;
    let reply = json!({
        "templateID": job.name.template_id(),
        "buildID": job.id,
        "public": false,
        "names": [job.name.name],
        "aliases": [job.name.name],
        "tags": job.name.tags,
    });
    Ok(Reply::json(StatusCode::ACCEPTED, &reply))
}

fn sign(app: &App, hash: &str, expires: i64) -> String {
    hex(app.api_key.derive(&format!("upload {hash} {expires}")).as_ref())
}

pub(super) fn upload_link(app: &App, hash: &str) -> Result<Reply> {
    let is_present = app.builds.uploads.renew(hash)?;
    let expires = Timestamp::now().as_second() + UPLOAD_LINK_SECONDS;
    let signature = sign(app, hash, expires);
    let url = format!("{}/uploads/{hash}?expires={expires}&signature={signature}", app.url);
    Ok(Reply::json(StatusCode::CREATED, &json!({"present": is_present, "url": url})))
}

pub(super) fn upload(app: &App, hash: &str, request: &mut Request) -> Result<Reply> {
    let expires = request.parse_query("expires").ok().flatten().unwrap_or(0);
    if expires < Timestamp::now().as_second()
        || !matches(request.query("signature"), &sign(app, hash, expires))
    {
        return Err(Kind::Unauthenticated.because("the URL's signature is wrong or has expired"));
    }
    app.control_rate.admit()?;
    request.check_len(MAX_UPLOAD_LEN)?;
    app.builds.uploads.store(hash, &mut request.body).map(|()| Reply::empty(StatusCode::OK))
}

pub(super) fn start(app: &App, id: &str, request: &mut Request) -> Result<Reply> {
    let (job, recipe) = (app.builds.find(id)?, request.json(MAX_BODY_LEN)?);
    let memory = app.sandboxes.take_memory(job.size.memory_mib)?;
    app.builds.start(job, recipe, memory).map(|()| Reply::empty(StatusCode::ACCEPTED))
}

pub(super) fn status(app: &App, id: &str, request: &Request) -> Result<Reply> {
    let offset = request.parse_query("logsOffset")?.unwrap_or(0);
    let (template_id, (status, entries)) = match app.builds.find(id) {
        Ok(job) => (job.name.template_id(), job.progress(offset)),
        // An earlier server may have finished it.
        Err(fault) => {
            let saved = app.templates.saved().into_iter().find(|saved| saved.build_id == id);
            (saved.ok_or(fault)?.template_id, (Status::Ready, Vec::new()))
        }
    };
    let mut reply =
        json!({"templateID": template_id, "buildID": id, "logs": [], "logEntries": entries});
    reply["status"] = match status {
        Status::Waiting => "waiting",
        Status::Building => "building",
        Status::Ready => "ready",
        Status::Failed { step, message } => {
            reply["reason"] = json!({"message": message, "step": step});
            "error"
        }
    }
    .into();
    Ok(Reply::json(StatusCode::OK, &reply))
}
