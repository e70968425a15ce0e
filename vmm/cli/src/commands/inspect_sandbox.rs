//! `calve inspect` for a sandbox.

use std::io::{self, Write};

use calve_sandbox::Info;

use crate::describe::{self, Details};
use crate::output::table;

pub(super) fn print(info: &Info, is_json: bool) -> io::Result<()> {
    if is_json {
        return writeln!(io::stdout(), "{}", describe::to_json(info));
    }
    let Details { time_left, ports, shares, source, labels } = Details::of(info);
    let limits = [
        info.limits.cpus.map(|cpus| format!("{cpus} CPUs")),
        info.limits.disk_rate.map(|rate| format!("disk {}/s", table::size(rate))),
        info.limits.disk_iops.map(|rate| format!("disk {rate} requests/s")),
        info.limits.network_rate.map(|rate| format!("network {}/s", table::size(rate))),
    ];
    let rows = [
        ("Sandbox", crate::flags::reference(info)),
        ("State", describe::state_text(info)),
        ("Source", source),
        ("Machine", format!("{} vCPUs, {} MiB", info.vcpus, info.memory_mib)),
        ("Limits", describe::list(limits.into_iter().flatten())),
        ("Age", table::age(info.started)),
        ("Time to live", time_left),
        ("Address", describe::list(info.address.map(|address| address.to_string()))),
        ("Ports", ports),
        ("Shares", shares),
        ("Labels", labels),
    ];
    let mut rows = Vec::from(rows.map(|(name, value)| [name.into(), value]));
    if let (Some(group), Some(hostname)) = (&info.group, &info.hostname) {
        rows.push(["Network".into(), format!("{group}, as {hostname}")]);
    }
    for (name, rules) in [("Allowed", &info.allowed), ("Denied", &info.denied)] {
        if !rules.is_empty() {
            rows.push([name.into(), describe::list(rules.clone())]);
        }
    }
    table::print(&rows)
}
