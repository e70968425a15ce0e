//! The flags that allow and deny hosts, which a new sandbox and `calve update` share.

use calve_sandbox::{Builder, Log, Sandbox, Update};

use crate::help;
use crate::process::report;

/// How many denials are shown after a command that failed.
const MAX_SHOWN: usize = 3;

#[derive(clap::Args)]
pub(crate) struct RuleFlags {
    /// Let the user network reach a name, *.name, address, CIDR range or `private`. Once a name or a
    /// public address is allowed, no other is
    #[arg(long, help_heading = help::CONNECTIONS, value_name = "HOSTS[:PORT]", value_delimiter = ',')]
    allow: Vec<String>,
    /// Keep it from reaching these. The more specific rule wins, and --deny wins a tie
    #[arg(long, help_heading = help::CONNECTIONS, value_name = "HOSTS[:PORT]", value_delimiter = ',')]
    deny: Vec<String>,
    /// First remove all such rules that the sandbox has, or would inherit
    #[arg(long, help_heading = help::CONNECTIONS)]
    reset_rules: bool,
}

impl RuleFlags {
    pub(crate) fn is_empty(&self) -> bool {
        self.allow.is_empty() && self.deny.is_empty() && !self.reset_rules
    }

    pub(crate) fn apply(&self, mut builder: Builder) -> Builder {
        if self.reset_rules {
            builder = builder.reset_rules();
        }
        builder = self.allow.iter().fold(builder, Builder::allow);
        self.deny.iter().fold(builder, Builder::deny)
    }
}

#[derive(clap::Args)]
pub(crate) struct RuleUpdateFlags {
    #[command(flatten)]
    added: RuleFlags,
    /// Remove this --allow or --deny rule
    #[arg(long, help_heading = help::CONNECTIONS, value_name = "HOSTS[:PORT]", value_delimiter = ',')]
    remove_rule: Vec<String>,
}

impl RuleUpdateFlags {
    pub(crate) fn is_empty(&self) -> bool {
        self.added.is_empty() && self.remove_rule.is_empty()
    }

    pub(crate) fn add_to(&self, mut update: Update) -> Update {
        if self.added.reset_rules {
            update = update.reset_rules();
        }
        update = self.remove_rule.iter().fold(update, Update::remove_rule);
        update = self.added.allow.iter().fold(update, Update::allow);
        self.added.deny.iter().fold(update, Update::deny)
    }
}

/// Shows the last denials if a command has failed, since its sandbox's log is about to be removed.
pub(crate) fn report_denials(sandbox: &Sandbox, status: &anyhow::Result<u8>) {
    if matches!(status, Ok(crate::status::SUCCESS)) {
        return;
    }
    let log = calve_protocol::printable(sandbox.log(Log::Denials).unwrap_or_default());
    let mut shown = Vec::new();
    for (_time, line) in log.lines().rev().filter_map(|line| line.split_once(' ')) {
        if shown.len() < MAX_SHOWN && !shown.contains(&line) {
            shown.push(line);
        }
    }
    for line in shown.into_iter().rev() {
        report(format_args!("{}: {line:.400}", sandbox.name()));
    }
}
