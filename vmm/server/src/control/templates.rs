//! The routes for snapshots, and for the names and tags of templates.

use hyper::StatusCode;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::MAX_BODY_LEN;
use super::paging::page;
use crate::app::App;
use crate::credentials::{new_id, new_uuid};
use crate::fault::{Kind, Result, unsupported};
use crate::http::{Extra, Reply, Request};
use crate::templates::{DEFAULT_TAG, Name, Origin, Saved};

#[derive(Deserialize)]
struct Snapshot {
    name: Option<String>,
    memory: Option<bool>,
    #[serde(flatten)]
    extra: Extra,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tags {
    #[serde(alias = "name")]
    target: String,
    tags: Vec<String>,
}

pub(super) fn snapshot(app: &App, id: &str, request: &mut Request) -> Result<Reply> {
    let body: Snapshot = request.json(MAX_BODY_LEN)?;
    body.extra.refuse()?;
    if body.memory == Some(false) {
        return unsupported("a snapshot without the memory (memory: false)");
    }
    let name = body.name.map(|name| Name::parse(&name, Vec::new())).transpose()?;
    app.sandboxes.while_running(id, |entry| {
        let saved = Saved {
            template_id: name.as_ref().map_or_else(new_id, Name::template_id),
            build_id: new_uuid(),
            name: name.as_ref().map(|it| it.name.clone()),
            tags: name.map_or(vec![DEFAULT_TAG.into()], |it| it.tags),
            created: Timestamp::now(),
            profile: entry.record().terms.profile.clone(),
            origin: Origin::Sandbox(id.into()),
        };
        let reply = Reply::json(StatusCode::CREATED, &describe(&saved));
        app.templates.publish(&entry.sandbox, saved).map(|()| reply)
    })
}

fn describe(saved: &Saved) -> Value {
    let name = saved.name.as_ref().unwrap_or(&saved.template_id);
    let references = Vec::from_iter(saved.tags.iter().map(|tag| format!("{name}:{tag}")));
    let names = if saved.name.is_some() { &references[..] } else { &[] };
    json!({"snapshotID": references.first(), "names": names})
}

pub(super) fn list_snapshots(app: &App, request: &Request) -> Result<Reply> {
    let (sandbox, name) = (request.query("sandboxID"), request.query("name"));
    let is_wanted = |saved: &Saved| {
        matches!(&saved.origin, Origin::Sandbox(source) if sandbox.is_none_or(|id| id == source))
            && name.is_none_or(|name| saved.is_called(name) || saved.is_meant_by(name))
    };
    let all = app.templates.saved().into_iter().filter(is_wanted);
    page(request, all, |saved| (saved.created, &saved.build_id), |saved| Some(describe(saved)))
}

pub(super) fn exists(app: &App, name: &str) -> Result<Reply> {
    let id = match app.templates.saved().into_iter().find(|saved| saved.is_called(name)) {
        Some(saved) => saved.template_id,
        None => app.templates.resolve(name)?.id,
    };
    Ok(Reply::json(StatusCode::OK, &json!({"templateID": id, "public": false})))
}

pub(super) fn assign_tags(app: &App, request: &mut Request) -> Result<Reply> {
    let Tags { target, tags } = request.json(MAX_BODY_LEN)?;
    let build_id = app.templates.assign_tags(&target, &tags)?;
    Ok(Reply::json(StatusCode::CREATED, &json!({"tags": tags, "buildID": build_id})))
}

pub(super) fn remove_tags(app: &App, request: &mut Request) -> Result<()> {
    let Tags { target, tags } = request.json(MAX_BODY_LEN)?;
    app.templates.remove_tags(&target, &tags)
}

pub(super) fn list_tags(app: &App, name: &str) -> Result<Reply> {
    let mut tags = Vec::new();
    for saved in app.templates.saved().iter().filter(|saved| saved.is_called(name)) {
        let describe =
            |tag| json!({"tag": tag, "buildID": saved.build_id, "createdAt": saved.created});
        tags.extend(saved.tags.iter().map(describe));
    }
    if tags.is_empty() && !app.templates.is_offered(name) {
        return Err(Kind::NotFound.because("there is no such template"));
    }
    Ok(Reply::json(StatusCode::OK, &tags.into()))
}
