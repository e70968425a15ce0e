//! Flags for whoever works on the guest's kernel.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use calve_sandbox::Builder;
use calve_sandbox::internal::{DebugEnds, GdbSocket, trace_exits};

use crate::flags::numbered;
use crate::process::report;

#[derive(clap::Args)]
#[command(next_help_heading = "Debugging")]
pub(crate) struct DebugFlags {
    /// Listen here for gdb's `target remote SOCKET`
    #[arg(long, value_name = "SOCKET")]
    gdb: Option<PathBuf>,
    /// Stay at the first instruction until gdb goes on
    #[arg(long, requires = "gdb")]
    wait: bool,
    /// Print the guest's port and MMIO accesses on standard error
    #[arg(long, conflicts_with = "detach")]
    trace_exits: bool,
}

impl DebugFlags {
    /// For a sandbox. In a clone's socket, `{i}` is its number.
    pub(crate) fn apply(&self, clone: Option<u32>, mut builder: Builder) -> Builder {
        if let Some(path) = &self.gdb {
            let path = numbered(path.as_ref(), clone);
            self.announce(path.as_ref());
            builder = builder.gdb(path, self.wait);
        }
        if self.trace_exits { trace_exits(builder) } else { builder }
    }

    /// For a VM in this process.
    pub(crate) fn open(&self) -> Result<(DebugEnds, Option<GdbSocket>)> {
        let (socket, listener) = self.gdb.as_deref().map(GdbSocket::bind).transpose()?.unzip();
        let trace = self.trace_exits.then(|| rustix::stdio::stderr().try_clone_to_owned());
        let trace = trace.transpose().context("cannot share standard error")?;
        self.gdb.iter().for_each(|path| self.announce(path));
        Ok((DebugEnds { gdb: listener.map(|listener| (listener, self.wait)), trace }, socket))
    }

    fn announce(&self, socket: &Path) {
        if self.wait {
            report(format_args!("waiting for gdb on {socket:?}"));
        }
    }
}
