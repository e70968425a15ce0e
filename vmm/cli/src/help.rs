//! The layout of `calve --help`, and the headings under which commands group their flags.

use std::fmt::Write;

use clap::Command;
use clap::builder::StyledStr;

pub(crate) const BOOT: &str = "What to boot";
pub(crate) const MACHINE: &str = "Machine";
pub(crate) const CLONES: &str = "Clones";
pub(crate) const BATCHES: &str = "Batches";
pub(crate) const COMMAND: &str = "Command";
pub(crate) const SANDBOX: &str = "Sandbox";
pub(crate) const CONNECTIONS: &str = "Network and shared directories";
pub(crate) const LIMITS: &str = "Limits and labels";
pub(crate) const DEBUGGING: &str = "Debugging";

/// Every subcommand that is not hidden, under its heading.
const GROUPS: [(&str, &[&str]); 7] = [
    (
        "Sandbox commands",
        &[
            "run", "exec", "process", "cp", "fs", "port", "ps", "stats", "logs", "wait", "update",
            "rename", "rm",
        ],
    ),
    ("Image commands", &["build", "images", "rmi"]),
    ("Saved state commands", &["suspend", "resume", "checkpoint", "rollback", "start"]),
    (
        "Snapshot and clone commands",
        &["snapshot", "clone", "fork", "pool", "record", "push", "pull", "store"],
    ),
    ("Server commands", &["serve", "mcp"]),
    ("File commands", &["inspect", "verify", "flatten", "dump", "disk"]),
    ("Host commands", &["doctor", "kernel", "df", "prune", "demo", "cpu", "completions"]),
];

const EXAMPLES: &str = "\
Examples:
  calve demo
  calve run --image python:3.13-slim -- python3 -V
  calve build -t app --snapshot app.snap .
  calve run -d --name warm --rootfs ./py -- python3 /srv/worker.py
  calve snapshot warm --when-ready -o py.snap
  calve clone py.snap -n 30 --input '{i}' --json

`calve COMMAND --help` describes a command's flags.";

/// Lists `calve`'s subcommands in groups, which clap cannot do, and ends with `vmm_flags`.
pub(crate) fn lay_out(calve: Command, vmm_flags: &str) -> Command {
    let (header, literal) = (calve.get_styles().get_header(), calve.get_styles().get_literal());
    let mut template = StyledStr::from("{about}\n\n{usage-heading} {usage}\n\n");
    for (heading, names) in GROUPS {
        let _ = writeln!(template, "{header}{heading}:{header:#}");
        for name in names {
            // A subcommand has its description only once it is built.
            let mut subcommand = calve.find_subcommand(name).cloned().unwrap_or_default();
            subcommand.build();
            let about = subcommand.get_about();
            let about = about.expect("a group lists only subcommands that have a description");
            let _ = writeln!(template, "  {literal}{name:13}{literal:#}{about}");
        }
        template.push_str("\n");
    }
    let _ = write!(template, "{header}Options:{header:#}\n{{options}}{{after-help}}");
    calve.help_template(template).after_help(format!("{EXAMPLES}\n\n{vmm_flags}"))
}
