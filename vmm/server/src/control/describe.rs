//! A sandbox in E2B's JSON.

use serde_json::{Value, json};

use crate::app::App;
use crate::sandboxes::Record;

/// The SDKs decide by this what they may ask for.
const ENVD_VERSION: &str = "0.6.4";

fn summary(app: &App, record: &Record) -> Value {
    let mut object = json!({
        "sandboxID": record.id,
        "templateID": record.terms.template_id,
        "clientID": "calve",
        "envdVersion": ENVD_VERSION,
        "domain": app.domain,
    });
    if let Some(alias) = &record.terms.alias {
        object["alias"] = alias.as_str().into();
    }
    object
}

/// The interpreter's SDKs send no other token than the traffic token for contexts, so every sandbox
/// has one.
pub(super) fn with_tokens(app: &App, record: &Record) -> Value {
    let mut object = summary(app, record);
    object["envdAccessToken"] = record.access_token.as_str().into();
    object["trafficAccessToken"] = record.traffic_token.as_str().into();
    object
}

pub(super) fn detail(app: &App, record: &Record) -> Value {
    let (terms, mut object) = (&record.terms, summary(app, record));
    let mut network = json!({
        "allowPublicTraffic": terms.ingress.is_public,
        "allowOut": terms.egress.allow,
        "denyOut": terms.egress.deny,
    });
    if let Some(mask) = &terms.ingress.host_mask {
        network["maskRequestHost"] = mask.as_str().into();
    }
    let on_timeout = if terms.pauses_at_end { "pause" } else { "kill" };
    let has_internet = terms.profile.has_network && terms.egress.allow_internet != Some(false);
    for (name, value) in [
        ("startedAt", json!(record.started)),
        ("endAt", json!(record.paused.unwrap_or(record.ends))),
        ("state", json!(if record.is_paused() { "paused" } else { "running" })),
        ("cpuCount", json!(terms.profile.vcpus)),
        ("memoryMB", json!(terms.profile.memory_mib)),
        ("diskSizeMB", json!(terms.profile.disk_mib)),
        ("pausedRetentionSeconds", json!(terms.retention)),
        ("expiresAt", json!(record.expires())),
        ("metadata", json!(terms.metadata)),
        ("allowInternetAccess", json!(has_internet)),
        ("network", network),
        ("lifecycle", json!({"onTimeout": on_timeout, "autoResume": terms.resumes_on_traffic})),
    ] {
        object[name] = value;
    }
    object
}
