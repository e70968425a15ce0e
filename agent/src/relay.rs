//! The host's end of the relay, which carries TCP connections to the guest's ports.

use std::sync::Arc;
use std::time::Instant;

use calve_wire::kind;
use calve_wire::relay::{Relay, Side};

use crate::request::request;
use crate::{Agent, Error, Result};

impl Agent {
    /// Whether it knows [`relay`](Self::relay), which the agent of calve 0.1.0 does not.
    pub fn can_relay(&self, deadline: Option<Instant>) -> Result<bool> {
        Ok(self.connector.version(deadline)? >= 2)
    }

    /// Opens a link for connections to the guest's ports.
    pub fn relay(&self, deadline: Option<Instant>) -> Result<Relay> {
        let mut connection = self.connector.open(request(kind::RELAY), deadline)?;
        connection.await_done(deadline)?;
        // The agent sends nothing more until a stream is opened, so no frame has been read ahead.
        let link = Arc::into_inner(connection.stream).expect("nothing shares a new connection");
        Relay::new(link.into(), Side::Host).map_err(|errno| Error::host("relay ports", errno))
    }
}
