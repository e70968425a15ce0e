//! The calls on a sandbox's ports.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use anyhow::Result;
use calve_sandbox::Sandbox;
use calve_store::units::parse_duration;
use serde_json::Value;

use super::call::Call;
use crate::commands::port::find;
use crate::describe::port_to_json;

#[derive(clap::Subcommand)]
pub(super) enum Operation {
    Publish {
        #[arg(long)]
        address: Ipv4Addr,
        #[arg(long)]
        port: u16,
        #[arg(long)]
        guest_port: u16,
    },
    Unpublish {
        #[arg(long)]
        host: String,
    },
    /// The stream comes as an fd.
    Connect {
        #[arg(long)]
        guest_port: u16,
        #[arg(long, value_parser = parse_duration)]
        timeout: Option<Duration>,
    },
}

impl Operation {
    pub(super) fn run(&self, call: &Call, sandbox: &Sandbox) -> Result<Value> {
        match *self {
            Self::Publish { address, port, guest_port } => {
                let host = sandbox.publish(SocketAddrV4::new(address, port), guest_port)?;
                return Ok(port_to_json(&(host, guest_port)));
            }
            Self::Unpublish { ref host } => sandbox.unpublish(find(sandbox, host)?)?,
            Self::Connect { guest_port, timeout } => {
                call.send_fd(&sandbox.connect(guest_port, timeout)?)?;
            }
        }
        Ok(Value::Null)
    }
}
