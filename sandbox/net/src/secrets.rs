//! Where egress asks whether a connection is for a secret's host. A sandbox has no secrets.

use std::io;

use tokio::net::TcpStream;

use crate::stack::GuestStream;

#[derive(Default)]
pub(crate) struct Secrets(());

impl Secrets {
    pub(crate) fn watches_port(&self, _: u16) -> bool {
        false
    }

    pub(crate) fn intercepts(&self, _: &str, _: u16) -> bool {
        false
    }

    pub(crate) async fn intercept(
        &self,
        _: &str,
        _: u16,
        _: Vec<u8>,
        _: GuestStream,
        _: TcpStream,
    ) -> io::Result<()> {
        Err(io::ErrorKind::NotFound.into())
    }
}
