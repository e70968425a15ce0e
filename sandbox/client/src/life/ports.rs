//! Adds and removes the published ports of a sandbox, whether or not it has a VM.

use std::net::SocketAddrV4;

use calve_home::Directory;
use calve_protocol::control::Request;
use calve_protocol::ports::{self, Listener};

use super::doorway;
use super::transition::Transition;
use crate::error::from_protocol;
use crate::stop_watcher::has_stopped;
use crate::{Error, Result, Sandbox};

impl Sandbox {
    /// Forwards another TCP port on the host to one in the guest, as
    /// [`Builder::publish`](crate::Builder::publish) does, and returns the host's address. With the
    /// port 0, that has any port that was free. A suspended sandbox stays suspended.
    ///
    /// ```no_run
    /// let sandbox = calve_sandbox::Home::from_env()?.open("web")?;
    /// let address = sandbox.publish("127.0.0.1:0".parse()?, 8000)?;
    /// println!("http://{address}");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn publish(&self, host: SocketAddrV4, guest_port: u16) -> Result<SocketAddrV4> {
        let transition = self.transition()?;
        if let Some(stop) = transition.record.stop() {
            return Err(has_stopped(transition.name(), &stop));
        }
        let mut published = transition.record.info.settings.published.clone();
        ports::check_count(published.len() + 1).map_err(from_protocol)?;
        let listener = Listener::bind(host, guest_port).map_err(from_protocol)?;
        let address = listener.address;
        if transition.record.info.is_suspended {
            // It may have the port already, with nothing listening since the host's restart.
            published.retain(|&(other, _)| other != address);
            published.push((address, guest_port));
            self.store_ports(transition, published, vec![listener])?;
        } else {
            let request = self.connection.request_to_publish(Directory::AGENT, vec![listener])?;
            transition.request::<()>(&request)?;
        }
        Ok(address)
    }

    /// Stops forwarding one of the host's [addresses](crate::Info::published), and frees its port.
    /// Connections that are open go on. It also works on a sandbox that is suspended or has stopped.
    pub fn unpublish(&self, host: SocketAddrV4) -> Result<()> {
        let transition = self.transition()?;
        let mut published = transition.record.info.settings.published.clone();
        let Some(index) = published.iter().position(|&(address, _)| address == host) else {
            let name = transition.name();
            return Err(Error::Config(format!("the sandbox {name:?} has no port at {host}")));
        };
        if transition.is_running() {
            return transition.request(&Request::Unpublish(host));
        }
        published.remove(index);
        self.store_ports(transition, published, Vec::new())
    }

    /// Changes the record of a sandbox that has no VM, and what its attendant listens on.
    fn store_ports(
        &self,
        mut transition: Transition<'_>,
        published: Vec<(SocketAddrV4, u16)>,
        mut listeners: Vec<Listener>,
    ) -> Result<()> {
        let directory = &self.connection.directory;
        let locked = self.home.registry()?.take_over(directory).map_err(from_protocol)?;
        let (lock, mut record) = locked.ok_or_else(|| Error::NotFound(self.name().into()))?;
        record.info.settings.published = published.clone();
        directory.write_record(&record).map_err(from_protocol)?;
        // Without that, a power cut can only bring the earlier ports back.
        let _ = directory.sync_record();
        drop(lock);
        transition.record = record;

        for listener in doorway::borrow(&transition.states) {
            match published.contains(&(listener.address, listener.guest_port)) {
                true => listeners.push(listener),
                false => listener.close(),
            }
        }
        let doorway = transition.open_doorway(listeners);
        drop(transition);
        self.leave_ports_to_attendant(doorway)
    }
}
