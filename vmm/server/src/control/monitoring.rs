//! The metrics of one sandbox in E2B's form, and those of the server in Prometheus's.

use hyper::StatusCode;
use serde_json::json;

use crate::app::App;
use crate::fault::{Fault, Result};
use crate::http::{Reply, Request};
use crate::logging;
use crate::telemetry::Exposition;

pub(super) fn of_sandbox(app: &App, id: &str, request: &Request) -> Result<Reply> {
    let start = request.parse_query("start")?.unwrap_or(i64::MIN);
    let end = request.parse_query("end")?.unwrap_or(i64::MAX);
    let entry = app.sandboxes.find(id)?;
    let record = entry.record();
    if entry.has_stopped() {
        return Err(Fault::gone());
    }
    if !record.is_paused() {
        entry.usage.sample(&entry.sandbox, &record)?;
    }
    let mut samples = entry.usage.samples();
    samples.retain(|sample| (start..=end).contains(&sample.time.as_second()));
    let samples = samples.iter().map(|sample| {
        let guest = &sample.guest;
        json!({
            "timestamp": sample.time,
            "timestampUnix": sample.time.as_second(),
            "cpuCount": record.terms.profile.vcpus,
            "cpuUsedPct": sample.cpu_percent,
            "memTotal": guest.memory_total_bytes,
            "memUsed": guest.memory_total_bytes.saturating_sub(guest.memory_available_bytes),
            "memCache": guest.memory_cached_bytes,
            "diskTotal": guest.disk_total_bytes,
            "diskUsed": guest.disk_used_bytes,
        })
    });
    Ok(Reply::json(StatusCode::OK, &samples.collect()))
}

pub(super) fn of_server(app: &App) -> Reply {
    let (mut page, all) = (Exposition::default(), app.sandboxes.all());
    let paused = all.iter().filter(|entry| entry.record().is_paused()).count();
    let states = [("{state=\"running\"}", all.len() - paused), ("{state=\"paused\"}", paused)];
    page.add("sandboxes", "gauge", "Sandboxes, by state.", states);
    page.gauge("sandboxes_limit", "The value of --max-sandboxes.", app.sandboxes.places.limit());
    let memory = &app.sandboxes.memory;
    let [used, limit] = [memory.used(), memory.limit()].map(|mib| mib.saturating_mul(1 << 20));
    page.gauge("memory_bytes", "The RAM of the running guests and builds.", used);
    page.gauge("memory_limit_bytes", "The value of --max-memory.", limit);
    let pools = app.templates.pooled().map(|(name, len)| (format!("{{template=\"{name}\"}}"), len));
    page.add("pooled_clones", "gauge", "Clones that are ready, by offered template.", pools);
    page.gauge("builds_running", "Template builds under way.", app.builds.running.used());
    page.gauge("connections", "Open connections of clients.", app.connections.used());
    let dropped = [("", logging::dropped_lines())];
    page.add("log_lines_dropped_total", "counter", "Lines that the log did not take.", dropped);
    app.telemetry.add_to(&mut page);
    Reply::whole(StatusCode::OK, "text/plain; version=0.0.4", page.0)
}
